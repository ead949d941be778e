//! Reading what `perf record` writes, and the functions over its samples.

use std::collections::BTreeMap;

use serde_json::json;

use crate::support::recording::{Background, RECORD, assert_near, wait_until, with_perf};
use crate::support::{PERFQL, Sandbox};

/// Each sample as `comm tid time period event ip dso`, sorted, from perf and from perfql.
#[track_caller]
pub fn assert_same_as_perf_script(sandbox: &Sandbox, file: &str) {
    let printed = sandbox.sh(&format!("perf script -G --ns -F comm,tid,time,period,event,ip,dso -i {file}"));
    let tidy = |line: &str| {
        let [comm, tid, time, period, event, ip, dso] = line.split_whitespace().collect::<Vec<_>>()[..] else {
            panic!("{line}")
        };
        let time: u64 = time.replace(['.', ':'], "").parse().unwrap();
        let dso = dso.trim_matches(['(', ')']).rsplit('/').next().unwrap();
        format!("{comm} {tid} {time} {period} {} {ip} {dso}", event.trim_end_matches(':'))
    };
    let mut theirs: Vec<_> = printed.lines().map(tidy).collect();
    theirs.sort();
    let line = "concat_ws(' ', comm, tid, time, period, event, to_hex(ip), coalesce(dso, '[unknown]'))";
    let ours = sandbox.rows(&format!("SELECT {line} AS line FROM '{file}' ORDER BY 1"));
    assert!(theirs.len() > 50, "{printed}");
    assert_eq!(ours.len(), theirs.len());
    ours.iter().zip(&theirs).for_each(|(ours, theirs)| assert_eq!(&ours["line"], theirs));
}

#[test]
fn every_form_of_recording_gives_perfs_samples() {
    let Some(sandbox) = with_perf() else { return };
    for (file, options) in [
        ("plain", "-e cpu-clock:u -o plain"),
        ("compressed", "-z -e cpu-clock:u,page-faults:u --call-graph dwarf,1024 -o compressed"),
        ("group", "-e '{cpu-clock,page-faults}:uS' -o group"),
        ("pipe", "-e cpu-clock:u -g -o - > pipe"),
        ("folder", "-e cpu-clock:u --threads -o folder"),
    ] {
        sandbox.sh(&format!("{RECORD} {options} -- ./spin {} 0.08", if file == "group" { "both" } else { "threads" }));
        assert_same_as_perf_script(&sandbox, file);
    }
    let count = |path: &str| sandbox.number(&format!("SELECT count(*) FROM samples({path})"));
    assert_eq!(count("'folder/data'"), count("'folder'"));
    assert_eq!(count("['p*', 'folder']"), count("'plain'") + count("'pipe'") + count("'folder'"));
    let piped = sandbox
        .sh(&format!("cat pipe | {PERFQL} --format jsonl -c \"SELECT count(*) AS n FROM '-' WHERE stack[1] = 'hot'\""));
    assert_eq!(piped.trim(), sandbox.row("SELECT count(*) AS n FROM 'pipe' WHERE symbol = 'hot'").to_string());
}

#[test]
fn maps_and_names_follow_fork_and_exec() {
    let Some(sandbox) = with_perf() else { return };
    sandbox.sh("cc -O1 -no-pie $FIXTURES/spin.c -o other");
    sandbox.record("", "./spin exec 0.1 ./other warm 0.1");
    assert_same_as_perf_script(&sandbox, "perf.data");
    let rows =
        sandbox.rows("SELECT comm, dso, symbol FROM 'perf.data' GROUP BY ALL HAVING count(*) > 100 ORDER BY min(time)");
    assert_eq!(
        rows,
        [
            json!({"comm": "spin", "dso": "spin", "symbol": "hot"}),
            json!({"comm": "other", "dso": "other", "symbol": "warm"})
        ]
    );
}

