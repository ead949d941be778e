//! Generated queries give DuckDB's rows, or one of a few known refusals.
//!
//! The generator stays clear of the differences that docs/sql.md lists. `SEED` and `QUERIES` choose another run.

mod queries;

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::datatypes::DataType;
use arrow::util::display::array_value_to_string;
use perfql::datafusion::common::Result;
use perfql::datafusion::prelude::SessionContext;
use queries::{Generator, Query, TABLES};
use serde_json::{Value, json};

use crate::support::python::has_python_modules;
use crate::support::{Sandbox, in_repository};

const QUERIES: u64 = 3000;
/// Parts of the messages with which perfql may refuse what DuckDB answers.
const REFUSALS: [&str; 6] = [
    "ScalarSubquery",
    "write CROSS JOIN",
    "integer overflow",
    "SQL and C group",
    "a DOUBLE cannot hold",
    "cannot shift by",
];

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| value.parse().unwrap())
}

/// A value as duckdb_rows.py gives it.
fn tagged(column: &ArrayRef, row: usize) -> Value {
    let text = || array_value_to_string(column, row).unwrap();
    match column.data_type() {
        kind if kind.is_null() || column.is_null(row) => Value::Null,
        DataType::Boolean => column.as_boolean().value(row).into(),
        DataType::List(_) => {
            let items = column.as_list::<i32>().value(row);
            (0..items.len()).map(|item| tagged(&items, item)).collect()
        }
        DataType::Struct(fields) => {
            let named = fields.iter().zip(column.as_struct().columns());
            Value::Object(named.map(|(field, values)| (field.name().clone(), tagged(values, row))).collect())
        }
        kind if kind.is_integer() || matches!(kind, DataType::Decimal128(_, 0)) => json!({"#": text()}),
        kind if kind.is_numeric() => json!({".": text()}),
        _ => text().into(),
    }
}

/// Integers are compared exactly, and other numbers to twelve digits. 2 and 2.0 are the same.
fn canonical(value: &Value) -> String {
    match value {
        Value::Array(items) => format!("[{}]", items.iter().map(canonical).collect::<Vec<_>>().join(", ")),
        Value::Object(fields) => match (fields.get("#"), fields.get(".")) {
            (Some(Value::String(digits)), _) => digits.clone(),
            (_, Some(Value::String(digits))) => match digits.parse::<f64>().unwrap() {
                whole if whole.fract() == 0.0 && whole.abs() < 1e15 => (whole as i64).to_string(),
                number => format!("{number:.11e}"),
            },
            _ => format!("{:?}", fields.iter().map(|(name, value)| (name, canonical(value))).collect::<Vec<_>>()),
        },
        other => other.to_string(),
    }
}

fn comparable(rows: &[Value], query: &Query) -> Vec<String> {
    let mut rows: Vec<String> = rows.iter().map(canonical).collect();
    if !query.is_ordered {
        rows.sort();
    }
    rows
}

async fn our_rows(context: &SessionContext, sql: &str) -> Result<Vec<Value>> {
    let mut rows = Vec::new();
    for batch in perfql::sql(context, sql).await?.collect().await? {
        rows.extend(
            (0..batch.num_rows())
                .map(|row| batch.columns().iter().map(|column| tagged(column, row)).collect::<Value>()),
        );
    }
    Ok(rows)
}

#[tokio::test]
async fn generated_queries_give_duckdbs_rows() {
    if !has_python_modules(&["duckdb"]) {
        return;
    }
    let mut generator = Generator::new(setting("SEED", 1));
    let queries: Vec<Query> = (0..setting("QUERIES", QUERIES)).map(|_| generator.query()).collect();
    let sandbox = Sandbox::new();
    let tables = TABLES.map(|table| table.replace("BIGINT UNSIGNED", "UBIGINT").replace('\n', " "));
    let statements: Vec<&str> =
        tables.iter().chain(queries.iter().map(|query| &query.sql)).map(String::as_str).collect();
    sandbox.write("statements", statements.join("\n"));
    let script = in_repository("tests/differential/duckdb_rows.py");
    let answers = sandbox.sh(&format!("python3 '{}' < statements", script.display()));
    let answers: Vec<Option<Vec<Value>>> = answers.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(answers.len() == statements.len() && answers[..TABLES.len()].iter().all(Option::is_some));

    let context = SessionContext::new();
    perfql::register(&context).unwrap();
    for table in TABLES {
        our_rows(&context, table).await.unwrap();
    }
    let (mut alike, mut refused, mut faults) = (0, 0, Vec::new());
    for (query, theirs) in queries.iter().zip(&answers[TABLES.len()..]) {
        let Some(theirs) = theirs.as_ref().map(|rows| comparable(rows, query)) else { continue };
        match our_rows(&context, &query.sql).await.map(|rows| comparable(&rows, query)) {
            Ok(ours) if ours == theirs => alike += 1,
            Ok(ours) => faults.push(format!("{}\n  perfql {ours:?}\n  DuckDB {theirs:?}", query.sql)),
            Err(error) if REFUSALS.iter().any(|part| error.to_string().contains(part)) => refused += 1,
            Err(error) => faults.push(format!("{}\n  error {}", query.sql, error.to_string().replace('\n', " "))),
        }
    }
    println!("of {} queries, {alike} gave DuckDB's rows and {refused} were refused", queries.len());
    faults.sort_by_key(String::len);
    assert!(faults.is_empty(), "{} faults, the shortest first:\n{}", faults.len(), faults.join("\n"));
    assert!(alike > queries.len() * 3 / 4, "only {alike} could be compared");
}
