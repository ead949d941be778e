//! The inputs that one series draws from: which they are, whether they can be trusted, and their order.

mod coverage;
mod explored;
mod missing;
mod printing;
mod taint;
mod walk;

use std::collections::HashMap;
use std::rc::Rc;

use perfql_base::Result;
use perfql_binary::ElfAddress;
use perfql_code::inputs::Assignment;
use perfql_explore::Routine;
use perfql_method::Shape;

pub use self::explored::refusal;
use crate::harness::Recipe;
use crate::measure::Experiment;
use crate::request::Setting;
use crate::target::{Form, Target};
use crate::{Branch, State};

/// Zen 3 learns 16,384 random branch outcomes in a row.
const UNLEARNABLE: usize = 1 << 18;
/// Shuffling fewer calls than this at a time would leave an order that can be partly learnt.
const SHORTEST_SHUFFLE: usize = 64;

#[derive(Clone, Debug)]
pub struct Pool {
    /// Never empty.
    pub inputs: Vec<Assignment>,
    /// The `inputs` column.
    pub description: Option<String>,
    /// perfql chose them, so it must keep the target from changing anything outside its process.
    pub was_explored: bool,
}

/// Finds the pool of each series of a call, and remembers what that took.
#[derive(Default)]
pub struct Pools {
    /// By the position of the target, and the function that gets the inputs.
    explored: HashMap<(usize, ElfAddress), Rc<Pool>>,
    /// The values of `data` that have been found complete, with the position of the target.
    checked: Vec<(usize, Assignment)>,
}

impl Pools {
    /// `shared` is the explored pool of an earlier target in the list, which keeps a comparison fair.
    pub fn pool_for(
        &mut self,
        experiment: &Experiment,
        target: &Target,
        form: &Form,
        shared: Option<&Rc<Pool>>,
    ) -> Result<Rc<Pool>> {
        let (request, pinned) = (experiment.request, &experiment.setting.data);
        let given = Rc::new(match request.pool() {
            Some(inputs) => Pool {
                inputs: inputs.combinations().into_iter().map(|input| [pinned.clone(), input].concat()).collect(),
                description: Some(inputs.to_string()),
                was_explored: false,
            },
            None => Pool::of_one(pinned.clone()),
        });
        let Some(function) = form.function() else { return Ok(given) };
        if target.code.name == "main" {
            return Ok(given);
        }
        // The checks run the code where it is in its file, whatever `config` says.
        let setting = Setting {
            state: State { cpu: experiment.setting.state.cpu, ..State::default() },
            ..experiment.setting.clone()
        };
        let experiment = &Experiment { setting: &setting, ..*experiment };
        let has_assembly_setup = matches!(target.setup, Some(Routine::Code(_)));
        if request.data.is_none() && request.pool().is_none() && !has_assembly_setup {
            if let Some(known) = self.explored.get(&(target.position, function)) {
                return Ok(Rc::clone(known));
            }
            let pool = explored::pool(experiment, target, form, function, shared)?;
            self.explored.insert((target.position, function), Rc::clone(&pool));
            return Ok(pool);
        }
        // `data => {}` asks for zeros.
        let is_all_zero = given.inputs[0].is_empty() && request.data.is_some();
        let entry = (target.position, pinned.clone());
        if !is_all_zero && !self.checked.contains(&entry) {
            missing::check(experiment, &Recipe::new(target, form, Rc::clone(&given), &[]), function)?;
            self.checked.push(entry);
        }
        Ok(given)
    }
}

impl Pool {
    pub fn of_one(input: Assignment) -> Self {
        Self { inputs: vec![input], description: None, was_explored: false }
    }

    /// One period of the order in which the inputs are used. Every input is in it equally often.
    pub fn order(&self, branch: Branch, shape: Shape, seed: i64) -> Vec<u32> {
        let size = self.inputs.len();
        let per_sample = shape.calls_in_sample() as usize;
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
                let block = if has_whole_mix && per_sample >= SHORTEST_SHUFFLE {
                    per_sample
                } else {
                    UNLEARNABLE.next_multiple_of(size)
                };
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
        let pool = Pool { inputs: vec![Assignment::new(); 3], description: None, was_explored: false };
        let shape = Shape { copies: 1, trips: 300, windows: 1 };
        let random = pool.order(Branch::Unpredictable, shape, 7);
        assert!(random.len() >= UNLEARNABLE);
        assert!(random.chunks(300).all(|sample| sample.iter().filter(|input| **input == 2).count() == 100));
        assert_eq!(random, pool.order(Branch::Unpredictable, shape, 7));
        assert_ne!(random, pool.order(Branch::Unpredictable, shape, 8));
        assert_eq!(pool.order(Branch::Predictable, shape, 7), [0, 1, 2]);
    }
}
