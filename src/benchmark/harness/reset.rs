//! Finds what a target changes, and decides what is put back before it is called again.

use std::collections::BTreeSet;

use perfql_base::{Error, Result, refuse};
use perfql_binary::RuntimeAddress;
use perfql_explore::Routine;
use perfql_inject::{Process, Remote};
use perfql_method::Renewal;

use super::Harness;
use super::changes::{AddressSpace, changes};
use super::watch::{Conduct, WATCHED_INPUTS};
use crate::codegen::CACHE_LINE;
use crate::codegen::restorer::{Restorer, Undo, copy};
use crate::ranges::{Ranges, merged, widened, within, without};

/// A replayed call must change the same memory twice in a row, within this many calls.
const MAX_LEARNING_CALLS: usize = 8;
/// The single steps that may go on finding that a target only overwrites its output.
const OVERWRITE_STEPS: u64 = 1500;

/// What is put back before a call.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Reset {
    #[default]
    Nothing,
    /// The memory of the inputs with these keys. With none, the target changes only what `setup` writes.
    Inputs(BTreeSet<String>),
    /// All that the calls change, as `restore => true` asks.
    Everything,
    /// All that a replayed call changes.
    Replay,
}

impl Reset {
    pub fn renewal(&self) -> Renewal {
        match self {
            Self::Nothing => Renewal::Never,
            Self::Inputs(keys) if keys.is_empty() => Renewal::BySetup,
            Self::Inputs(_) | Self::Replay => Renewal::EachCall,
            Self::Everything => Renewal::EachWindow,
        }
    }
}

/// Undoes changes from outside the process.
fn put_back(process: &Remote, snapshot: &Remote, ranges: &Ranges) -> Result<()> {
    ranges.iter().try_for_each(|range| copy(snapshot, range, process, RuntimeAddress(range.start)))
}

