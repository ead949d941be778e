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
            Parameter::required("command", "The command to run, split as a shell would split it."),
            Parameter::optional(
                "functions",
                "Names, patterns (`'sqlite3*'`), regions, labels and addresses, each perhaps after `'LIBRARY:'`. By \
                 default, every function and label of the executable.",
            ),
            Parameter::optional("events", "By default `duration_time`, and with a PMU `cycles`.")
                .offering(Offer::Events),
            Parameter::optional("summary", "`true` gives one row for each function, in constant memory.")
                .offering(Offer::Boolean),
            Parameter::optional("timeout", "Kills the program after this long, and keeps its calls."),
            SAVE,
        ],
        LAUNCH,
    ],
    columns: &[
        &[
            ("file, address", "The binary, and the ELF virtual address of the entry."),
            ("name, symbol", "The function, region or label; and the function that holds it."),
            ("calls", "In a summary, which has none of the columns from `pid` to `ended_by`."),
            ("pid, tid", "The process and thread."),
            ("call_id, parent_id, depth", "The call tree. A thread's outermost calls have no parent, and depth 0."),
            ("start", "Nanoseconds from the program's launch."),
            (
                "ended_by",
                "`return`; `unwind`, by an exception or `longjmp`; `exit`, with its thread; or `jump`, a tail call whose return was not seen.",
            ),
            ("EVENT", "What the call spent, with its callees and without the probes. A summary counts recursion once."),
            ("exclusive", "A struct of the same, without the tracked callees."),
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
    use crate::arguments::Argument;
    let profile = perfql_calls::Profile::new(
        arguments.required("command")?.text()?,
        super::common::launch(arguments)?,
        arguments.read("functions", Argument::texts)?,
        arguments.read("events", Argument::texts)?,
        arguments.read("summary", Argument::boolean)?.unwrap_or(false),
    );
    Bound::measurement(profile.map_err(crate::error::external)?)
}

#[cfg(not(target_arch = "x86_64"))]
fn bind(_: &Arguments) -> Result<Bound> {
    datafusion::common::plan_err!("it patches x86-64 code, so it needs an x86-64 machine; sampling() works here")
}
