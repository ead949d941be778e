//! `benchmark`.

use datafusion::common::{Result, plan_err};
use perfql_base::Value;
use perfql_benchmark::{
    Backend, Branch, Calls, Inputs, Level, Mode, Request, State, Sweep, Temperature, resolve_events,
};

use super::common::{LAUNCH, PROVENANCE, REPETITION, SAVE, launch, repetition};
use crate::arguments::{Argument, Arguments};
use crate::assist::did_you_mean;
use crate::declaration::{Bound, Choices, Effect, Offer, Parameter, Source, names_of};
use crate::error::external;

pub static BENCHMARK: Source = Source {
    name: "benchmark",
    description: "Measures a function, a region or assembly, one row for each sample. It runs inside the real program, on \
                  that program's own calls or on inputs that are given. It needs x86-64.",
    parameters: &[
        &[
            Parameter::required(
                "target",
                "`'FILE:function'`, `'FILE:begin..end'`, assembly, or a suite such as `'FILE:bench_*'`. A list is measured in lockstep, for `compare`.",
            ).offering(Offer::Target),
            Parameter::optional(
                "mode",
                "`'latency'` (calls never overlap), `'throughput'` (back to back), or both. The default is both, or with `call`, latency.",
            ).offering(Offer::Choices(|| names_of(Mode::NAMED))),
            Parameter::optional("events", "By default `['duration_time', 'cycles']`.").offering(Offer::Events),
            Parameter::optional("name", "One for each target. By default the target's name, made unique by its file."),
            Parameter::optional(
                "data",
                "Inputs, such as `{arg0: [1, 3], rsi: 'text', xmm0: 1.5}`. `{file: 'PATH'}` and `{size_of: 'PATH'}` are a file's bytes and their number. Lists make one series for each combination. All of it may be written in one text.",
            ).or_as_text(),
            Parameter::optional(
                "inputs",
                "A pool, written like `data`, that one series draws from; or `'explored'`, for one input for each path.",
            ).or_as_text(),
            Parameter::optional(
                "config",
                "Machine state: `dcache`, `icache`, `dtlb`, `itlb`, `branch`, `code`, `backend`, `cpu`, `numa`, `priority`, `seed`. Lists sweep, and so does a list of structs.",
            ).offering(Offer::Keys(config_keys)),
            Parameter::optional("setup", "A function of the same file, or assembly, run before each timing."),
            Parameter::optional("teardown", "The same, run after each timing."),
            Parameter::optional("restore", "`true` puts back all the memory that a call changes, before the next, and `false` none. By default only its inputs are put back.").offering(Offer::Boolean),
            Parameter::optional("samples", "For each series: 100, or fewer for a slow target. With `call => 'all'`, the most for each thread of a run."),
            Parameter::optional("runs", "The number of processes that share the samples: 10. With `call`, how often the program is run: once, or up to 10 times for a list of targets."),
            Parameter::optional(
                "iterations",
                "Trips of the harness's loop for each sample. By default it is calibrated.",
            ),
            Parameter::optional("operations", "Calls for each sample. 1 gives single calls, for tail latency."),
            Parameter::optional(
                "fallback",
                "`false` leaves `cycles`, `instructions` and `branches` NULL where there is no PMU.",
            ).offering(Offer::Boolean),
            Parameter::optional("timeout", "How long starting the program, or taking one sample, may take: `'10s'`. With `call` it also bounds each run of the program, which otherwise has no limit."),
        ],
        LAUNCH,
        &[
            SAVE,
            Parameter::optional(
                "call",
                "Runs the program, and measures its real calls. `'all'` times each where it happens. A number, from 1, or a list of them replays those calls.",
            )
            .offering(Offer::Choices(|| vec!["all"])),
            Parameter::optional(
                "command",
                "With `call`, the program to run: one for all the targets, or one for each. By default it is the target's own file, with `args`.",
            ),
        ],
        REPETITION,
    ],
    columns: &[
        &[
            ("file, build_id, name", "The target. A snippet has no file."),
            ("mode", "`latency` or `throughput`."),
            ("iterations", "Trips of the harness's loop in this sample."),
            ("samples", "The length of the series."),
            ("operations", "The calls, or passes through a region, that the events' values cover."),
            ("run, sample", "The process, and the row in its series, both from 0."),
            ("rejected", "How many samples of the series were dropped as disturbed."),
            ("config", "The state that was asked for, with its defaults."),
            (
                "harness",
                "What was then chosen: `cpu`, `backend`, `method`, `copies`, `trips`, `windows`, `passes`, `seed`, the target's `position` in the list; and what was seen: `ghz`, `canary`, `sensitivity`, whether the target is `stateful`, so that only the mean is its cost, the `tid` that made real calls, and in a list a `code_hash` of the function with all that it calls.",
            ),
            ("data", "The pinned inputs: the six argument registers, and each key as it was spelled."),
            ("inputs", "The pool, or the real call, as text."),
            ("source", "For each event: `pmu`, `kernel`, `tsc`, `calibrated`, `stepped` or NULL."),
            ("EVENTS", "For each event, the sample's total without the harness's cost. Divide by `operations`."),
        ],
        PROVENANCE,
        &[
            ("call", "The number of the replayed call, or of the first call of a stretch. Otherwise NULL."),
            ("in_place", "For each event, what a replayed call took in its program. Otherwise NULL."),
            ("symbol", "Only in a suite: the function."),
        ],
    ],
    units: super::common::measured_unit,
    example: "SELECT name, median(cycles / operations) FROM benchmark('a.out:fizz_buzz', mode => 'latency') GROUP BY ALL",
    effect: Effect::Runs,
    bind,
};

