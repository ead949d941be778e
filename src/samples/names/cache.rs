//! What was read from files, for as long as it is among the most recently used.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::{Arc, Mutex};

use perfql_base::lock;

/// Of the files from which the values were made. A fleet's recordings can name thousands of builds.
const BUDGET_BYTES: u64 = 512 << 20;

pub struct Cache<K, V>(Mutex<Slots<K, V>>);

struct Slots<K, V> {
    by_key: HashMap<K, Slot<V>>,
    clock: u64,
    bytes: u64,
}

struct Slot<V> {
    value: Arc<Mutex<Option<V>>>,
    used: u64,
    bytes: u64,
}

impl<K, V> Default for Cache<K, V> {
    fn default() -> Self {
        Self(Mutex::new(Slots { by_key: HashMap::new(), clock: 0, bytes: 0 }))
    }
}

impl<K: Clone + Eq + Hash, V: Clone> Cache<K, V> {
    /// `load` gives a value and its bytes. One thread loads it while others wait; those that want other keys do not.
    /// An error is not kept.
    pub fn get<E>(&self, key: K, load: impl FnOnce() -> Result<(V, u64), E>) -> Result<V, E> {
        let value = lock(&self.0).touch(key.clone());
        let mut value = lock(&value);
        if let Some(value) = &*value {
            return Ok(value.clone());
        }
        let loaded = load();
        lock(&self.0).charge(&key, loaded.as_ref().map_or(0, |(_, bytes)| *bytes));
        Ok(value.insert(loaded?.0).clone())
    }
}

impl<K: Clone + Eq + Hash, V> Slots<K, V> {
    fn touch(&mut self, key: K) -> Arc<Mutex<Option<V>>> {
        self.clock += 1;
        let slot = self.by_key.entry(key).or_insert_with(|| Slot { value: Arc::default(), used: 0, bytes: 0 });
        slot.used = self.clock;
        Arc::clone(&slot.value)
    }

    fn charge(&mut self, key: &K, bytes: u64) {
        // One huge file must not push out all the others, which the next recording needs as well.
        let bytes = bytes.min(BUDGET_BYTES / 4);
        self.bytes += bytes;
        while self.bytes > BUDGET_BYTES {
            let loaded = self.by_key.iter().filter(|(_, slot)| slot.bytes > 0);
            let Some(oldest) = loaded.min_by_key(|(_, slot)| slot.used).map(|(key, _)| key.clone()) else { break };
            self.bytes -= self.by_key.remove(&oldest).map_or(0, |slot| slot.bytes);
        }
        if let Some(slot) = self.by_key.get_mut(key) {
            slot.bytes += bytes;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_least_recently_used_makes_room() {
        let (cache, mut loads) = (Cache::default(), Vec::new());
        for key in [1, 2, 3, 4, 1, 5, 1, 2] {
            let load = || {
                loads.push(key);
                Ok::<_, ()>((key, BUDGET_BYTES))
            };
            assert_eq!(cache.get(key, load), Ok(key));
        }
        assert_eq!(loads, [1, 2, 3, 4, 5, 2]);
    }
}
