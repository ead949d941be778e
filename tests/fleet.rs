//! Many files on one machine: folders as columns, bounded resources, and samples kept as Parquet.

use serde_json::json;

use crate::support::recording::with_programs;
use crate::support::{PERFQL, Sandbox};

/// Recordings of `bin/spin` in `all/host=a/day=1`, `all/host=a/day=2` and `all/host=b/day=1`, and a saved run beside.
pub fn with_fleet() -> Option<Sandbox> {
    let sandbox = with_programs()?;
    sandbox.sh("mkdir -p bin all/host=a/day=1 all/host=a/day=2 all/host=b/day=1; mv spin bin");
    for (folder, mode) in [("host=a/day=1", "both"), ("host=a/day=2", "deep"), ("host=b/day=1", "warm")] {
        sandbox.rows(&format!(
            "SELECT count(*) FROM sampling('bin/spin {mode} 0.05', events => 'cpu-clock:u', call_graph => 'fp', \
             save => 'all/{folder}/perf.data');
             SELECT count(*) FROM counting('true', name => '{mode}', runs => 3, save => 'all/saved/{folder}')"
        ));
    }
    Some(sandbox)
}

#[test]
fn folders_are_columns_that_prune_files() {
    let Some(sandbox) = with_fleet() else { return };
    let count = |from: &str| sandbox.value(&format!("SELECT count(*) FROM {from}"));
    let expected: Vec<_> = [("a", "1"), ("a", "2"), ("b", "1")]
        .map(|(host, day)| json!({"host": host, "day": day, "n": count(&format!("'all/host={host}/day={day}/perf.data'"))}))
        .into();
    for source in
        ["'all/*/*/*.data'", "'all/host=*'", "samples('all')", "samples(['all/host=a', 'all/host=b/**/*.data'])"]
    {
        assert_eq!(
            sandbox.rows(&format!("SELECT host, day, count(*) AS n FROM {source} GROUP BY ALL ORDER BY 1, 2")),
            expected
        );
    }
    assert_eq!(sandbox.rows("SELECT host, day, samples AS n FROM recording('all/host=*')"), expected);

    sandbox.sh("mkdir -p all/host=0/day=9 all/saved/host=0; echo junk | tee all/host=0/day=9/perf.data > all/saved/host=0/x.parquet");
    sandbox.fails("SELECT count(*) FROM 'all/host=*'", &["all/host=0/day=9/perf.data"]);
    sandbox.fails("SELECT count(*) FROM runs('all/saved')", &["all/saved/host=0/x.parquet is damaged"]);
    for condition in ["host = 'b'", "upper(host) IN ('B', 'C')", "day < 2 AND host > 'a'", "host LIKE 'b%' AND pid > 0"]
    {
        assert_eq!(count(&format!("'all/*/*/*.data' WHERE {condition}")), expected[2]["n"], "{condition}");
    }
    assert_eq!(count("'all/host=*' WHERE host = 'nowhere'"), 0);
    assert_eq!(
        sandbox.rows("SELECT DISTINCT host, name FROM runs('all/saved') WHERE host = 'b'"),
        [json!({"host": "b", "name": "warm"})]
    );
}

#[test]
fn a_pattern_of_any_depth_gives_each_file_once() {
    let sandbox = Sandbox::new();
    sandbox.sh("mkdir -p all/a/b; for folder in all all/a all/a/b; do echo 5,,faults,9,100.00,, > $folder/stat; done");
    sandbox.sh("ln -s a all/0-latest; ln -s .. all/a/b/up");
    for pattern in ["all", "all/*", "all/**", "all/**/*", "all/**/stat"] {
        assert_eq!(sandbox.value(&format!("SELECT count(*) FROM runs('{pattern}')")), 3, "{pattern}");
    }
}

