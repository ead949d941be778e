//! Which functions differ between two builds: `compare` over samples, `code_hash`, the totals of `diff`, and flame graphs.

use serde_json::json;

use crate::lockstep::with_builds;
use crate::support::Sandbox;

#[test]
fn a_list_of_commands_is_sampled_run_by_run() {
    let Some(sandbox) = with_builds() else { return };
    let rows = sandbox.rows(
        "SELECT name, list_position, count(DISTINCT run) AS runs, count(DISTINCT measurement_id) AS ids, max(exit_code) AS code
         FROM sampling(['./old', './new'], name => ['z', 'a'], runs => 2) GROUP BY ALL ORDER BY name",
    );
    let row = |name, position| json!({"name": name, "list_position": position, "runs": 2, "ids": 1, "code": 0});
    assert_eq!(rows, [row("a", 1), row("z", 0)]);
    // With one command, the columns stay those of `samples`.
    sandbox.fails("SELECT run FROM sampling('./old')", &["run"]);
}

#[cfg(target_arch = "x86_64")]
#[test]
fn a_changed_function_is_told_from_one_that_is_only_called_more() {
    let Some(sandbox) = with_builds() else { return };
    let samples =
        "sampling(['./old', './new'], runs => 12, lockstep => true, call_graph => 'fp', events => 'cpu-clock')";
    let verdicts = "SELECT string_agg(concat_ws(' ', symbol, cost, code_changed), ', ' ORDER BY symbol, cost) AS higher
                    FROM compare(ROWS) WHERE verdict = 'higher' AND baseline = './old'
                    AND symbol IN ('changed', 'called_more', 'steady', 'caller')";
    sandbox.rows(&format!("COPY (FROM {samples}) TO 'both.parquet'"));
    let expected =
        "called_more self false, called_more total false, caller total false, changed self true, changed total true";
    for rows in [samples, "'both.parquet'"] {
        assert_eq!(sandbox.value(&verdicts.replace("ROWS", rows)), expected, "{rows}");
    }
}

#[test]
fn a_failed_run_leaves_every_function_without_a_verdict() {
    let Some(sandbox) = with_builds() else { return };
    let query = "SELECT DISTINCT verdict FROM compare(sampling(['./new', 'sh -c \"./old; false\"'], runs => 3))";
    assert_eq!(sandbox.run(query).says("failed, with exit code 1").rows(), [json!({"verdict": "inconclusive"})]);
}

/// Ten runs in which each of `functions` has about 100 samples, and `f0` has `percent` more on the new side.
fn made_up_samples(functions: u32, percent: u32) -> String {
    format!(
        "(SELECT name, list_position, 'm' AS measurement_id, r.value AS run, 'cpu-clock' AS event, 'f' || f.value AS symbol, 100 AS merged,
              1000 + list_position * (r.value % 2 * 100 - 50 + if(f.value = 0, {percent} * 10, 0)) AS period
          FROM range(10) r, range({functions}) f, (VALUES ('old', 0), ('new', 1)) v(name, list_position))"
    )
}

#[test]
fn verdicts_are_corrected_for_the_number_of_functions() {
    let sandbox = Sandbox::new();
    let row = |functions, percent| {
        sandbox.row(&format!("FROM compare({}) WHERE symbol = 'f0'", made_up_samples(functions, percent)))
    };
    let (alone, among_many) = (row(1, 6), row(100, 6));
    assert!(alone["verdict"] == "higher" && among_many["verdict"] == "inconclusive", "{alone} {among_many}");
    let p_value = |row: &serde_json::Value| row["p_value"].as_f64().unwrap();
    assert!((p_value(&among_many) / p_value(&alone) - 100.0).abs() < 1e-6 && among_many["n_baseline"] == 10);
    assert!(row(100, 20)["verdict"] == "higher" && alone["cost"] == "self" && alone["code_changed"].is_null());
    sandbox.fails("FROM compare((SELECT 'e' AS event, 1 AS period, 'f' AS symbol))", &["no column name", "use diff"]);
}

