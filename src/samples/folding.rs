//! Adds up equal samples before they get their names, for a query that only groups them.

use std::hash::BuildHasher;

use rustc_hash::{FxBuildHasher, FxHashMap};

use super::decoder::{Extra, Pending, Row};
use super::location_table::LocationId;
use super::schema::{Column, Selection};
use super::texts::TextId;

/// What two rows must agree in.
#[derive(Hash)]
struct Key<'a> {
    event: TextId,
    comm: TextId,
    leaf: LocationId,
    stack: &'a [LocationId],
    extra: Option<&'a Extra>,
}

impl Key<'_> {
    /// `==` on the stacks would call `memcmp`, which with AVX-512 takes 100 ns for an empty slice's dangling pointer.
    #[inline(always)]
    fn is_same_as(&self, other: &Self) -> bool {
        (self.event, self.comm, self.leaf, self.extra) == (other.event, other.comm, other.leaf, other.extra)
            && self.stack.iter().eq(other.stack)
    }
}

#[inline(always)]
fn key_of(pending: &Pending, position: usize) -> Key<'_> {
    let row = &pending.rows[position];
    let stack_start = position.checked_sub(1).map_or(0, |before| pending.rows[before].stack_end);
    let stack = &pending.stacks[stack_start as usize..row.stack_end as usize];
    Key { event: row.event, comm: row.comm, leaf: row.leaf, stack, extra: pending.extras.get(position) }
}

/// Rows without a period stay apart, since a summary counts each as one event.
#[inline(always)]
fn sum_of(first: &Row, second: &Row) -> Option<i64> {
    first.period?.checked_add(second.period?)
}

pub(super) struct Folding {
    /// The pending rows, by the hash of their keys. Folding is optional, so of two rows with one hash, one is forgotten.
    rows: FxHashMap<u64, u32>,
    /// The row last used for each location, which spares most samples of a flat profile the hash table.
    recent_of_leaf: Vec<u32>,
    /// Whether the query reads `pid`, `tid`, `cpu` and `ip`.
    is_read: [bool; 4],
}

impl Folding {
    pub fn new(selection: &Selection) -> Self {
        let is_read = [Column::Pid, Column::Tid, Column::Cpu, Column::Ip].map(|column| selection.has(&[column]));
        Self { rows: FxHashMap::default(), recent_of_leaf: Vec::new(), is_read }
    }

    /// The quick way for a row that has no callers and no extras. False if it must be pushed and folded as any other.
    #[inline(always)]
    pub fn fold_flat(&mut self, pending: &mut Pending, row: &Row) -> bool {
        let Some(&recent) = self.recent_of_leaf.get(row.leaf as usize) else { return false };
        let Some(known) = pending.rows.get_mut(recent as usize) else { return false };
        let sum = sum_of(known, row);
        let is_folded = (known.event, known.comm, known.leaf) == (row.event, row.comm, row.leaf) && sum.is_some();
        if is_folded {
            known.period = sum;
            pending.folded[recent as usize] += 1;
        }
        is_folded
    }

    /// Adds the newest row to an equal one, if there is any.
    #[inline(always)]
    pub fn fold_last(&mut self, pending: &mut Pending) {
        if let Some(extra) = pending.extras.last_mut() {
            self.clear_unread(extra);
        }
        let last = pending.rows.len() - 1;
        let key = key_of(pending, last);
        let leaf = key.leaf as usize;
        let known = self.rows.entry(FxBuildHasher.hash_one(&key)).or_insert(last as u32);
        let earlier = *known as usize;
        match sum_of(&pending.rows[earlier], &pending.rows[last]) {
            Some(sum) if earlier != last && key_of(pending, earlier).is_same_as(&key) => {
                pending.rows.truncate(last);
                pending.extras.truncate(last);
                pending.stacks.truncate(pending.rows[last - 1].stack_end as usize);
                pending.rows[earlier].period = Some(sum);
                pending.folded[earlier] += 1;
            }
            _ => {
                *known = last as u32;
                pending.folded.push(1);
            }
        }
        if self.recent_of_leaf.len() <= leaf {
            self.recent_of_leaf.resize(leaf + 1, 0);
        }
        self.recent_of_leaf[leaf] = *known;
    }

    #[inline]
    fn clear_unread(&self, extra: &mut Extra) {
        let [pid, tid, cpu, ip] = self.is_read;
        *extra = Extra {
            pid: if pid { extra.pid } else { None },
            tid: if tid { extra.tid } else { None },
            cpu: if cpu { extra.cpu } else { None },
            ip: if ip { extra.ip } else { None },
            stack_complete: extra.stack_complete,
            state: extra.state,
            ..Extra::default()
        };
    }

    /// For when the pending rows have become a batch.
    pub fn clear(&mut self) {
        self.rows.clear();
    }
}