impl Harness<'_> {
    /// A stopped fork, which keeps the memory as it is now.
    pub(super) fn snapshot(&self) -> Result<Process> {
        Process::fork(&self.process, None, &self.experiment.job.cancel)
    }

    /// The memory of the inputs whose keys are wanted.
    fn given(&self, wanted: impl Fn(&String) -> bool) -> Ranges {
        let memory = self.generator.arguments.memory.iter().filter(|given| wanted(&given.key));
        merged(memory.map(|given| given.range.clone()).collect())
    }

    /// The memory in which the target can keep something. The kernel writes to the area that is left out.
    pub(super) fn scope(&self, space: &AddressSpace) -> Ranges {
        let writable = [space.writable(self.replay.is_some()), self.given(|_| true)].concat();
        without(&writable, self.process.task.restartable_sequence_area().as_slice())
    }

    /// The same, without the inputs that are put back before each call.
    pub(super) fn lasting_scope(&self, space: &AddressSpace) -> Ranges {
        let is_put_back = |key: &String| matches!(&self.recipe.reset, Reset::Inputs(keys) if keys.contains(key));
        without(&self.scope(space), &self.given(is_put_back))
    }

    /// Generates the code for the recipe's reset.
    pub(super) fn install_reset(&mut self) -> Result<()> {
        self.generator.restorer = match (&self.recipe.reset, self.replay) {
            _ if self.is_whole_program => None,
            (Reset::Inputs(keys), _) => {
                let undo = Undo { ranges: self.given(|key| keys.contains(key)), ..Undo::default() };
                Some(Restorer::new(&self.process, &undo, &self.process)?)
            }
            (Reset::Everything, _) => {
                let snapshot = self.snapshot()?;
                let undo = self.learn_everything(&snapshot)?;
                Some(Restorer::new(&self.process, &undo, &snapshot)?)
            }
            (Reset::Replay, Some(replay)) => Some(Restorer::new(&self.process, &replay.undo, &replay.template)?),
            _ => None,
        };
        // That code has the restorer in it.
        self.watched_call = None;
        Ok(())
    }

    /// Puts the address space back as it was, and gives what that took, and the memory that still differs.
    fn undo_address_space(&mut self, space: &AddressSpace, snapshot: &Remote) -> Result<Undo> {
        let system_calls = space.undo(&AddressSpace::of(&self.process)?)?;
        for (number, arguments) in &system_calls {
            self.process.require("put the memory back", *number, arguments)?;
        }
        Ok(Undo { system_calls, ranges: changes(&self.process, snapshot, &self.scope(space))? })
    }

    /// What a replayed call changes. `template` is the process that this one was forked from. It gives that exactly,
    /// and then in whole cache lines, which are quicker to put back.
    pub fn learn_replay(&mut self, template: &Remote) -> Result<(Ranges, Undo)> {
        let space = AddressSpace::of(&self.process)?;
        let (mut exact, mut undo) = (Ranges::new(), None::<Undo>);
        for _ in 0..MAX_LEARNING_CALLS {
            self.watch_call(0)?;
            let found = self.undo_address_space(&space, template)?;
            exact = merged([exact, found.ranges].concat());
            let lines = Undo {
                system_calls: found.system_calls,
                ranges: within(&widened(&exact, CACHE_LINE), &self.scope(&space)),
            };
            put_back(&self.process, template, &lines.ranges)?;
            if undo.as_ref() == Some(&lines) {
                return Ok((exact, lines));
            }
            undo = Some(lines);
        }
        refuse!("it changes other memory each time, as code does that depends on the clock or on random numbers")
    }

    /// What `restore => true` must put back: all that the calls change, but for the state of `setup` itself.
    fn learn_everything(&mut self, snapshot: &Remote) -> Result<Undo> {
        let space = AddressSpace::of(&self.process)?;
        let has_setup = matches!(self.generator.setup, Some(Routine::Function(_)));
        let (mut all, mut by_setup, mut by_target) = (Undo::default(), Ranges::new(), Ranges::new());
        let inputs = self.recipe.pool.inputs.len();
        for input in 0..inputs.min(WATCHED_INPUTS) {
            let begun = self.begin_call(input)?;
            let mut after_setup = None;
            if has_setup {
                by_setup.extend(changes(&self.process, snapshot, &self.scope(&space))?);
                after_setup = Some(self.snapshot()?);
            }
            self.watch_target(begun)?;
            self.run_teardown()?;
            if let Some(after_setup) = after_setup {
                by_target.extend(changes(&self.process, &after_setup, &self.scope(&space))?);
            }
            let found = self.undo_address_space(&space, snapshot)?;
            put_back(&self.process, snapshot, &within(&widened(&found.ranges, CACHE_LINE), &self.scope(&space)))?;
            // Such a call is harmless after an input that has not made the change that it undoes.
            for call in found.system_calls {
                if !all.system_calls.contains(&call) {
                    all.system_calls.push(call);
                }
            }
            all.ranges.extend(found.ranges);
        }
        if inputs > WATCHED_INPUTS {
            all.ranges.extend(self.given(|_| true));
        }
        all.ranges = within(&widened(&all.ranges, CACHE_LINE), &self.scope(&space));

        if has_setup {
            self.spare_state_of_setup(&mut all, &by_setup, &by_target);
        }
        Ok(all)
    }

    /// Takes what only `setup` changes out of `undo`, so that a generator of random numbers, say, goes on.
    fn spare_state_of_setup(&self, undo: &mut Undo, by_setup: &Ranges, by_target: &Ranges) {
        let (given, own_state) = (self.given(|_| true), without(by_setup, by_target));
        let own_file = Vec::from_iter(self.process.module.as_ref().map(|module| module.extent()));
        // Changes anywhere else are probably the allocator's, and it would not survive having only some of them undone.
        let plain_data = [given.clone(), widened(by_setup, CACHE_LINE), own_file].concat();
        if undo.system_calls.is_empty() && without(by_target, &plain_data).is_empty() {
            let target_lines = within(&undo.ranges, &widened(by_target, CACHE_LINE));
            undo.ranges = without(&target_lines, &own_state);
        } else if !without(&own_state, &given).is_empty() {
            self.experiment.job.notice(format!(
                "{} allocates, so restore puts back the state of setup too, and every call gets the same input. \
                 Without restore, setup runs again before each call",
                self.process.running
            ));
        }
    }

    /// Calls each of the first inputs once, as long as `goes_on` says so, and finds out whether the target changes its
    /// input. It gives how many it called, and the reset that this needs. The inputs are left as they were.
    pub(super) fn learn_inputs(
        &mut self,
        conduct: &mut Conduct,
        goes_on: impl Fn(usize) -> bool,
    ) -> Result<(usize, Reset)> {
        let (given, space) = (self.given(|_| true), AddressSpace::of(&self.process)?);
        let has_setup = matches!(self.generator.setup, Some(Routine::Function(_)));
        let (pristine, scope) = (self.snapshot()?, if has_setup { self.scope(&space) } else { given.clone() });
        let (mut by_setup, mut by_target, mut called) = (Ranges::new(), Ranges::new(), 0);
        for input in (0..self.recipe.pool.inputs.len()).take_while(|input| goes_on(*input)) {
            // The first time, `setup` may write the very values that are there, and so seem to write nothing.
            for _ in 0..if has_setup && input == 0 { 2 } else { 1 } {
                let before_setup = if has_setup { Some(self.snapshot()?) } else { None };
                let begun = self.begin_call(input)?;
                if let Some(before_setup) = before_setup {
                    by_setup.extend(changes(&self.process, &before_setup, &scope)?);
                }
                let before_target = self.snapshot()?;
                conduct.add(self.watch_target(begun)?);
                let changed = changes(&self.process, &before_target, &scope)?;
                self.run_teardown()?;
                let spoilt = within(&widened(&changed, CACHE_LINE), &self.given(|key| !self.touches(key, &by_setup)));
                put_back(&self.process, &pristine, &spoilt)?;
                by_target.extend(changed);
            }
            called += 1;
        }
        let all_keys = self.generator.arguments.memory.iter().map(|given| &given.key).collect::<BTreeSet<_>>();
        let keys = all_keys.into_iter().filter(|key| self.touches(key, &by_target) && !self.touches(key, &by_setup));
        let keys: BTreeSet<String> = keys.cloned().collect();
        let spoils_setup = !within(&by_target, &by_setup).is_empty();
        Ok((called, if keys.is_empty() && !spoils_setup { Reset::Nothing } else { Reset::Inputs(keys) }))
    }

    /// Whether any of `changed` is in the memory of the input with this key.
    fn touches(&self, key: &String, changed: &Ranges) -> bool {
        !changed.is_empty() && !within(changed, &self.given(|other| other == key)).is_empty()
    }

    /// Whether the memory that a short target changes is only its output: it runs just the same on what it has written,
    /// and writes the same again. Then nothing need be put back, and calls can overlap as they would in a loop.
    /// This harness must be fresh, and have no reset.
    pub(super) fn only_overwrites(&mut self) -> Result<bool> {
        let mut check = || {
            let (given, pristine, mut budget) = (self.given(|_| true), self.snapshot()?, OVERWRITE_STEPS);
            for input in 0..self.recipe.pool.inputs.len() {
                // A first call may initialize something.
                self.watch_call(input)?;
                put_back(&self.process, &pristine, &changes(&self.process, &pristine, &given)?)?;
                let Some(on_fresh) = self.trace_call(input, &mut budget)? else { return Ok(false) };
                let written = self.snapshot()?;
                if self.trace_call(input, &mut budget)? != Some(on_fresh)
                    || !changes(&self.process, &written, &given)?.is_empty()
                {
                    return Ok(false);
                }
            }
            Ok(true)
        };
        match check() {
            Err(Error::Program(_)) => Ok(false),
            checked => checked,
        }
    }
}
