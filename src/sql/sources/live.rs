//! `counting` and `sampling`.

use datafusion::common::{Result, plan_err};
use perfql_base::Value;
use perfql_live::counting::{self, Counting, Split};
use perfql_live::sampling::{self, CallGraph, Rate, Sampling};
use perfql_live::subject::Subject;

use super::common::{LAUNCH, PROVENANCE, REPETITION, SAVE, launch, refuse_launch, repetition};
use super::recordings::SAMPLE_COLUMNS;
use crate::arguments::{Argument, Arguments};
use crate::declaration::{Bound, Effect, Offer, Parameter, Source, names_of};
use crate::error::external;

const SUBJECT: &[Parameter] = &[
    Parameter::optional(
        "pid",
        "A running process or a list of them, with all their threads, instead of a command. They are left running.",
    ),
    Parameter::optional("all_cpus", "`true` for everything on the machine. With a command, for as long as that runs.")
        .offering(Offer::Boolean),
    Parameter::optional("duration", "When to stop, such as `'2s'`. By default, when the process ends."),
    Parameter::optional("timeout", "When to kill a command, with a notice. Its rows are kept. By default never."),
];

const CHILDREN: Parameter = Parameter::optional(
    "children",
    "With `pid`, `true` adds the processes that it has already started. New ones are always observed.",
)
.offering(Offer::Boolean);
const NAME: Parameter = Parameter::optional("name", "One for each command; by default its text.");
const RUNS: Parameter = Parameter::optional("runs", "How many times to run each command; 1 by default.");

fn runs(arguments: &Arguments) -> Result<Option<u64>> {
    arguments.read(RUNS.name, |runs| runs.count(1..=1_000_000))
}

fn subject(arguments: &Arguments) -> Result<Subject> {
    let commands = arguments.read("command", Argument::texts)?;
    if commands.is_none() {
        refuse_launch(arguments)?;
    }
    Ok(Subject {
        commands: commands.unwrap_or_default(),
        launch: launch(arguments)?,
        pids: arguments
            .read("pid", |pids| pids.list(|pid| Ok(pid.integer(1..=i32::MAX.into())? as i32)))?
            .unwrap_or_default(),
        has_children: arguments.read(CHILDREN.name, Argument::boolean)?.unwrap_or(false),
        all_cpus: arguments.read("all_cpus", Argument::boolean)?.unwrap_or(false),
        duration: arguments.read("duration", Argument::duration)?,
        names: arguments.read(NAME.name, Argument::texts)?,
        repetition: repetition(arguments)?,
    })
}

const SPLITS: &[(&str, Split)] = &[("thread", Split::Thread), ("cpu", Split::Cpu)];
const CALL_GRAPHS: &[(&str, CallGraph)] = &[
    ("fp", CallGraph::FramePointers),
    ("dwarf", CallGraph::Dwarf { bytes: CallGraph::DEFAULT_STACK_BYTES }),
    ("auto", CallGraph::Auto),
];

pub static COUNTING: Source = Source {
    name: "counting",
    description: "Counts events in a program, its threads and its children: the job of `perf stat`. \
                  One row for each run, and for each interval, thread or CPU.",
    parameters: &[
        &[
            Parameter::optional("command", "What to run. A list of commands is run interleaved, for `compare`."),
            Parameter::optional(
                "events",
                "By default those of `perf stat`. `'topdown-*'` gives the four top-down columns.",
            )
            .offering(Offer::Events),
            Parameter::optional("detailed", "`true` adds cache events, as `perf stat -d` does; 2 and 3 add more.")
                .offering(Offer::Boolean),
            RUNS,
            Parameter::optional("warmup", "How many runs to make first, and leave out."),
            NAME,
            Parameter::optional(
                "interval",
                "Gives a row this often, such as `'100ms'`, with the counts since the last.",
            ),
            Parameter::optional("per", "`'thread'` or `'cpu'`, for a row each.")
                .offering(Offer::Choices(|| names_of(SPLITS))),
            SAVE,
        ],
        SUBJECT,
        LAUNCH,
        REPETITION,
        &[CHILDREN],
    ],
    columns: &[
        &[
            ("name", "The command's name."),
            (
                "run",
                "Counts from 0. In a list of commands, runs with the same number were made together, or one after the other.",
            ),
            ("time", "Nanoseconds from the launch to the end of the row's time."),
            ("tid, cpu", "With `per`."),
            (
                "duration_time",
                "The nanoseconds that the row covers. In lockstep, those of its own turns; NULL if a program waited.",
            ),
            ("user_time, system_time", "A command's CPU nanoseconds. NULL with `interval` or `per`."),
            ("max_rss", "The peak resident bytes of the command's largest process, on the rows that end a run."),
            (
                "exit_code",
                "On the rows that end a run; 128 plus the number of a signal that killed it. NULL if `duration` ended it.",
            ),
            ("EVENT", "A column for each event, scaled up if it had to share a counter. Clocks are in nanoseconds."),
            ("running", "A struct of the share of the time for which each event was counted."),
        ],
        PROVENANCE,
    ],
    units: super::common::measured_unit,
    example: "SELECT name, task_clock / 1e6 AS ms, page_faults FROM counting('ls /', runs => 3)",
    effect: Effect::Runs,
    bind: bind_counting,
};

