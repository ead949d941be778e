//! The pool of a target that was given no inputs: one for each path that exploration finds, if those cover it.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use perfql_base::{Error, Result, Value};
use perfql_binary::{ElfAddress, Image, Signature};
use perfql_code::analysis::{ExploredInput, explored_inputs};
use perfql_code::inputs::{ARGUMENT_REGISTERS, Assignment, Key, Slot, describe_pool};
use perfql_code::target::BinaryFile;

use super::Pool;
use super::coverage::{Coverage, Fate, Gap};
use super::missing::{key_of, parameter_in};
use crate::harness::{Harness, Recipe};
use crate::measure::Experiment;
use crate::request::Inputs;
use crate::target::{Form, Target};

/// An explored input that takes longer than this is taken to hang, unless `timeout` allows more.
const CALL_TIME: Duration = Duration::from_secs(2);

/// What trying some inputs showed.
struct Tried<'a> {
    coverage: Coverage<'a>,
    usable: Vec<Assignment>,
    /// The rest, by what they did.
    dropped: BTreeMap<String, Vec<Assignment>>,
}

/// `shared` is the explored pool of an earlier target in the list. It is used if the target can run all of it.
pub fn pool(
    experiment: &Experiment,
    target: &Target,
    form: &Form,
    function: ElfAddress,
    shared: Option<&Rc<Pool>>,
) -> Result<Rc<Pool>> {
    let no_inputs = || Ok(Rc::new(Pool::of_one(Assignment::new())));
    let Some(binary) = target.code.binary() else { return no_inputs() };
    // A region of `main` has the program's own arguments.
    if binary.elf.function_at(function).is_some_and(|symbol| symbol.name == "main") {
        return no_inputs();
    }
    let explored = explored_inputs(&target.code, function, target.setup.clone(), experiment.job);
    let mut found: Vec<Assignment> = Vec::new();
    for input in explored.inputs.iter().map(assignment) {
        if !found.contains(&input) {
            found.push(input);
        }
    }
    if found.is_empty() {
        found.push(Assignment::new());
    }
    let is_asked_for = matches!(experiment.request.inputs, Some(Inputs::Explored));
    let Some(mut tried) = try_inputs(experiment, target, form, binary, found, is_asked_for)? else {
        return no_inputs();
    };
    // A register that is merely passed on to the kernel looks like an argument, and one that is unused does not. Reading
    // the DWARF that tells takes time, so it waits until it matters.
    let gap = tried.coverage.gap(&explored);
    let signature =
        if gap.is_some() || !tried.dropped.is_empty() { Signature::of(&binary.elf, function) } else { None };
    let takes_arguments = signature.as_ref().map_or(tried.coverage.has_arguments, |signature| !signature.is_empty());
    // With no arguments, perfql has chosen nothing: the call is the user's own, and is not confined.
    let is_own_call = !takes_arguments || !tried.coverage.has_arguments && tried.dropped.is_empty();
    if let Some(gap) = if is_own_call { tried.coverage.unset_variable() } else { gap }
        && !is_asked_for
    {
        return Err(refusal(target, &describe_gap(&gap, &tried.coverage, binary, signature.as_ref()), true));
    } else if is_own_call {
        return no_inputs();
    }
    report_dropped(experiment, target, &tried)?;
    if let Some(shared) = shared
        && shared.inputs != tried.usable
        && try_inputs(experiment, target, form, binary, shared.inputs.clone(), true)?
            .is_some_and(|tried| tried.dropped.is_empty())
    {
        return Ok(Rc::clone(shared));
    }
    Ok(Rc::new(Pool { description: Some(describe_pool(&tried.usable)), inputs: tried.usable, was_explored: true }))
}

