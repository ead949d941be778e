//! `profile`.

use datafusion::common::Result;

use super::common::{LAUNCH, PROVENANCE, SAVE};
use crate::arguments::Arguments;
use crate::declaration::{Bound, Effect, Offer, Parameter, Source};

pub static PROFILE: Source = Source {
    name: "profile",
    description: "Every call of a program's functions, counted exactly and timed. The code is patched in memory, so it \
                  needs no rebuild.",
    parameters: &[
        &[
            Parameter::optional("command", "The command to run, split as a shell would split it."),
            Parameter::optional(
                "functions",
                "Names, patterns (`'sqlite3*'`), regions, labels and addresses, each perhaps after `'LIBRARY:'`, or \
                 after `'!'` to leave it out. By default, every function and label of the executable.",
            ),
            Parameter::optional(
                "events",
                "By default `duration_time`, and for a command `cycles`, where `rdpmc` reads it quickly.",
            )
            .offering(Offer::Events),
            Parameter::optional("summary", "`true` gives one row for each function, in constant memory.")
                .offering(Offer::Boolean),
            Parameter::optional("timeout", "Kills the program after this long, and keeps its calls."),
            SAVE,
        ],
        LAUNCH,
        &[
            Parameter::optional("arguments", "`true` adds each call's arguments, result and caller.")
                .offering(Offer::Boolean),
            Parameter::optional("pid", "A running process, instead of a command. It is left as it was."),
            Parameter::optional("duration", "When to stop, such as `'2s'`. By default, when the process ends."),
        ],
    ],
    columns: &[
        &[
            ("file, address", "The binary, and the ELF virtual address of the entry."),
            ("name, symbol", "The function, region or label; and the function that holds it."),
            ("calls", "In a summary, which has none of the columns from `pid` to `ended_by`, nor `finish`."),
            ("pid, tid", "The process and thread."),
            ("call_id, parent_id, depth", "The call tree. A thread's outermost calls have no parent, and depth 0."),
            ("start", "Nanoseconds from the program's launch, or from when it was patched."),
            (
                "ended_by",
                "`return`; `unwind`, by an exception or `longjmp`; `exit`, with its thread; `jump`, a tail call whose return was not seen; or `detach`, when perfql left the process.",
            ),
            (
                "EVENT",
                "What the call spent, with its callees and without the probes. A summary counts recursion once. NULL where the probes leave a time more uncertain than it is large.",
            ),
            ("exclusive", "A struct of the same, without the tracked callees."),
            ("uncertainty, exclusive_uncertainty", "In a summary: structs of how far each time may be off."),
            ("finish", "When the call ended, on the clock of `start`. The probes inside it lie between the two."),
            (
                "data, result",
                "With `arguments`: a struct of the integer arguments `arg0` to `arg5`, and the integer result.",
            ),
            ("stored", "With `arguments`: for `posix_memalign`, the pointer that it stored."),
            ("caller", "With `arguments`: the `file`, `address` and `symbol` of the instruction that made the call."),
        ],
        PROVENANCE,
    ],
    units: super::common::measured_unit,
    example: "SELECT name, calls, duration_time, exclusive.duration_time AS own FROM profile('./a.out', summary => true)",
    effect: Effect::Runs,
    bind,
};

#[cfg(target_arch = "x86_64")]
fn bind(arguments: &Arguments) -> Result<Bound> {
    use datafusion::common::plan_err;
    use perfql_calls::{Profile, Request, Subject};

    use crate::arguments::Argument;
    let pid = arguments.read("pid", |pid| Ok(pid.integer(1..=i32::MAX.into())? as i32))?;
    let (launch, duration) = (super::common::launch(arguments)?, arguments.read("duration", Argument::duration)?);
    let subject = match (arguments.read("command", Argument::text)?, pid) {
        (Some(text), None) => Subject::Command { text, launch: Box::new(launch), duration },
        (None, Some(pid)) => {
            super::common::refuse_launch(arguments)?;
            Subject::Process { pid, duration }
        }
        _ => return plan_err!("give a command or a pid, and not both"),
    };
    let profile = Profile::new(Request {
        subject,
        functions: arguments.read("functions", Argument::texts)?,
        events: arguments.read("events", Argument::texts)?,
        summary: arguments.read("summary", Argument::boolean)?.unwrap_or(false),
        has_arguments: arguments.read("arguments", Argument::boolean)?.unwrap_or(false),
    });
    Bound::measurement(profile.map_err(crate::error::external)?)
}

#[cfg(not(target_arch = "x86_64"))]
fn bind(_: &Arguments) -> Result<Bound> {
    datafusion::common::plan_err!("it patches x86-64 code, so it needs an x86-64 machine; sampling() works here")
}