fn bind_counting(arguments: &Arguments) -> Result<Bound> {
    let detail = |detailed: &Argument| match detailed.value {
        Value::Boolean(is_detailed) => Ok((*is_detailed).into()),
        _ => detailed.count(0..=3).or_else(|_| detailed.must_be("true, false, or a level from 0 to 3")),
    };
    let interval = |interval: &Argument| match interval.duration()? {
        short if short.as_millis() == 0 => interval.must_be("at least '1ms'"),
        duration => Ok(duration),
    };
    let request = counting::Request {
        subject: subject(arguments)?,
        events: arguments.read("events", Argument::texts)?,
        detail: arguments.read("detailed", detail)?.unwrap_or(0) as usize,
        runs: runs(arguments)?.unwrap_or(1),
        warmup: arguments.read("warmup", |warmup| warmup.count(0..=1_000_000))?.unwrap_or(0),
        interval: arguments.read("interval", interval)?,
        split: arguments.read("per", |per| per.choice(SPLITS))?,
    };
    Bound::measurement(Counting::new(request).map_err(external)?)
}

pub static SAMPLING: Source = Source {
    name: "sampling",
    description: "Samples a program, its threads and its children: the job of `perf record`. \
                  Rows stream while it runs, so a LIMIT ends it. With a list, `runs` or `name`, they come after each run.",
    parameters: &[
        &[
            Parameter::optional("command", "What to run. A list of commands is run interleaved, for `compare`."),
            Parameter::optional("events", "By default `cycles`, or `cpu-clock` where that cannot be sampled. `'wall-clock'` gives all of each thread's life. One may have its own rate: `'cpu-clock/freq=99/'`.")
                .offering(Offer::Events),
            Parameter::optional(
                "frequency",
                "Samples a second, for each event and running thread; by default 4000, for a list 10000, and for `wall-clock` 1000.",
            ),
            Parameter::optional(
                "period",
                "Events for each sample, instead of a frequency. For tracepoints, 1 by default.",
            ),
            Parameter::optional(
                "call_graph",
                "`'fp'` or `'dwarf'`. `'dwarf,32768'` copies that many bytes of stack instead of 8192. `'auto'` unwinds a larger copy, and goes on by frame pointers where the code keeps them. For `wall-clock` it is `'fp'` by default.",
            )
            .offering(Offer::Choices(|| names_of(CALL_GRAPHS))),
            Parameter::optional(
                "save",
                "A perf.data file to write as well. One that is there is renamed, with `.old` added.",
            ),
        ],
        SUBJECT,
        LAUNCH,
        &[RUNS, NAME],
        REPETITION,
        &[
            CHILDREN,
            Parameter::optional(
                "during",
                "Functions whose calls are tracked, named as in `profile`. The event `'calls'` then gives a row for each call.",
            ),
            Parameter::optional(
                "name_timeout",
                "How long a sample in JIT code waits for its name before it comes without one. By default, to the end.",
            ),
        ],
    ],
    columns: &[
        SAMPLE_COLUMNS,
        &[
            ("name, run, measurement_id, exit_code", "Only with a list, `runs` or `name`: as in `counting`."),
            ("list_position", "With the same: which of the commands it is, counted from 0."),
            ("lockstep", "With the same: whether the commands took turns."),
            (
                "during",
                "Only with `during`: the `call_id`, `name`, `start` and `duration_time` of the innermost tracked call around the row, or NULL. `start` is on the clock of `time`. `outermost_id` is the `call_id` of the outermost one.",
            ),
        ],
    ],
    units: super::common::sample_unit,
    example: "SELECT dso, symbol, sum(period) AS cost FROM sampling('ls -lR /usr/include') GROUP BY ALL ORDER BY cost DESC LIMIT 10",
    effect: Effect::Runs,
    bind: bind_sampling,
};

fn bind_sampling(arguments: &Arguments) -> Result<Bound> {
    let positive = |name| arguments.read(name, |number| number.count(1..=1 << 62));
    let rate = match (positive("frequency")?, positive("period")?) {
        (Some(_), Some(_)) => {
            return plan_err!("give frequency (samples a second) or period (events for each sample), not both");
        }
        (frequency, period) => frequency.map(Rate::Frequency).or(period.map(Rate::Period)),
    };
    let request = sampling::Request {
        subject: subject(arguments)?,
        events: arguments.read("events", Argument::texts)?,
        rate,
        call_graph: arguments.read("call_graph", call_graph)?,
        save: arguments.read("save", Argument::path)?,
        runs: runs(arguments)?,
        during: arguments.read("during", Argument::texts)?,
        name_timeout: arguments.read("name_timeout", Argument::duration)?,
        is_list: arguments.get("command").is_some_and(|command| matches!(command.value, Value::List(_))),
        is_wall_clock: false,
    };
    Bound::measurement(Sampling::new(request).map_err(external)?)
}

fn call_graph(argument: &Argument) -> Result<CallGraph> {
    let text = argument.text()?.to_lowercase();
    match text.strip_prefix("dwarf,").map(|bytes| bytes.trim().parse::<u32>()) {
        Some(Ok(bytes @ 8..=65528)) => Ok(CallGraph::Dwarf { bytes: bytes.next_multiple_of(8) }),
        Some(_) => argument.must_be("'dwarf,BYTES' with from 8 to 65528 bytes"),
        None => argument.choice(CALL_GRAPHS),
    }
}
