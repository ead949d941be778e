//! The columns, and the arguments that shape a series.

use serde_json::json;

use super::{FEW, number, with_targets};
use crate::support::Sandbox;

#[test]
fn by_default_both_modes_have_a_hundred_samples_from_ten_processes() {
    let sandbox = with_targets();
    let rows = sandbox.rows("FROM benchmark('t:chain17')");
    assert_eq!(rows.len(), 200);
    let build_id = sandbox.sh("readelf -n t | awk '/Build ID/ { print $3 }'");
    for (index, row) in rows.iter().enumerate() {
        assert_eq!((&row["file"], &row["build_id"]), (&json!(sandbox.path("t")), &json!(build_id.trim())));
        assert_eq!((&row["name"], &row["mode"]), (&json!("chain17"), &json!(["latency", "throughput"][index / 100])));
        assert_eq!(
            [&row["samples"], &row["sample"], &row["run"]],
            [&json!(100), &json!(index % 100), &json!(index % 100 / 10)]
        );
        assert_eq!(
            (&row["config"]["dcache"], &row["config"]["cpu"], &row["source"]["duration_time"]),
            (&json!("hot"), &json!(null), &json!("tsc"))
        );
        assert_eq!(row["measurement_id"], rows[0]["measurement_id"]);
        assert!(row["harness"]["seed"].is_i64() && row["harness"]["cpu"].is_i64() && row["rejected"].is_i64());
        assert!(row["cycles"].is_f64() && row["host"].is_string() && row["measured_at"].is_string(), "{row}");
    }
}

#[test]
fn counts_can_be_fixed() {
    let sandbox = with_targets();
    let shape = |arguments: &str| {
        sandbox.row(&format!("SELECT count(*) AS n, count(DISTINCT run) AS runs, max(operations) AS calls, max(iterations) AS trips FROM benchmark({arguments})"))
    };
    let latency = "'t:chain17', mode => 'latency'";
    assert_eq!(
        shape(&format!("{latency}, samples => 7, runs => 3, operations => 1")),
        json!({"n": 7, "runs": 3, "calls": 1, "trips": 1})
    );
    assert_eq!(
        shape(&format!("{latency}, samples => 1, iterations => 50")),
        json!({"n": 1, "runs": 1, "calls": 50, "trips": 50})
    );
    assert_eq!(shape("'nop', mode => 'throughput', samples => 2, operations => 997")["calls"], 997);
}

#[test]
fn the_same_function_of_two_builds_gets_two_names_and_shared_runs() {
    let sandbox = with_targets();
    sandbox.sh("cp t u");
    let sql = format!(
        "SELECT name, count(DISTINCT run) AS runs FROM benchmark(['t:chain2', 'u:chain2', 't:chain2', 't:empty'], {FEW}) GROUP BY ALL ORDER BY ALL"
    );
    let names: Vec<_> =
        sandbox.rows(&sql).iter().inspect(|row| assert_eq!(row["runs"], 2)).map(|row| row["name"].clone()).collect();
    assert_eq!(names, ["empty", "t:chain2", "t:chain2#2", "u:chain2"]);
    sandbox.fails("FROM benchmark(['nop', 'nop'], name => 'one')", &["one name for each"]);
}

/// Far looser than benches/accuracy.rs: it only shows that the unit is cycles, whatever else the machine is doing.
#[test]
fn cycles_are_cycles() {
    let sql = "SELECT median(cycles / operations) AS each FROM benchmark('imul eax, eax', mode => 'latency')";
    let each = number(&Sandbox::new().row(sql)["each"]);
    assert!((1.5..8.0).contains(&each), "{each}");
}