#[cfg(target_arch = "x86_64")]
#[test]
fn code_hashes_ignore_where_code_and_data_lie() {
    let sandbox = Sandbox::new();
    let differing = |other: &str| {
        sandbox.value(&format!(
            "SELECT string_agg(name, ' ' ORDER BY name) FROM symbols('old') a JOIN symbols('{other}') b USING (name)
             WHERE a.kind = 'function' AND a.size > 0 AND (a.code_hash = b.code_hash) IS NOT TRUE"
        ))
    };
    for flags in ["-O2", "-O2 -fno-pie -no-pie", "-O2 -fPIC -fno-plt -falign-functions=1 -falign-loops=32", "-O0"] {
        let compile = format!("cc {flags} -pthread -x c -");
        sandbox.sh(&format!(
            "{compile} -o old < $FIXTURES/builds.c; {compile} -DMOVED -o moved < $FIXTURES/builds.c
             {compile} -DMOVED -DSLOWER -o new < $FIXTURES/builds.c
             sed 's/1\\.5/1.25/; s/return changed(x)/return steady(x)/' $FIXTURES/builds.c | {compile} -o edited"
        ));
        let found = ["moved", "new", "edited"].map(differing);
        assert_eq!(found, [json!(null), json!("changed work"), json!("caller steady")], "{flags}");
    }
}

#[test]
fn diff_has_totals_in_which_a_function_and_its_clone_count_once() {
    let sandbox = Sandbox::new();
    sandbox.write("a.folded", "main;f;f.part.0;g 10\nmain;f;f 5\n");
    sandbox.write("b.folded", "main;f;g 30\nmain 1\n");
    let rows = sandbox.rows(
        "SELECT symbol, delta, total_before, total_after, total_delta FROM diff('a.folded', 'b.folded') ORDER BY 1",
    );
    let row = |symbol, delta, before, after| json!({"symbol": symbol, "delta": delta, "total_before": before, "total_after": after, "total_delta": after - before});
    assert_eq!(rows, [row("f", -5, 15, 30), row("g", 20, 10, 30), row("main", 1, 15, 31)]);
}

#[test]
fn a_flame_graph_shows_a_difference_in_colour() {
    let sandbox = Sandbox::new();
    let rows = "FROM (VALUES ('old', ['more', 'main'], 100), ('old', ['less.isra.0', 'main'], 200), ('old', ['same', 'main'], 100),
        ('new', ['more', 'main'], 200), ('new', ['less', 'main'], 100), ('new', ['same', 'main'], 100), ('new', ['extra', 'main'], 40)) v(name, stack, period)";
    sandbox.rows(&format!(
        "COPY ({rows}) TO 'd.svg' OPTIONS (baseline 'old'); COPY ({rows}) TO 'd.html' OPTIONS (baseline 'old')"
    ));
    let svg = std::fs::read_to_string(sandbox.path("d.svg")).unwrap();
    for (frame, change, color) in [
        ("more", "+100.0%", "#f05a48"),
        ("less", "-50.0%", "#589cf0"),
        ("same", "+0.0%", "#eeeeee"),
        ("extra", "new", "#"),
    ] {
        let element = svg.split("<rect").find(|element| element.contains(&format!("<title>{frame} ("))).unwrap();
        assert!(element.contains(change) && element.contains(color), "{element}");
    }
    assert!(svg.contains("of new against old") && sandbox.sh("cat d.html").contains("#f05a48"));
    sandbox.fails(&format!("COPY ({rows}) TO 'd.svg' OPTIONS (baseline 'main')"), &["stacks of 'main'", "new, old"]);
    sandbox.fails(&format!("COPY ({rows}) TO 'd.folded' OPTIONS (baseline 'old')"), &["is for flame graphs"]);
}

#[test]
fn an_exported_function_of_one_stripped_build_keeps_its_name() {
    let side = |functions: &str| {
        format!(
            "(SELECT 'e' AS event, period, [{{file: '/z.so', symbol: symbol, build_id: 'b1', function_address: start}}] AS frames
              FROM (VALUES {functions}) t(symbol, start, period))"
        )
    };
    let before = side("('z.so+0x10', 16, 100), ('z.so+0x30', 48, 7)");
    let after = side("('z.so+0x10', 16, 100), ('crc32', 32, 50), ('local', 48, 9)");
    let ran = Sandbox::new().run(&format!("SELECT symbol, before, after FROM diff({before}, {after}) ORDER BY symbol"));
    let expected = [("crc32", 0, 50), ("local", 7, 9), ("z.so+0x10", 100, 100)];
    let expected = expected.map(|(symbol, before, after)| json!({"symbol": symbol, "before": before, "after": after}));
    assert_eq!((ran.rows(), &*ran.stderr), (expected.into(), ""));
}
