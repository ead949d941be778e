//! Parameters and columns that several functions share.

use std::sync::Arc;

use datafusion::common::{Result, plan_err};
use perfql_base::access::Access;
use perfql_base::command::{Launch, Stream};
use perfql_base::repetition::Repetition;
use perfql_base::units::Unit;
use perfql_tables::comparison::is_event_column;
use perfql_tables::dataset::Dataset;
use perfql_tables::format::Format;

use crate::arguments::{Argument, Arguments};
use crate::declaration::{Bound, Offer, Parameter};
use crate::provider::FilesTable;

const STREAMS: Offer = Offer::Choices(|| vec!["null", "inherit"]);

/// Declaring it is enough: the measurement is then wrapped so that it is saved.
pub const SAVE: Parameter = Parameter::optional("save", "A folder, to which the rows are added as a new Parquet file.");

/// What `launch` reads, besides `timeout`, whose meaning each function describes.
pub const LAUNCH: &[Parameter] = &[
    Parameter::optional("args", "The arguments after the program's name."),
    Parameter::optional("env", "Variables to add to the environment: `{NAME: 'value'}`."),
    Parameter::optional("cwd", "The program's working folder."),
    Parameter::optional("stdin", "A file for standard input, which is otherwise empty."),
    Parameter::optional("stdout", "`'null'` (the default), `'inherit'` or a path.").offering(STREAMS),
    Parameter::optional("stderr", "`'null'` (the default), `'inherit'` or a path.").offering(STREAMS),
];

/// What `repetition` reads.
pub const REPETITION: &[Parameter] = &[
    Parameter::optional(
        "lockstep",
        "`true` has the programs of a list alive together, in turns of a few milliseconds, which takes most of the noise \
         out of their comparison. They must not need the same file or port.",
    )
    .offering(Offer::Boolean),
    Parameter::optional(
        "precision",
        "Adds runs of a list until each change is known that well: 0.01 is ±1%. No run is added once `timeout`, or else \
         a minute, has passed.",
    ),
];

pub const PROVENANCE: &[(&str, &str)] = &[
    ("measurement_id", "Unique to one run of the call."),
    ("measured_at, host, cpu_model", "When and where it was measured."),
];

pub const LOCAL: Parameter =
    Parameter::optional("local", "With `--workers`, `true` reads the path on this machine and not on them.");

pub const FOLDERS: &[(&str, &str)] = &[(
    "KEY",
    "Text, from each folder in the path that is named `key=value`. A condition on these columns alone skips files.",
)];

/// The unit of a column of samples.
pub fn sample_unit(column: &str) -> Option<Unit> {
    match column {
        "time" | "during.start" => Some(Unit::Instant),
        "during.duration_time" => Some(Unit::counted_by("duration_time")),
        "period" => Some(Unit::Periods),
        "ip" | "address" | "data_address" => Some(Unit::Address),
        _ => None,
    }
}

/// The unit of a column of `benchmark`, `counting` or `profile`. `runs` has the same, and may have samples too.
pub fn measured_unit(column: &str) -> Option<Unit> {
    let of_events = ["exclusive.", "uncertainty.", "exclusive_uncertainty."];
    match of_events.iter().find_map(|prefix| column.strip_prefix(prefix)).unwrap_or(column) {
        "caller.address" => Some(Unit::Address),
        "start" | "finish" => Some(Unit::Instant),
        event if is_event_column(event) => sample_unit(event).or(Some(Unit::counted_by(event))),
        other => sample_unit(other),
    }
}

/// The table of the files that `path` and `local` mean.
pub fn files(format: impl Format, arguments: &Arguments) -> Result<Bound> {
    let dataset = Dataset::new(Arc::new(format), arguments.required("path")?.texts()?, Access::default());
    let is_local = arguments.read(LOCAL.name, Argument::boolean)? == Some(true);
    let cluster = arguments.host.cluster().filter(|_| !is_local);
    Ok(Bound::Table(Arc::new(FilesTable::new(dataset, cluster, Arc::clone(&arguments.host))?)))
}

pub fn launch(arguments: &Arguments) -> Result<Launch> {
    let env = |env: &Argument| env.fields()?.iter().map(|(name, value)| Ok(((*name).into(), value.text()?))).collect();
    Ok(Launch {
        args: arguments.read("args", |args| args.any_list(Argument::text))?,
        env: arguments.read("env", env)?.unwrap_or_default(),
        cwd: arguments.read("cwd", Argument::path)?,
        timeout: arguments.read("timeout", Argument::duration)?,
        stdin: arguments.read("stdin", Argument::path)?,
        stdout: arguments.read("stdout", stream)?.unwrap_or_default(),
        stderr: arguments.read("stderr", stream)?.unwrap_or_default(),
    })
}

/// For a call that has no command.
pub fn refuse_launch(arguments: &Arguments) -> Result<()> {
    match LAUNCH.iter().map(|parameter| parameter.name).chain(["timeout"]).find(|name| arguments.has(name)) {
        Some(name) => plan_err!("{name} goes only with a command"),
        None => Ok(()),
    }
}

pub fn repetition(arguments: &Arguments) -> Result<Repetition> {
    let share = |precision: &Argument| match precision.number()? {
        share if share > 0.0 && share < 1.0 => Ok(share),
        _ => precision.must_be("between 0 and 1, such as 0.01 for ±1%"),
    };
    let lockstep = arguments.read("lockstep", Argument::boolean)?.unwrap_or(false);
    Ok(Repetition { precision: arguments.read("precision", share)?, lockstep })
}

fn stream(argument: &Argument) -> Result<Stream> {
    Ok(match argument.text()?.to_lowercase().as_str() {
        "null" => Stream::Null,
        "inherit" => Stream::Inherit,
        _ => Stream::File(argument.path()?),
    })
}
