//! The pool of a series: the inputs that were given, or else one for each path that exploration finds.

use std::time::{Duration, Instant};

use perfql_base::{Error, Result, Value};
use perfql_binary::ElfAddress;
use perfql_code::analysis::{ExploredInput, explored_inputs};
use perfql_code::inputs::{ARGUMENT_REGISTERS, describe_pool};
use perfql_explore::Routine;

use super::Trial;
use super::pool::Pool;
use super::rig::Rig;
use super::subject::{Form, Subject};
use crate::{Assignment, Key, Slot};

/// An explored input that takes longer than this is taken to hang.
const CALL_TIME: Duration = Duration::from_millis(200);
/// Inputs that have not been tried by then are left out.
const TRIAL_TIME: Duration = Duration::from_secs(1);

/// `shared` is the explored pool of an earlier target in the list, which keeps a comparison fair.
pub fn pool_for(trial: &Trial, subject: &Subject, form: &Form, shared: Option<&Pool>) -> Result<Pool> {
    let (request, pinned) = (trial.request, &trial.setting.data);
    if let Some(inputs) = &request.inputs {
        let pool = inputs.combinations().into_iter().map(|input| [pinned.clone(), input].concat());
        return Ok(Pool { inputs: pool.collect(), description: Some(inputs.to_string()) });
    }
    let sets_own_inputs = request.data.is_some() || matches!(subject.setup, Some(Routine::Code(_)));
    let entry = match form {
        _ if sets_own_inputs || subject.target.name == "main" => None,
        Form::Function { address: entry, .. } | Form::Region { function: entry, .. } => Some(*entry),
        Form::Main | Form::Inline(..) => None,
    };
    let Some(entry) = entry else { return Ok(Pool::of_one(pinned.clone())) };
    if let Some(known) = subject.explored.borrow().get(&entry) {
        return Ok(known.clone());
    }
    let pool = match shared {
        Some(shared) if survivors(trial, subject, form, shared.inputs.clone())? == shared.inputs => shared.clone(),
        _ => explore(trial, subject, form, entry)?,
    };
    subject.explored.borrow_mut().insert(entry, pool.clone());
    Ok(pool)
}

fn explore(trial: &Trial, subject: &Subject, form: &Form, entry: ElfAddress) -> Result<Pool> {
    let mut found: Vec<Assignment> = Vec::new();
    for input in explored_inputs(&subject.target, entry, subject.setup.clone()).into_iter().map(assignment) {
        found.extend((!found.contains(&input)).then_some(input));
    }
    // With one path that reads no argument, or in `main`, there is nothing to choose.
    let needs_none = |inputs: &[Assignment]| inputs == [Assignment::new()];
    let usable = if needs_none(&found) { found } else { survivors(trial, subject, form, found)? };
    if usable.is_empty() {
        let name = &subject.name;
        trial.job.notice(format!(
            "exploration found no usable input for {name}, so its arguments are 0; give some with data or inputs"
        ));
    }
    if usable.is_empty() || needs_none(&usable) {
        return Ok(Pool::of_one(Assignment::new()));
    }
    Ok(Pool { description: Some(describe_pool(&usable)), inputs: usable })
}

fn assignment(input: ExploredInput) -> Assignment {
    let key = |register| Key { spelling: format!("{register:?}").to_lowercase(), slot: Slot::Register(register) };
    let integers = ARGUMENT_REGISTERS.into_iter().zip(input.registers);
    let integers = integers.filter_map(|(register, value)| Some((key(register), Value::Integer(value?.into()))));
    let float = |(register, bits): (_, u64)| match u32::try_from(bits).map(f32::from_bits) {
        Ok(single) if single.is_normal() => (key(register), Value::Float(single)),
        _ if f64::from_bits(bits).is_nan() => (key(register), Value::Bytes(bits.to_le_bytes().into())),
        _ => (key(register), Value::Double(f64::from_bits(bits))),
    };
    let registers = integers.chain(input.floats.into_iter().map(float));
    let cell = |(address, bytes)| {
        (Key { spelling: format!("{address:#x}"), slot: Slot::Address(address) }, Value::Bytes(bytes))
    };
    registers.chain(input.memory.into_iter().map(cell)).collect()
}

/// The inputs with which the target returns, call after call. A failure costs the process, so a new one takes over.
fn survivors(trial: &Trial, subject: &Subject, form: &Form, inputs: Vec<Assignment>) -> Result<Vec<Assignment>> {
    let pool = Pool { inputs, description: None };
    let (started, mut rig, mut usable) = (Instant::now(), None, Vec::new());
    for (number, input) in pool.inputs.iter().enumerate().take_while(|_| started.elapsed() < TRIAL_TIME) {
        let mut live = match rig.take().map_or_else(|| Rig::start(trial, subject, form, &pool, None), Ok) {
            Ok(live) if live.is_whole_program => return Ok(vec![Assignment::new()]),
            started => started?,
        };
        live.process.tracee.timeout =
            Some(if subject.setup.is_some() { trial.timeout() } else { CALL_TIME.min(trial.timeout()) });
        match (0..3).try_for_each(|_| live.watch_call(number).map(drop)) {
            Ok(()) => {
                usable.push(input.clone());
                rig = Some(live);
            }
            Err(Error::Failed(_)) => {}
            Err(cancelled) => return Err(cancelled),
        }
    }
    Ok(usable)
}