#[test]
fn a_recording_describes_itself_and_weighs_by_period() {
    let Some(sandbox) = with_perf() else { return };
    sandbox.sh(&format!("{RECORD} -e page-faults:u -F 1000 ./touch 30000"));
    let report = sandbox.sh("perf report --stdio | grep 'Event count'");
    let row = sandbox.row("FROM recording('perf.data')");
    assert_eq!(row["period"].to_string(), report.split_whitespace().last().unwrap());
    assert_eq!(row["period"], sandbox.value("SELECT sum(self) FROM functions('perf.data')"));
    assert!(row["samples"].as_i64() < row["period"].as_i64());
    assert_eq!(row["host"], sandbox.sh("uname -n").trim());
    assert!(row["command_line"].as_str().unwrap().ends_with("-F 1000 ./touch 30000"));
}

#[test]
fn self_and_total_are_those_of_perf_report() {
    let Some(sandbox) = with_perf() else { return };
    for method in ["fp", "dwarf"] {
        sandbox.record(&format!("-m 128 --call-graph {method}"), "./spin both 0.2");
        let report = sandbox.sh("perf report --stdio --children -g none --no-inline --sort symbol");
        let parse = |line: &str| match line.replace('%', "").split_whitespace().collect::<Vec<_>>()[..] {
            [total, own, "[.]", symbol, ..] => {
                Some((symbol.to_owned(), [own.parse::<f64>().ok()?, total.parse().ok()?]))
            }
            _ => None,
        };
        let theirs: BTreeMap<_, _> = report.lines().filter_map(parse).collect();
        let ran = sandbox.run(
            "SELECT symbol, 100 * self / sum(self) OVER () AS own, 100 * total / sum(self) OVER () AS total FROM functions('perf.data')",
        );
        assert!(!ran.stderr.contains("broken"), "{}", ran.stderr);
        for symbol in ["hot", "warm", "recurse", "both", "main"] {
            let row = ran.rows().into_iter().find(|row| row["symbol"] == symbol).unwrap();
            for (ours, theirs) in [&row["own"], &row["total"]].into_iter().zip(theirs[symbol]) {
                assert!((ours.as_f64().unwrap() - theirs).abs() < 0.5, "{method}: {row}, but perf has {theirs}");
            }
        }
        let stack = sandbox.commonest("stack[1:8]", "'perf.data' WHERE stack_complete");
        assert_eq!(stack, json!(["hot", "recurse", "recurse", "recurse", "recurse", "recurse", "both", "main"]));
    }
}

#[test]
fn summaries_agree_however_the_rows_arrive() {
    let Some(sandbox) = with_perf() else { return };
    // Large enough to be read in several partitions, whose results are merged.
    sandbox.record("-m 128 --call-graph dwarf", "./spin threads 0.15");
    let setup = "CREATE TABLE s AS FROM 'perf.data' ORDER BY time; COPY s TO 's.parquet';";
    for call in ["functions(ROWS)", "call_tree(ROWS)", "diff(ROWS, (SELECT * FROM s WHERE comm = 'first'))"] {
        let of = |rows: &str| sandbox.rows(&format!("{setup} FROM {}", call.replace("ROWS", rows)));
        let direct = of("'perf.data'");
        assert!(direct.len() > 1);
        assert_eq!(direct, of("s"), "{call}");
        assert_eq!(direct, of("(FROM 's.parquet')"), "{call}");
    }
    // Filters that the decoder applies, and one that looks at what `functions` alone would not need.
    for filter in [
        "comm IN ('first', 'spin')",
        "event = 'cpu-clock:u' AND time > 5 AND time <= 0x7fffffffffffffff AND pid <> 1",
        "frames[1].inlined",
    ] {
        let of = |rows| sandbox.rows(&format!("{setup} FROM functions((SELECT * FROM {rows} WHERE {filter}))"));
        assert!(!of("s").is_empty());
        assert_eq!(of("'perf.data'"), of("s"), "{filter}");
    }
    let again = "WITH RECURSIVE r AS (SELECT 0 AS step, 0 AS n UNION ALL SELECT step + 1, c FROM r, (SELECT count(*) AS c FROM 'perf.data') \
                 WHERE step < 2) SELECT n FROM r WHERE step = 2";
    assert_eq!(sandbox.value(again), sandbox.value("SELECT count(*) FROM 'perf.data'"));
}

