//! `analyze` and `paths`.

use std::collections::BTreeSet;
use std::sync::Arc;

use arrow::array::AsArray;
use arrow::compute::cast;
use arrow::datatypes::DataType;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::common::{Result, ScalarValue, plan_err};
use datafusion::datasource::{MemTable, source_as_provider};
use datafusion::functions::core::expr_fn::coalesce;
use datafusion::functions_aggregate::expr_fn::{count, sum};
use datafusion::logical_expr::{ExprFunctionExt, LogicalPlan, LogicalPlanBuilder, ident, lit};
use perfql_base::units::Unit;
use perfql_benchmark::Sweep;
use perfql_code::analysis::{Analyze, CostModel, Exploring, Paths, SampledCode, event_columns};
use perfql_samples::declared_events;
use perfql_tables::dataset::Question;
use perfql_tables::format::Samples;

use crate::arguments::{Argument, Arguments};
use crate::declaration::{Bound, Effect, Offer, Parameter, Source};
use crate::error::external;
use crate::provider::{DerivedTable, FilesTable, MeasuredTable, SampledListing};

const TARGET: Parameter = Parameter::required(
    "target",
    "`'FILE:function'`, `'FILE:begin..end'` or assembly; or `'FILE'` alone, for all its functions.",
)
.offering(Offer::Target);

const EXPLORING: &[Parameter] = &[
    Parameter::optional("data", "Inputs to pin, as for `benchmark`. A list explores each of its values."),
    Parameter::optional("setup", "A function of the same file, or assembly, that is explored before the target."),
    Parameter::optional("teardown", "The same, after it."),
    Parameter::optional("max_paths", "How many paths to look for; 256 by default."),
    Parameter::optional("budget", "How long to explore: `'2s'` by default, or `'50ms'` for each function of a file."),
];

/// What `analyze` lists where it has no target.
const CHOOSING: &[Parameter] = &[
    Parameter::optional("top", "Without a target, how many functions to list: 10."),
    Parameter::optional(
        "max_instructions",
        "Without a target, a longer function is listed only around its samples, and `index` has gaps. No limit by default.",
    ),
];

pub static ANALYZE: Source = Source {
    name: "analyze",
    description: "The instructions of x86-64 code, with their modelled cost and the inputs that reach them. It never runs the code.",
    parameters: &[
        &[
            Parameter {
                required: false,
                description: "`'FILE:function'`, `'FILE:begin..end'` or assembly; or `'FILE'` alone, for all its functions. \
                              Without it, the functions that have the most samples in `recording`, in any binary.",
                ..TARGET
            },
            Parameter::optional(
                "cpu_model",
                "LLVM's name of the CPU to model, such as `'skylake'`; this machine's by default.",
            )
            .offering(Offer::Choices(|| CostModel::cpus().collect())),
            Parameter::optional("recording", "A perf.data path, or sample rows, to count on each instruction.").rows(),
        ],
        EXPLORING,
        CHOOSING,
    ],
    columns: &[&[
        ("file, build_id", "The binary; NULL for assembly text."),
        ("name", "The target, or in a whole file the function. One without a symbol is named by its address."),
        ("symbol", "The symbol that holds the instruction, which may be a `.cold` part."),
        ("index", "Its place in the listing of `name`, from 0."),
        ("address, encoding, size", "Its ELF virtual address, its bytes, and how many they are."),
        ("assembly, mnemonic", "In Intel syntax. A branch's target is `.L` and its address in hex."),
        (
            "latency, throughput, uops",
            "By LLVM's model: cycles to the result, cycles per independent instruction, and micro-operations.",
        ),
        ("block", "Its basic block, from 0."),
        ("target, callee", "Where a direct call or jump goes, and the function that is there."),
        (
            "source_file, line, source_text",
            "From the debug information; the text is that of the source file as it is now.",
        ),
        (
            "data",
            "For each argument register, its values at entry on the paths that come here; NULL if it is never read.",
        ),
        ("memory", "Up to 64 different `{address, size, access, value}` of this instruction, outside the stack frame."),
        (
            "samples, EVENT",
            "With `recording`: the number of samples here, and for each event the sum of their periods.",
        ),
    ]],
    units: |column| (column == "address").then_some(Unit::Address),
    example: "SELECT index, assembly, latency FROM analyze('a.out:fizz_buzz') WHERE array_has(data.rdi, 15)",
    effect: Effect::Reads,
    bind: bind_analyze,
};

pub static PATHS: Source = Source {
    name: "paths",
    description: "The feasible paths through x86-64 code, each with inputs that take it. It never runs the code.",
    parameters: &[&[TARGET], EXPLORING],
    columns: &[&[
        ("path", "Its number, from 0."),
        ("data", "A value for each argument register; NULL for those that the target never reads."),
        (
            "memory",
            "`{address, size, access, value}`: what the path needs to `read`, then what it leaves by a `write`.",
        ),
        (
            "addresses, instructions",
            "The instructions that run, those of callees too, in order; and how many they are.",
        ),
        ("complete", "False where a bound, a fault or something unmodelled was met."),
        ("reason", "What that was."),
        ("exhaustive", "Whether all paths of `name` are complete, and no branch was left untried."),
        ("file, build_id, name", "As in `analyze`."),
        (
            "float_data",
            "`{register, as_double, as_float, bits}` for each floating-point argument that the path depends on.",
        ),
    ]],
    units: |_| None,
    example: "SELECT path, data.rdi, instructions, complete FROM paths('a.out:fizz_buzz')",
    effect: Effect::Reads,
    bind: |arguments| Bound::measurement(Paths(exploring(arguments)?)),
};