fn bind(arguments: &Arguments) -> Result<Bound> {
    let sweep = |argument: &Argument| Sweep::parse(&argument.name, argument.value).map_err(external);
    let count = |name, most| arguments.read(name, |count| count.count(1..=most));
    let events = arguments.read("events", Argument::texts)?.unwrap_or_else(|| vec!["duration_time,cycles".into()]);
    let mut modes = arguments.read("mode", |modes| modes.list(|mode| mode.choice(Mode::NAMED)))?;
    modes.iter_mut().for_each(Vec::dedup);
    let calls = arguments.read("call", calls)?;
    let usual_modes = if calls.is_some() { vec![Mode::Latency] } else { vec![Mode::Latency, Mode::Throughput] };
    let mut request = Request {
        targets: arguments.required("target")?.texts()?,
        names: arguments.read("name", Argument::texts)?,
        modes: modes.unwrap_or(usual_modes),
        events: resolve_events(&events).map_err(external)?,
        data: arguments.read("data", sweep)?,
        inputs: arguments.read("inputs", |inputs| match inputs.value {
            Value::Text(_) => inputs.choice(&[("explored", ())]).map(|()| Inputs::Explored),
            _ => sweep(inputs).map(Inputs::Pool),
        })?,
        calls,
        commands: arguments.read("command", Argument::texts)?,
        states: Vec::new(),
        setup: arguments.read("setup", Argument::text)?,
        teardown: arguments.read("teardown", Argument::text)?,
        restore: arguments.read("restore", Argument::boolean)?,
        launch: launch(arguments)?,
        repetition: repetition(arguments)?,
        samples: count("samples", 1_000_000)?,
        runs: count("runs", 10_000)?,
        iterations: count("iterations", 1_000_000_000)?,
        operations: count("operations", 1_000_000_000)?,
        fallback: arguments.read("fallback", Argument::boolean)?.unwrap_or(true),
    };
    // A struct stands for each combination of its lists, and a list of structs for those of each.
    let configs = arguments.read("config", |config| config.list(Argument::fields))?.unwrap_or(vec![Vec::new()]);
    let combinations = |config: &Vec<(&str, Argument)>| {
        config.iter().map(|(_, values)| values.value.items().len()).fold(1, usize::saturating_mul)
    };
    request.check_size(configs.iter().map(combinations).fold(0, usize::saturating_add)).map_err(external)?;
    for config in configs {
        let mut states = vec![State::default()];
        for (key, values) in config {
            let varied = states.iter().map(|state| values.list(|value| with_setting(*state, key, value)));
            states = varied.collect::<Result<Vec<_>>>()?.concat();
        }
        request.states.extend(states);
    }
    request.check().map_err(external)?;
    Bound::measurement(request)
}

/// Numbers may also be text, with commas between them, which is how a report passes them on.
fn calls(argument: &Argument) -> Result<Calls> {
    const EXPECTED: &str = "'all', or the number of a call, from 1, or a list of those";
    let mut numbers = Vec::new();
    for item in argument.list(|item| Ok(item.clone()))? {
        let parsed = match item.value {
            Value::Text(text) if text.trim().eq_ignore_ascii_case("all") && argument.value.items().len() == 1 => {
                return Ok(Calls::All);
            }
            Value::Text(text) => text.split(',').map(|number| number.trim().parse::<i64>().ok()).collect(),
            _ => vec![item.integer(i64::MIN..=i64::MAX).ok()],
        };
        for number in parsed {
            let Some(number @ 1..) = number else { return argument.must_be(EXPECTED) };
            if !numbers.contains(&number.unsigned_abs()) {
                numbers.push(number.unsigned_abs());
            }
        }
    }
    Ok(Calls::Numbered(numbers))
}

fn config_keys() -> Vec<(&'static str, Choices)> {
    let temperatures = ["icache", "dtlb", "itlb"].map(|key| (key, names_of(Temperature::NAMED)));
    let numbers = ["code", "cpu", "numa", "priority", "seed"].map(|key| (key, Vec::new()));
    let others = [("branch", names_of(Branch::NAMED)), ("backend", names_of(Backend::NAMED))];
    [("dcache", names_of(Level::NAMED))].into_iter().chain(temperatures).chain(others).chain(numbers).collect()
}

fn with_setting(mut state: State, key: &str, value: &Argument) -> Result<State> {
    let keys = || names_of(&config_keys());
    match key.to_lowercase().as_str() {
        known if *value.value == Value::Null && keys().contains(&known) => {}
        "dcache" => state.dcache = value.choice(Level::NAMED)?,
        "icache" => state.icache = value.choice(Temperature::NAMED)?,
        "dtlb" => state.dtlb = value.choice(Temperature::NAMED)?,
        "itlb" => state.itlb = value.choice(Temperature::NAMED)?,
        "branch" => state.branch = value.choice(Branch::NAMED)?,
        "backend" => state.backend = value.choice(Backend::NAMED)?,
        "code" => match value.count(1..=4096) {
            Ok(alignment) if alignment.is_power_of_two() => state.code = Some(alignment),
            _ => return value.must_be("an alignment in bytes: a power of two from 1 to 4096"),
        },
        "cpu" => state.cpu = Some(value.count(0..=65_535)? as usize),
        "numa" => state.numa = Some(value.count(0..=1023)? as usize),
        "priority" => state.priority = Some(value.integer(-20..=19)? as i32),
        "seed" => state.seed = Some(value.integer(i64::MIN..=i64::MAX)?),
        _ => {
            let hint = did_you_mean(key, keys());
            return plan_err!("config has no key '{key}'{hint}. Its keys are: {}", keys().join(", "));
        }
    }
    Ok(state)
}