#[test]
fn diff_matches_functions_across_binaries() {
    let Some(sandbox) = with_perf() else { return };
    sandbox.sh("cp spin renamed");
    sandbox.record("-o before.data", "./spin both 0.2");
    sandbox.record("-o after.data", "./renamed warm 0.2");
    let rows = sandbox.rows("FROM diff('before.data', 'after.data') WHERE symbol IN ('hot', 'warm') ORDER BY symbol");
    assert_eq!(rows[0]["after"], 0);
    assert!(rows[0]["ci_high"].as_f64() < Some(0.0) && rows[1]["ci_low"].as_f64() > Some(0.0), "{rows:?}");
    assert_eq!(rows[1]["before"], sandbox.value("SELECT sum(period) FROM 'before.data' WHERE symbol = 'warm'"));
}

#[test]
fn dwarf_stacks_cross_signal_frames_and_broken_stacks_are_reported() {
    let Some(sandbox) = with_perf() else { return };
    sandbox.sh("cc -O2 -fomit-frame-pointer $FIXTURES/spin.c -o bare");
    let complete =
        "SELECT avg(stack_complete::INT) AS share, avg(array_has(stack, 'main')::INT) AS in_main FROM 'perf.data'";
    sandbox.record("--call-graph dwarf,16384", "./bare signal 0.05");
    let row = sandbox.row(&format!("{complete} WHERE array_has(stack, 'handler')"));
    assert_eq!(row, json!({"share": 1.0, "in_main": 1.0}));
    for (options, command, remedy) in [
        ("-g", "./bare both 0.05", "-fno-omit-frame-pointer"),
        ("--call-graph dwarf", "./bare deep 0.05", "--call-graph dwarf,65528"),
    ] {
        if cfg!(target_arch = "x86_64") || options != "-g" {
            sandbox.record(options, command);
            assert!(
                sandbox.run(complete).says("stacks are broken").says(remedy).rows()[0]["share"].as_f64() < Some(0.5)
            );
        }
    }
}

#[test]
fn damaged_and_empty_files_say_what_they_are() {
    let Some(sandbox) = with_perf() else { return };
    sandbox.record("", "./spin both 0.1");
    let whole = std::fs::read(sandbox.path("perf.data")).unwrap();
    let records_end =
        [40, 48].map(|at| usize::from_le_bytes(whole[at..at + 8].try_into().unwrap())).iter().sum::<usize>();
    sandbox.write("cut.data", &whole[..records_end - 4001]);
    let kept =
        sandbox.run("SELECT count(*) AS n FROM 'cut.data' WHERE symbol IN ('hot', 'warm')").says("truncated").rows();
    assert_near(kept[0]["n"].as_f64().unwrap(), sandbox.number("SELECT count(*) FROM 'perf.data'") - 100.0, 0.1);

    sandbox.sh(&format!("{RECORD} -e major-faults:u -c 100000 -o empty.data true"));
    for source in
        ["'empty.data'", "functions('empty.data')", "call_tree('empty.data')", "diff('empty.data', 'empty.data')"]
    {
        let ran = sandbox.run(&format!("FROM {source}"));
        assert_eq!((ran.rows().len(), ran.stderr.as_str()), (0, ""));
    }

    sandbox.write("big.data", b"2ELIFREP\0\0\0\0\0\0\0\x68");
    sandbox.fails("FROM 'big.data'", &["big-endian"]);
    sandbox.fails("FROM samples('spin')", &["spin", "not a perf.data file"]);
    sandbox.sh("mkdir nothing");
    sandbox.fails("FROM samples('nothing')", &["nothing holds no recordings"]);
    sandbox.fails("FROM samples('perf.data', symfs => 'nowhere')", &["not a folder"]);
    sandbox.fails("FROM recording('absent.data')", &["does not exist"]);
}

