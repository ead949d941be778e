//! Every function that perfql adds, in the order of the reference page.

use crate::declaration::{Function, Source};
use crate::{functions, sources};

#[rustfmt::skip]
pub static SOURCES: &[&Source] = &[
    // Measuring a function
    &sources::benchmark::BENCHMARK,

    // Measuring a program
    &sources::live::COUNTING,
    &sources::live::SAMPLING,
    &sources::profile::PROFILE,

    // Recordings
    &sources::recordings::SAMPLES,
    &sources::recordings::RECORDING,
    &sources::stacks::FUNCTIONS,
    &sources::stacks::CALL_TREE,
    &sources::stacks::CALLERS,
    &sources::stacks::DIFF,

    // Instructions
    &sources::analysis::ANALYZE,
    &sources::analysis::PATHS,

    // Comparing
    &sources::comparison::SUMMARY,
    &sources::comparison::COMPARE,
    &sources::comparison::RUNS,

    // What is here
    &sources::inventory::SYMBOLS,
    &sources::inventory::CPUS,
    &sources::inventory::EVENTS,
    &sources::inventory::PREFLIGHT,
    &sources::inventory::SELF_TEST,
];

#[rustfmt::skip]
pub static FUNCTIONS: &[&Function] = &[
    // Statistics
    &functions::statistics::P10,
    &functions::statistics::P50,
    &functions::statistics::P90,
    &functions::statistics::P99,
    &functions::statistics::GEOMEAN,
    &functions::statistics::Z_TEST,

    // Counters and stacks
    &functions::counters::TOPDOWN,
    &functions::counters::IPC,
    &functions::counters::MPKI,
    &functions::counters::CAN_COUNT,
    &functions::stacks::CALLER_OF,
    &functions::stacks::STACK_OF,

    // Text and checks
    &functions::text::HEX,
    &functions::text::DEMANGLE,
    &functions::text::SYSCALL_NAME,
    &functions::command::SPLIT_COMMAND,
    &functions::text::LEN,
    &functions::text::STRING_SPLIT,
    &functions::text::REGEXP_EXTRACT,
    &functions::assert::ASSERT,
];

pub fn source(name: &str) -> Option<&'static Source> {
    SOURCES.iter().copied().find(|source| source.name.eq_ignore_ascii_case(name))
}
