//! The built-in reports, and users' own.

use crate::support::{Sandbox, Value};

#[test]
fn a_users_file_is_a_report_too() {
    let sandbox = Sandbox::new();
    sandbox.write(
        "mine.sql",
        "-- Mine.\n-- $size  how large\n-- $note = ''  anything\n\nSELECT $size AS size, $note AS note;\n.nope",
    );
    let ran = sandbox.perfql(&["report", "mine.sql", "--format", "csv", "--set", "size=2", "--set", "ntoe=x"]);
    assert_eq!((ran.status, ran.stdout.as_str()), (Some(1), "size,note\n2,\n"));
    assert!(ran.stderr.contains("did you mean note?") && ran.stderr.contains("mine.sql:6: unknown command"), "{ran:?}");
    sandbox.fails(".read mine.sql", &["needs --set size=VALUE: how large"]);
    assert!(sandbox.run(".read mine.sql size='a b'").stdout.contains("a b"));
    assert!(sandbox.perfql(&["report", "stat", "--sql"]).stdout.contains("FROM counting($command"));
}

#[cfg(target_arch = "x86_64")]
#[test]
fn diagnose_names_what_a_function_was_built_to_be_bound_by() {
    let sandbox = Sandbox::new();
    sandbox.sh("cc -O2 $FIXTURES/bound.c -o bound");
    for (function, cause) in
        [("branchy", "branch"), ("chasing", "data cache"), ("short_chain", "dependency"), ("long_chain", "dependency")]
    {
        let target = format!("target=bound:{function}");
        let rows = sandbox.perfql(&["report", "diagnose", "--format", "jsonl", "--set", &target]).rows();
        let (baseline, first) = (&rows[0], &rows[1]);
        assert!(first["rank"] == 1 && first["axis"] == cause, "{function}: {rows:#?}");
        assert!(first["uncertainty"].as_f64() > Some(0.0) && baseline["ipc"].as_f64() > Some(0.0), "{rows:#?}");
        let top_down = rows.iter().find(|row| row["axis"] == "top-down").unwrap();
        assert_eq!(top_down["finding"].as_str().unwrap().starts_with("not measured"), baseline["topdown"].is_null());
    }
}

/// `report stat`, on one run with these values in place of a measurement.
fn stat_of(counts: &str) -> Value {
    const COLUMNS: &str = "duration_time max_rss task_clock context_switches cpu_migrations page_faults cycles instructions \
        branches branch_misses l1_dcache_loads l1_dcache_load_misses llc_loads llc_load_misses stalled_cycles_frontend \
        stalled_cycles_backend topdown_retiring topdown_bad_spec topdown_fe_bound topdown_be_bound";
    let each = |form: fn(&str) -> String| COLUMNS.split_whitespace().map(form).collect::<Vec<_>>().join(", ");
    let (nulls, shares) = (each(|name| format!("NULL::BIGINT AS {name}")), each(|name| format!("{name}: 0.5")));
    let sandbox = Sandbox::new();
    let sql = sandbox.perfql(&["report", "stat", "--sql"]).stdout;
    let call = sql.find("FROM counting(").unwrap()..sql.find("UNION ALL").unwrap();
    let run = format!("SELECT * REPLACE ({counts}) FROM (SELECT 'it' AS name, {nulls}, {{{shares}}} AS running) ");
    sandbox.row(&[&sql[..call.start], &run, &sql[call.end..]].concat())
}

/// The counts and the derived figures are from published output of `perf stat`.
#[test]
fn stat_derives_what_perf_stat_printed() {
    let printed = |value: &Value, factor: f64, digits: usize| format!("{:.digits$}", value.as_f64().unwrap() * factor);
    let row = stat_of(
        "1149310000 AS task_clock, 5 AS cpu_migrations, 35 AS page_faults, 4915902430 AS cycles, 3736492322 AS instructions,
         696645936 AS branches, 4626299 AS branch_misses, 945180544 AS l1_dcache_loads, 21471338 AS l1_dcache_load_misses,
         1514938 AS llc_loads, 574598 AS llc_load_misses",
    );
    for (column, factor, theirs) in [
        ("cpu_migrations_per_second", 1.0, "4.350"),
        ("page_faults_per_second", 1.0, "30.453"),
        ("ghz", 1.0, "4.277"),
        ("ipc", 1.0, "0.76"),
        ("branches_per_second", 1e-6, "606.1"),
        ("branch_miss_rate", 100.0, "0.66"),
        ("l1_dcache_loads_per_second", 1e-6, "822.4"),
        ("l1_dcache_miss_rate", 100.0, "2.27"),
        ("llc_loads_per_second", 1e-6, "1.318"),
        ("llc_miss_rate", 100.0, "37.93"),
    ] {
        assert_eq!(printed(&row[column], factor, theirs.split_once('.').unwrap().1.len()), theirs, "{column}");
    }
    assert!(
        row["frontend_stalled_share"].is_null() && row["topdown"].is_null() && row["running"]["cycles"] == 0.5,
        "{row}"
    );

    let row =
        stat_of("58240353009 AS cycles, 24991483732 AS stalled_cycles_frontend, 4934886849 AS stalled_cycles_backend");
    assert_eq!(
        ["frontend_stalled_share", "backend_stalled_share"].map(|share| printed(&row[share], 100.0, 2)),
        ["42.91", "8.47"]
    );

    let row = stat_of(
        "214351198437 AS topdown_retiring, 219730483625 - 214351198437 AS topdown_bad_spec, 5543991665 AS topdown_fe_bound,
         39403115284 AS topdown_be_bound",
    );
    let shares = ["retiring", "bad_spec", "fe_bound", "be_bound"].map(|part| printed(&row["topdown"][part], 100.0, 1));
    assert_eq!(shares, ["81.0", "2.0", "2.1", "14.9"]);
}