#[test]
fn a_recording_that_was_never_finished_gives_its_samples() {
    let Some(sandbox) = with_perf() else { return };
    let program = sandbox.start(&["spin", "both", "60"], 1);
    let pid = program.0.id().to_string();
    let words = RECORD.split(' ').skip(1).chain(["-m", "4", "-e", "cpu-clock:u", "-p", &pid]);
    let recorder = Background(sandbox.command("perf").args(words).spawn().unwrap());
    wait_until(|| sandbox.path("perf.data").metadata().is_ok_and(|file| file.len() > 30_000));
    drop(recorder);
    let ran = sandbox.run("SELECT symbol, count(*) AS n FROM 'perf.data' GROUP BY ALL ORDER BY n DESC LIMIT 1");
    assert_eq!(ran.says("truncated").rows()[0]["symbol"], "hot");
}

#[test]
fn lost_samples_are_counted_once() {
    let Some(sandbox) = with_perf() else { return };
    // Stopping the recorder, which is the program's parent, makes its buffers overflow.
    sandbox.record("-m 2", "sh -c 'kill -STOP $PPID; ./spin both 0.3; kill -CONT $PPID; ./spin both 0.05'");
    let rows = sandbox.run("SELECT samples, lost FROM recording('perf.data')").says("samples were lost").rows();
    assert_near(rows[0]["samples"].as_f64().unwrap() + rows[0]["lost"].as_f64().unwrap(), 1400.0, 0.4);
}

#[test]
fn the_built_in_reports_answer() {
    let Some(sandbox) = with_perf() else { return };
    sandbox.record("-g", "./spin warm 0.1");
    sandbox.record("-g", "./spin both 0.1");
    let first = |report: &str, setting: &str| {
        sandbox.perfql(&["report", report, "--format", "jsonl", "--set", setting]).rows().remove(0)
    };
    assert_eq!(first("hotspots", "rows=3")["symbol"], "hot");
    assert!(first("lines", "rows=3")["source_file"].as_str().unwrap().ends_with("spin.c"));
    assert_eq!(first("callers", "function=hot")["caller"], "recurse");
    assert!(first("diff", "after=perf.data")["delta"].as_i64().unwrap().abs() > 40_000_000);
    assert_near(first("stat", "command=./touch 10000")["page_faults"].as_f64().unwrap(), 10_000.0, 0.02);
    let topdown = sandbox.perfql(&["report", "topdown", "--set", "command=./touch 10000"]);
    assert!(topdown.stdout.contains("fe_bound") || topdown.stderr.contains("raw counters"), "{topdown:?}");
}

#[test]
fn unlike_events_are_not_silently_added_in_a_table() {
    let table = "CREATE TABLE s AS FROM (VALUES ('cycles', 'f', 7), ('faults', 'f', 1), ('cycles', 'g', 2)) \
                 t(event, symbol, period)";
    let run = |query: &str| Sandbox::new().run(&format!("{table}; {query}"));
    for mixed in [
        "SELECT symbol, sum(period) FROM s GROUP BY ALL",
        "SELECT (SELECT sum(period) FROM s)",
        "CREATE TABLE u AS SELECT symbol, period FROM s",
    ] {
        run(mixed).says("2 different events (cycles, faults)");
    }
    for apart in [
        "SELECT event, sum(period) FROM s GROUP BY ALL",
        "SELECT sum(period) FROM s WHERE event = 'cycles'",
        "SELECT DISTINCT symbol FROM s",
        "FROM functions(s)",
        "CREATE TABLE u AS FROM s WHERE event = 'cycles'; SELECT sum(period) FROM u",
    ] {
        assert_eq!(run(apart).stderr, "", "{apart}");
    }
}