fn exploring(arguments: &Arguments) -> Result<Exploring> {
    Ok(Exploring {
        target: arguments.required("target")?.text()?,
        data: arguments.read("data", |data| Sweep::parse(&data.name, data.value).map_err(external))?,
        setup: arguments.read("setup", Argument::text)?,
        teardown: arguments.read("teardown", Argument::text)?,
        max_paths: arguments.read("max_paths", |paths| paths.count(1..=100_000))?.map(|paths| paths as usize),
        budget: arguments.read("budget", Argument::duration)?,
    })
}

fn bind_analyze(arguments: &Arguments) -> Result<Bound> {
    let cpus: Vec<(&str, &str)> = CostModel::cpus().map(|name| (name, name)).collect();
    let (cpu_model, samples) =
        (arguments.read("cpu_model", |cpu| cpu.choice(&cpus))?, arguments.rows("recording").ok());
    if !arguments.has(TARGET.name) {
        return bind_sampled_code(arguments, cpu_model);
    }
    if let Some(parameter) = CHOOSING.iter().find(|parameter| arguments.has(parameter.name)) {
        return plan_err!("{} chooses the code where there is no target; leave one of the two out", parameter.name);
    }
    let analyze = Analyze { exploring: exploring(arguments)?, cpu_model, is_by_name: samples.is_some() };
    let Some(samples) = samples else { return Bound::measurement(analyze) };
    let listing = Box::new(MeasuredTable::new(&ANALYZE, Box::new(analyze), arguments)?);
    Ok(Bound::Table(Arc::new(SampledListing { listing, totals: totals_by_address(samples)? })))
}

fn bind_sampled_code(arguments: &Arguments, cpu_model: Option<&'static str>) -> Result<Bound> {
    const DEFAULT_TOP: u64 = 10;
    let Ok(samples) = arguments.rows("recording") else {
        return plan_err!("give a target, such as 'a.out:main'; or recording, for its hottest functions");
    };
    if let Some(parameter) = EXPLORING.iter().find(|parameter| arguments.has(parameter.name)) {
        return plan_err!("{} needs a target", parameter.name);
    }
    let totals = totals_by_address(samples)?;
    let top = arguments.read("top", |top| top.count(1..=10_000))?.unwrap_or(DEFAULT_TOP) as usize;
    let max_instructions = arguments.read("max_instructions", |most| most.count(1..=u32::MAX.into()))?;
    let max_instructions = max_instructions.map_or(usize::MAX, |most| most as usize);
    let key = |name: &str| match samples.schema().has_column_with_unqualified_name(name) {
        true => ident(name),
        false => lit(ScalarValue::Utf8(None)).alias(name),
    };
    let counts = LogicalPlanBuilder::from(samples.clone())
        .aggregate(["file", "build_id", "address", "symbol"].map(key), [count(lit(1))])?
        .build()?;
    let list = move |counts: &_, job: &_| SampledCode { top, max_instructions, cpu_model }.list(counts, job);
    let listing = Box::new(DerivedTable::computed(ANALYZE.name, SampledCode::schema(), counts, &arguments.host, list));
    Ok(Bound::Table(Arc::new(SampledListing { listing, totals })))
}

/// The events of the recordings, live samplings and tables that a plan reads.
fn events_of(samples: &LogicalPlan) -> Result<Vec<String>> {
    let mut events = Vec::new();
    samples.apply(|plan| {
        let LogicalPlan::TableScan(scan) = plan else { return Ok(TreeNodeRecursion::Continue) };
        let Ok(table) = source_as_provider(&scan.source) else { return Ok(TreeNodeRecursion::Continue) };
        let Some((column, field)) = table.schema().column_with_name("event").map(|(at, field)| (at, field.clone()))
        else {
            return Ok(TreeNodeRecursion::Continue);
        };
        events.extend(declared_events(&field));
        if let Some(recordings) = table.downcast_ref::<FilesTable>()
            && recordings.format::<Samples>().is_some()
        {
            events.extend(recordings.survey(Question::Events)?.events);
        }
        let partitions = table.downcast_ref::<MemTable>().into_iter().flat_map(|stored| &stored.batches);
        for batch in partitions.filter_map(|partition| partition.try_read().ok()).flat_map(|batches| batches.clone()) {
            let names = cast(batch.column(column), &DataType::Utf8View)?;
            events.extend(BTreeSet::from_iter(names.as_string_view().iter().flatten()).into_iter().map(String::from));
        }
        Ok(TreeNodeRecursion::Continue)
    })?;
    Ok(events)
}

/// For each binary and address: the number of samples, and each event's sum of periods.
fn totals_by_address(samples: &LogicalPlan) -> Result<LogicalPlan> {
    let has = |name: &str| samples.schema().has_column_with_unqualified_name(name);
    if let Some(missing) = ["file", "address"].into_iter().find(|name| !has(name)) {
        return plan_err!(
            "recording must be a perf.data path, or rows of samples() or sampling(); these have no {missing} column"
        );
    }
    let binary = || if has("build_id") { coalesce(vec![ident("build_id"), ident("file")]) } else { ident("file") };
    let events = if has("event") && has("period") { events_of(samples)? } else { Vec::new() };
    let mut totals = vec![("samples".to_owned(), count(lit(1)))];
    for (column, event) in event_columns(events) {
        totals.push((column, sum(ident("period")).filter(ident("event").eq(lit(event))).build()?));
    }
    let keys = [binary().alias("sampled_binary"), ident("address").alias("sampled_address")];
    LogicalPlanBuilder::from(samples.clone())
        .aggregate(keys, totals.into_iter().map(|(name, total)| total.alias(name)))?
        .build()
}
