//! perf.data files, and other profilers' files.

use perfql_tables::format::{Recording, Samples};

use super::common::{FOLDERS, LOCAL, files};
use crate::arguments::Argument;
use crate::declaration::{Effect, Offer, Parameter, Source};

const PATH: Parameter = Parameter::required(
    "path",
    "A perf.data file or another profiler's, a folder of them or from `perf record --threads`, a glob, a list of those, or `'-'` for standard input.",
);

pub const SAMPLE_COLUMNS: &[(&str, &str)] = &[
    ("recording", "The path of the file."),
    ("event", "What was sampled. Never add the periods of different events."),
    ("time", "Nanoseconds on the recording's own clock, as perf prints it."),
    (
        "period",
        "How many events the sample stands for. `sum(period)` estimates the event's count; `sum(merged)` counts samples.",
    ),
    ("pid, tid, comm", "The process, the thread, and the thread's name at that time."),
    ("cpu", "Where the recording has it."),
    ("ip", "The instruction's address in the running process."),
    ("file, dso, build_id", "The binary that was mapped there: its path, its base name and its build id."),
    ("address", "The instruction's ELF virtual address, which with `file` joins to other tables."),
    ("symbol", "The function, demangled. In stripped code it is called after its start, as in `libz.so.1+0x3f20`."),
    ("source_file, line", "The instruction's own line, inside any inlined call."),
    ("stack", "Function names, leaf first, without inlined calls. An unknown one is NULL."),
    (
        "frames",
        "`{file, address, symbol, source_file, line, inlined, build_id, function_address, function_file}` for each \
         frame, inlined calls included. The last two say where its function starts, and where it is defined.",
    ),
    (
        "stack_complete",
        "Whether the stack reaches the start of its thread and skips no caller. NULL where that cannot be told.",
    ),
    (
        "branch_stack",
        "`{from_ip, to_ip, from_symbol, to_symbol, mispredicted, cycles}` for each recent branch, newest first.",
    ),
    ("data_address", "The address of the data that was accessed."),
    ("weight", "The cost that the CPU gave the sample, usually a latency in cycles."),
    (
        "merged",
        "How many samples the row stands for: 1, except in pprof and folded stacks. NULL where the file does not tell.",
    ),
    (
        "state",
        "Only in a wall-clock profile: `running`, `blocked` or `preempted` for the `period` nanoseconds from `time` on.",
    ),
    ("fields", "Only with tracepoints: a struct of their own fields, united by name, such as `fields.fd`."),
];

pub static SAMPLES: Source = Source {
    name: "samples",
    description: "One row for each sample of a perf.data file, a pprof profile, folded stacks or the text of `perf script`. \
                  `FROM 'perf.data'` is short for it. \
                  A column that the query does not use costs nothing.",
    parameters: &[&[
        PATH,
        Parameter::optional("symfs", "A folder with the recorded machine's binaries, under their paths or base names."),
        LOCAL,
        Parameter::optional(
            "wall_clock",
            "`true` gives all of each thread's life, from a recording that has switch records.",
        )
        .offering(Offer::Boolean),
    ]],
    columns: &[SAMPLE_COLUMNS, FOLDERS],
    units: super::common::sample_unit,
    example: "SELECT event, dso, symbol, sum(period) AS cost FROM samples('perf.data') GROUP BY ALL ORDER BY cost DESC LIMIT 10",
    effect: Effect::Reads,
    bind: |arguments| {
        let is_wall_clock = arguments.read("wall_clock", Argument::boolean)?.unwrap_or(false);
        files(
            Samples { symfs: arguments.read("symfs", Argument::text)?, is_wall_clock, ..Samples::default() },
            arguments,
        )
    },
};

pub static RECORDING: Source = Source {
    name: "recording",
    description: "One row for each event of a file that `samples` reads, with where and how it was recorded.",
    parameters: &[&[PATH, LOCAL]],
    columns: &[
        &[
            ("event", "Its name."),
            ("samples, period", "How many samples it has, and the sum of their periods."),
            ("lost", "Samples that the kernel dropped."),
            ("throttled", "How often the kernel paused it for sampling too fast."),
            ("frequency", "The samples a second that were asked for; NULL with a fixed period."),
            ("host, cpu_model, architecture, kernel", "The machine."),
            ("command_line, perf_version", "The recorder."),
            ("truncated", "Whether the file is cut short or unfinished."),
            ("recording", "The file's path."),
        ],
        FOLDERS,
    ],
    units: super::common::sample_unit,
    example: "SELECT event, samples, period, lost FROM recording('perf.data')",
    effect: Effect::Reads,
    bind: |arguments| files(Recording, arguments),
};
