//! The inputs that one series draws from, and their order.

use crate::rows::Shape;
use crate::{Assignment, Branch};

/// Zen 3 learns 16,384 random branch outcomes in a row.
const UNLEARNABLE: usize = 1 << 18;

#[derive(Clone, Debug)]
pub struct Pool {
    /// Never empty.
    pub inputs: Vec<Assignment>,
    /// The `inputs` column.
    pub description: Option<String>,
}

impl Pool {
    pub fn of_one(input: Assignment) -> Self {
        Self { inputs: vec![input], description: None }
    }

    /// One period of the order in which the inputs are used. Every input is in it equally often.
    pub fn order(&self, branch: Branch, shape: Shape, seed: i64) -> Vec<u32> {
        let size = self.inputs.len();
        let per_sample = (shape.calls() * shape.windows) as usize;
        // Where a sample can hold the whole mix, each one does.
        let has_whole_mix = per_sample.is_multiple_of(size) && per_sample <= UNLEARNABLE;
        let round_robin = |length: usize| (0..length).map(|position| (position % size) as u32).collect::<Vec<_>>();
        match branch {
            _ if size == 1 => vec![0],
            // The harness's own branches between single calls erase the history, so only repetition can be learnt.
            Branch::Predictable if shape.calls() == 1 && has_whole_mix => {
                (0..per_sample).map(|position| (position * size / per_sample) as u32).collect()
            }
            Branch::Predictable => round_robin(size),
            Branch::Unpredictable => {
                let block =
                    if has_whole_mix && per_sample >= 64 { per_sample } else { UNLEARNABLE.next_multiple_of(size) };
                let mut order = round_robin(UNLEARNABLE.next_multiple_of(block));
                let mut random = fastrand::Rng::with_seed(seed as u64);
                order.chunks_mut(block).for_each(|block| random.shuffle(block));
                order
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_orders_have_the_same_mix_and_a_seed_repeats_one() {
        let pool = Pool { inputs: vec![Assignment::new(); 3], description: None };
        let shape = Shape { copies: 1, trips: 300, windows: 1 };
        let random = pool.order(Branch::Unpredictable, shape, 7);
        assert!(random.len() >= UNLEARNABLE);
        assert!(random.chunks(300).all(|sample| sample.iter().filter(|input| **input == 2).count() == 100));
        assert_eq!(random, pool.order(Branch::Unpredictable, shape, 7));
        assert_ne!(random, pool.order(Branch::Unpredictable, shape, 8));
        assert_eq!(pool.order(Branch::Predictable, shape, 7), [0, 1, 2]);
    }
}