/// Calls the target, confined, with each input; or without `tries_all`, until one shows that they cannot cover it.
/// It gives `None` without a call if the target is a whole program.
fn try_inputs<'a>(
    experiment: &Experiment,
    target: &Target,
    form: &Form,
    binary: &'a BinaryFile,
    inputs: Vec<Assignment>,
    tries_all: bool,
) -> Result<Option<Tried<'a>>> {
    let coverage = Coverage::new(Image::of(&binary.elf), binary.is_go(), target.setup.is_some());
    let mut tried = Tried { coverage, usable: Vec::new(), dropped: BTreeMap::new() };
    let recipe = Recipe::new(target, form, Rc::new(Pool { inputs, description: None, was_explored: true }), &[]);
    let mut alive = None;
    for (number, input) in recipe.pool.inputs.iter().enumerate() {
        let mut harness = alive.take().map_or_else(|| Harness::start(experiment, &recipe, 0), Ok)?;
        if harness.is_whole_program {
            return Ok(None);
        }
        if target.setup.is_none() && experiment.request.launch.timeout.is_none() {
            harness.process.tracee.timeout = Some(CALL_TIME);
        }
        harness.process.advice.clear();
        match tried.coverage.observe(&mut harness, number, binary.is_go())? {
            Fate::Returned => {
                tried.usable.push(input.clone());
                alive = Some(harness);
            }
            Fate::Dropped(deed) => tried.dropped.entry(deed).or_default().push(input.clone()),
        }
        if !tries_all && tried.coverage.has_arguments && tried.coverage.has_gap() {
            break;
        }
    }
    Ok(Some(tried))
}

fn report_dropped(experiment: &Experiment, target: &Target, tried: &Tried) -> Result<()> {
    for (deed, inputs) in &tried.dropped {
        if tried.usable.is_empty() {
            return Err(refusal(
                target,
                &format!("exploration found no usable input: with {}, it {deed}", describe_pool(inputs)),
                false,
            ));
        }
        experiment.job.notice(format!(
            "the explored inputs {} are left out: with them {} {deed}",
            describe_pool(inputs),
            target.name
        ));
    }
    Ok(())
}

fn describe_gap(gap: &Gap, coverage: &Coverage, binary: &BinaryFile, signature: Option<&Signature>) -> String {
    let named = |labels| {
        let argument = coverage.argument(labels);
        key_of(argument, binary.is_go()) + &parameter_in(argument, signature)
    };
    match gap {
        Gap::Loop(labels, place) => format!("{} decides how much work it does{place}", named(*labels)),
        Gap::Untried(labels, place) => {
            format!("not every way was tried of a branch that depends on {}{place}", named(*labels))
        }
        Gap::Variable(name, place) => {
            format!("a branch depends on the variable {name}, which the program has not set yet{place}")
        }
        Gap::Failure(cause) => format!("with one of them, {cause}"),
        Gap::TooLong => "it runs too long to see what its arguments decide".into(),
    }
}

/// The error that shows the three ways to give a target its inputs.
pub fn refusal(target: &Target, cause: &str, could_explore: bool) -> Error {
    let name = &target.name;
    let explored = if could_explore { "the explored inputs anyway" } else { "explored inputs, where there are any" };
    Error::Refused(format!(
        "{name} needs real inputs, since explored ones would give a made-up figure: {cause}.\n\
         Use one of:\n  \
           call => 'all', or call => N, with args: its real calls in its program\n  \
           data => {{arg0: ..., arg1: ...}}: inputs of your own\n  \
           inputs => 'explored': {explored}"
    ))
}

fn assignment(input: &ExploredInput) -> Assignment {
    let integers = ARGUMENT_REGISTERS.into_iter().zip(input.registers);
    let integers = integers.filter_map(|(register, value)| Some((Key::of(register), Value::Integer(value?.into()))));
    // The bits do not say whether they are a float or a double, so this takes the reading that keeps all of them.
    let float = |&(register, bits): &(_, u64)| match u32::try_from(bits).map(f32::from_bits) {
        Ok(single) if single.is_normal() => (Key::of(register), Value::Float(single)),
        _ if f64::from_bits(bits).is_nan() => (Key::of(register), Value::Bytes(bits.to_le_bytes().into())),
        _ => (Key::of(register), Value::Double(f64::from_bits(bits))),
    };
    let cell = |(address, bytes): &(u64, Vec<u8>)| {
        (Key { spelling: format!("{address:#x}"), slot: Slot::Address(*address) }, Value::Bytes(bytes.clone()))
    };
    let all = integers.chain(input.floats.iter().map(float)).chain(input.memory.iter().map(cell));
    all.map(|(key, value)| (key, Arc::new(value))).collect()
}
