//! Events, with a PMU and without. src/benchmark also runs the `rdpmc` code against an emulated one.

use serde_json::json;

use super::{FEW, number, with_targets};
use crate::support::{kernel_allows, skip, skip_on_this_machine};

#[test]
fn software_events_count_exactly_and_zero_is_a_result() {
    let sandbox = with_targets();
    if !kernel_allows("cpu-clock") {
        return skip("perf events are not allowed");
    }
    let call = format!(
        "benchmark('t:touches_pages', data => {{arg0: 25}}, events => ['page-faults', 'major-faults', 'task-clock'], {FEW})"
    );
    let sql = format!(
        "SELECT median(page_faults / operations) AS faults, max(major_faults) AS major, min(task_clock) > 0 AS ran, source.page_faults FROM {call} GROUP BY ALL"
    );
    assert_eq!(sandbox.row(&sql), json!({"faults": 25.0, "major": 0.0, "ran": true, "page_faults": "kernel"}));
}

#[test]
fn without_a_pmu_fallbacks_are_marked_and_the_rest_is_null() {
    let sandbox = with_targets();
    if kernel_allows("cycles") {
        return skip_on_this_machine("this machine has a PMU");
    }
    let call = |more: &str| {
        format!(
            "benchmark('t:count_down', events => 'cycles,instructions,branches,branch-misses,r00c0', {FEW}, {more})"
        )
    };
    let ran = sandbox.run(&format!(
        "SELECT source, branches / operations AS each, branch_misses FROM {} LIMIT 1",
        call("data => {rdi: 4}")
    ));
    let sources = json!({"cycles": "calibrated", "instructions": "stepped", "branches": "stepped", "branch_misses": null, "r00c0": null});
    assert_eq!(ran.rows(), [json!({"source": sources, "each": 5.0, "branch_misses": null})]);
    assert_eq!(ran.stderr.matches("branch-misses, r00c0 are NULL").count(), 1, "{}", ran.stderr);

    let counted =
        |more: &str| sandbox.run(&format!("SELECT count(cycles) AS c, count(instructions) AS i FROM {}", call(more)));
    assert_eq!(counted("data => {rdi: 4}, fallback => false").rows(), [json!({"c": 0, "i": 0})]);
    let too_long = counted("data => {rdi: 1000000}");
    assert!(
        too_long.rows() == [json!({"c": 4, "i": 0})] && too_long.stderr.contains("too long to single-step"),
        "{too_long:?}"
    );
    let asleep = sandbox.run(&format!(
        "SELECT count(cycles) AS c, min(duration_time) > 2e5 AS slept FROM benchmark('t:sleeps', {FEW})"
    ));
    assert!(asleep.rows() == [json!({"c": 0, "slept": true})] && asleep.stderr.contains("it sleeps"), "{asleep:?}");
}

#[test]
fn a_real_pmu_counts_exactly_even_over_several_passes() {
    let sandbox = with_targets();
    if !kernel_allows("cycles") {
        return skip_on_this_machine("this machine has no PMU");
    }
    let copies: String = (0..14).map(|copy| format!(", 'cpu/instructions,name=copy{copy}/u'")).collect();
    let call = format!(
        "benchmark('t:count_down', data => {{rdi: 10}}, events => ['cycles', 'branches:u'{copies}], mode => 'latency', samples => 11)"
    );
    let columns = "median(copy0 / operations) AS first, median(copy13 / operations) AS last, median(branches_u / operations) AS branches";
    let row = sandbox.row(&format!("SELECT {columns}, harness.passes, source.cycles FROM {call} GROUP BY ALL"));
    assert_eq!([&row["first"], &row["last"], &row["branches"]].map(|count| number(count).round()), [21.0, 21.0, 11.0]);
    assert!(number(&row["passes"]) > 1.0 && row["cycles"] == "pmu", "{row}");
}
