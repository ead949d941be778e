//! What is here.

use perfql_base::units::Unit;
use perfql_code::symbols::Symbols;
use perfql_live::inventory::{Cpus, Events, Preflight, SelfTest};

use crate::declaration::{Bound, Effect, Parameter, Source};

pub static SYMBOLS: Source = Source {
    name: "symbols",
    description: "The functions, labels and regions of a file. Each can be a target.",
    parameters: &[&[Parameter::required("file", "An executable, library, object, archive or `.s` file.")]],
    columns: &[&[
        ("kind", "`function`, `label` or `region`. A label that the compiler cloned has a row for each copy."),
        ("name", "Demangled. A region is `x_begin..x_end`."),
        ("address", "The ELF virtual address; in an object file, the offset in its section."),
        ("size", "In bytes; NULL for a label."),
        ("source_file, line", "Where the file has debug information and is linked."),
        ("mangled", "The name as the linker spells it."),
        ("file, build_id", "The file's resolved path and its build id."),
        (
            "code_hash",
            "Equal where two functions have the same instructions, wherever they and what they refer to lie. NULL unless it \
             is linked x86-64 code.",
        ),
    ]],
    units: |column| (column == "address").then_some(Unit::Address),
    example: "SELECT kind, name, size FROM symbols('a.out') WHERE name LIKE 'fizz%'",
    effect: Effect::Reads,
    bind: |arguments| Bound::measurement(Symbols { file: arguments.required("file")?.text()? }),
};

pub static CPUS: Source = Source {
    name: "cpus",
    description: "This machine's online CPUs, one row for each hardware thread.",
    parameters: &[],
    columns: &[&[
        ("cpu, core, socket, numa", "Its number, and where it is."),
        ("siblings", "The CPUs of its core, itself included."),
        ("core_type", "`performance` or `efficiency` on a hybrid CPU; otherwise NULL."),
        ("allowed", "Whether perfql may run on it."),
        ("vendor, model", "As the CPU names them."),
        ("tsc_frequency, max_frequency", "In hertz. The first is measured."),
        ("l1d_size, l1i_size, l2_size, l3_size, line_size", "Cache sizes in bytes."),
    ]],
    units: |column| {
        ["l1d_size", "l1i_size", "l2_size", "l3_size", "line_size"].contains(&column).then_some(Unit::Bytes)
    },
    example: "SELECT model, count(*) AS cpus, max(l2_size) AS l2 FROM cpus() GROUP BY ALL",
    effect: Effect::Reads,
    bind: |_| Bound::measurement(Cpus),
};

pub static EVENTS: Source = Source {
    name: "events",
    description: "The events that can be named, and whether this user can count them here.",
    parameters: &[],
    columns: &[&[
        ("name", "As an `events` argument spells it."),
        ("kind", "`hardware`, `cache`, `software`, `tracepoint`, `pmu`, `topdown` or `tool`."),
        ("pmu", "What counts it."),
        ("description", "What it counts, or its encoding."),
        ("available", "Whether the kernel accepts it. `benchmark` has fallbacks for some that are not."),
    ]],
    units: |_| None,
    example: "SELECT name, description FROM events() WHERE available AND kind = 'software'",
    effect: Effect::Reads,
    bind: |_| Bound::measurement(Events),
};

pub static PREFLIGHT: Source = Source {
    name: "preflight",
    description: "What about this machine helps or hurts a measurement. It takes a tenth of a second, to listen for noise.",
    parameters: &[],
    columns: &[&[
        (
            "name",
            "`kernel`, `pmu`, `rdpmc`, `paranoid`, `ptrace`, `tsc`, `governor`, `turbo`, `smt`, `hypervisor`, `noise`, or `self_test`, which counts a known loop and checks the answer.",
        ),
        ("status", "`ok`, `warn`, or `unknown` where the machine does not say."),
        ("detail", "What was found."),
        ("remedy", "For a warning, what to do about it."),
    ]],
    units: |_| None,
    example: "SELECT name, detail, remedy FROM preflight() WHERE status = 'warn'",
    effect: Effect::Times,
    bind: |_| Bound::measurement(Preflight),
};

pub static SELF_TEST: Source = Source {
    name: "self_test",
    description: "Counts and samples known loops in each way that perfql uses the hardware, on each kind of core, and checks \
                  the answers. It takes about a second for each.",
    parameters: &[],
    columns: &[&[
        ("name", "What was checked."),
        ("pmu", "What counted it."),
        (
            "status",
            "`ok`, `failed`, `skipped` where the machine or this user cannot do it, or `info` about the machine.",
        ),
        ("detail", "What was found and what was expected, or why it was skipped."),
    ]],
    units: |_| None,
    example: "SELECT name, pmu, detail FROM self_test() WHERE status = 'failed'",
    effect: Effect::Times,
    bind: |_| Bound::measurement(SelfTest),
};
