//! `runs` finds the runs that other tools made, and no more.

use serde_json::json;

use crate::support::{Sandbox, has_program, in_repository, skip};

fn public(name: &str) -> Option<String> {
    let path = in_repository("../shared/profiles").join(name);
    if !path.exists() {
        skip("the public profiles are not here");
        return None;
    }
    Some(path.to_string_lossy().into_owned())
}

#[test]
fn perf_stat_with_an_event_in_two_groups_is_one_run() {
    if !has_program("perf") {
        return;
    }
    let sandbox = Sandbox::new();
    let stat = "perf stat -e '{page-faults:u,task-clock:u},{page-faults:u,minor-faults:u}'";
    if !sandbox.command("sh").args(["-c", &format!("{stat} true")]).output().unwrap().status.success() {
        return skip("perf cannot count here");
    }
    sandbox.sh(&format!(
        "for run in 1 2 3; do {stat} -x, -o a --append true; {stat} -j -o b --append true; {stat} -x, true 2>> c; done"
    ));
    for file in ["a", "b", "c"] {
        let query = format!(
            "SELECT count(*) AS n, max(run) AS last, max(page_faults_u / minor_faults_u) < 1.5 AS once FROM runs('{file}')"
        );
        assert_eq!(sandbox.row(&query), json!({"n": 3, "last": 2, "once": true}), "{file}");
    }
}

#[test]
fn old_google_benchmark_aggregates_are_not_runs() {
    let sandbox = Sandbox::new();
    let entry = |(name, iterations, time): (&str, u32, u32)| json!({"name": name, "iterations": iterations, "real_time": time, "cpu_time": time, "time_unit": "ns"});
    let repeated = [("f", 9, 10), ("f", 9, 30), ("f_mean", 9, 20), ("f_stddev", 9, 14), ("f_max", 9, 30)];
    let only_aggregates = [("g_mean", 5, 70), ("g_stddev", 0, 1)];
    let real = [("h_mean", 7, 40), ("h_stddev", 3, 90)];
    let entries: Vec<_> = repeated.into_iter().chain(only_aggregates).chain(real).map(entry).collect();
    sandbox.write("old.json", json!({"benchmarks": entries}).to_string());
    let query = "SELECT string_agg(name || '=' || duration_time / operations, ' ') AS runs FROM runs('old.json')";
    assert_eq!(sandbox.row(query)["runs"], "f=10.0 f=30.0 g=70.0 h_mean=40.0 h_stddev=90.0");

    let Some(file) = public("google-benchmark-2018.json") else { return };
    let counts = sandbox.row(&format!("SELECT count(*) AS runs, count(DISTINCT name) AS names FROM runs('{file}')"));
    assert_eq!(counts, json!({"runs": 155, "names": 31}));
}

#[test]
fn criterions_means_are_its_own_estimates() {
    let Some(folder) = public("criterion") else { return };
    let ran =
        Sandbox::new().run(&format!("SELECT name, n, round(mean, 2) AS mean FROM summary('{folder}') ORDER BY name"));
    let expected = [
        json!({"name": "basic dice", "n": 100, "mean": 1147.69}),
        json!({"name": "fib 20", "n": 100, "mean": 18296.7}),
    ];
    assert_eq!((ran.rows(), ran.stderr.as_str()), (expected.to_vec(), ""));
}

#[test]
fn criterions_other_baselines_are_read_only_when_named() {
    let sandbox = Sandbox::new();
    for (id, baseline, time) in [
        ("sort", "new", 10),
        ("sort", "base", 10),
        ("sort", "main", 5),
        ("sort/report", "new", 100),
        ("sort/report", "main", 100),
    ] {
        let folder = format!("c/{id}/{baseline}");
        sandbox.sh(&format!("mkdir -p {folder} c/report c/{id}/change; echo '<p>' | tee c/report/index.html c/{id}/change/estimates.json > {folder}/raw.csv"));
        sandbox.write(
            &format!("{folder}/benchmark.json"),
            json!({"full_id": id, "throughput": {"Bytes": 64}}).to_string(),
        );
        sandbox.write(
            &format!("{folder}/sample.json"),
            json!({"iters": [1.0, 2.0], "times": [time, 2 * time]}).to_string(),
        );
    }
    for (path, total) in
        [("c", 330), ("c/*", 330), ("c/**", 330), ("c/sort/*", 330), ("c/**/main", 315), ("c/sort/base", 30)]
    {
        let ran = sandbox
            .run(&format!("SELECT sum(duration_time)::INT AS total, max(counters.bytes) AS bytes FROM runs('{path}')"));
        assert_eq!((ran.rows(), ran.stderr.as_str()), (vec![json!({"total": total, "bytes": 64.0})], ""), "{path}");
    }
    let changes = sandbox.rows(
        "SELECT data, change FROM compare(SELECT * REPLACE (baseline AS name), name AS data FROM runs(['c/**/main', 'c/**/new']))
         ORDER BY data",
    );
    assert_eq!(changes, [json!({"data": "sort", "change": 1.0}), json!({"data": "sort/report", "change": 0.0})]);
    sandbox.write("c/sort/new/sample.json", r#"{"iters": [1.0, 2.0], "times": [3.0]}"#);
    sandbox.fails("FROM runs('c')", &["c/sort/new/sample.json", "lacks a time for each"]);
}