#[test]
fn a_folder_never_hides_what_a_file_says() {
    let Some(sandbox) = with_fleet() else { return };
    sandbox.sh("mkdir -p odd/event=x odd/Zone=a%2Fb; for to in odd odd/*; do cp all/host=b/*/perf.data $to; done
                mkdir all/saved/loose; cp all/saved/host=b/*/* all/saved/loose");
    assert_eq!(
        sandbox.rows("SELECT DISTINCT event, event_folder, zone FROM 'odd' ORDER BY 2, 3"),
        [(json!("x"), json!(null)), (json!(null), json!("a/b")), (json!(null), json!(null))]
            .map(|(folder, zone)| json!({"event": "cpu-clock:u", "event_folder": folder, "zone": zone}))
    );
    let this_host = sandbox.sh("uname -n");
    assert_eq!(
        sandbox.value(&format!("SELECT count(*) FROM runs('all/saved') WHERE host = '{}'", this_host.trim())),
        3
    );
}

#[test]
fn thousands_of_files_need_few_descriptors_and_give_few_notices() {
    let Some(sandbox) = with_fleet() else { return };
    let whole = std::fs::read(sandbox.path("all/host=b/day=1/perf.data")).unwrap();
    sandbox.write("cut.data", &whole[..whole.len() - 8]);
    let saved = sandbox.path(sandbox.sh("ls all/saved/host=b/*/*").trim());
    for host in 0..2000 {
        let folder = sandbox.path(&format!("many/host={host}"));
        std::fs::create_dir_all(&folder).unwrap();
        std::fs::hard_link(sandbox.path("cut.data"), folder.join("perf.data")).unwrap();
        if host < 200 {
            std::fs::hard_link(&saved, folder.join("run.parquet")).unwrap();
        }
    }
    // The runtime's own descriptors, and a few for each thread.
    let limit = 32 + 4 * std::thread::available_parallelism().unwrap().get();
    let limited = |sql: &str| {
        sandbox.sh(&format!("ulimit -n {limit}; {PERFQL} --format csv -c \"{sql}\" 2> notices | tail -n 1"))
    };
    let warm = sandbox.number("SELECT count(*) FROM 'cut.data' WHERE symbol = 'warm'");
    assert!(warm > 0.0);
    let counts = "SELECT count(DISTINCT host), count(*) FROM";
    assert_eq!(
        limited(&format!("{counts} 'many/*/*.data' WHERE symbol = 'warm'")),
        format!("2000,{}\n", 2000.0 * warm)
    );
    assert!(sandbox.sh("cat notices").lines().count() < 30);
    assert_eq!(limited(&format!("{counts} runs('many/*/*.parquet')")), "200,600\n");
}

#[test]
fn one_copy_of_a_build_names_every_recording_of_it() {
    let Some(sandbox) = with_programs() else { return };
    for copy in ["a-gone", "b-stripped", "c-whole"] {
        sandbox.sh(&format!("cp spin {copy}"));
        sandbox.rows(&format!(
            "SELECT count(*) FROM sampling('./{copy} warm 0.03', events => 'cpu-clock:u', save => '{copy}.data')"
        ));
    }
    sandbox.sh("rm -r .debug a-gone; strip b-stripped");
    assert_eq!(sandbox.value("SELECT count(*) FROM 'a-gone.data' WHERE symbol = 'warm'"), 0);
    assert_eq!(sandbox.value("SELECT count(DISTINCT dso) FROM '*.data' WHERE symbol = 'warm'"), 3);
}

#[test]
fn samples_in_partitioned_parquet_need_no_binaries() {
    let Some(sandbox) = with_fleet() else { return };
    let answers = |root: &str| {
        let flames = format!("COPY (SELECT stack, period FROM '{root}' WHERE host = 'a') TO 'out.folded'");
        let queries = [
            format!("{flames}; FROM functions('{root}')"),
            format!("FROM call_tree('{root}')"),
            format!("FROM diff((FROM '{root}' WHERE host = 'a'), (FROM '{root}' WHERE host = 'b'))"),
            format!("SELECT * EXCEPT (recording) FROM '{root}' WHERE day = '2' ORDER BY time"),
        ];
        (queries.map(|sql| sandbox.rows(&sql)), sandbox.sh("cat out.folded"))
    };
    let before = answers("all/host=*");
    assert!(before.1.contains("main;"), "{}", before.1);
    let copy = "COPY (FROM 'all/host=*') TO 'kept' PARTITIONED BY (host, day)";
    sandbox.rows(copy);
    assert_eq!(sandbox.sh("ls -A kept"), "host=a\nhost=b\n");
    sandbox.sh("mv bin moved");
    assert_eq!(answers("kept"), before);
    if sandbox.command("python3").args(["-c", "import duckdb"]).output().is_ok_and(|output| output.status.success()) {
        let sql = "SELECT count(*) FROM 'kept/**/*.parquet' WHERE host = 'b' AND stack[1] = 'warm'";
        sandbox.write("read.py", format!("import duckdb\nprint(duckdb.sql({sql:?}).fetchall()[0][0])"));
        assert_eq!(sandbox.sh("python3 read.py").trim(), sandbox.value(sql).to_string());
    } else {
        crate::support::skip("DuckDB is not installed");
    }
    sandbox.run(copy).says("held files already");
}

#[test]
fn a_partitioned_copy_keeps_any_value_and_leaves_nothing_if_it_fails() {
    let sandbox = Sandbox::new();
    let rows =
        "SELECT value, CASE value % 3 WHEN 0 THEN '../a b%' WHEN 1 THEN '' END AS k, value % 500 AS m FROM range(3000)";
    let copy = format!("COPY ({rows}) TO 'out' STORED AS PARQUET PARTITIONED BY (k, m)");
    sandbox.sh(&format!("ulimit -n 64; {PERFQL} -c \"{copy}\""));
    assert_eq!(
        sandbox.rows("SELECT value, k, m::bigint AS m FROM 'out' ORDER BY 1"),
        sandbox.rows(&format!("{rows} ORDER BY 1"))
    );

    let failing = "SELECT value % 2 AS k, assert(value < 90000, 'too far') AS fine FROM range(100000)";
    sandbox.fails(&format!("COPY ({failing}) TO 'failed' STORED AS PARQUET PARTITIONED BY (k)"), &["too far"]);
    assert_eq!(sandbox.sh("find . -name failed -o -name '.partial*'"), "");
}
