//! `perfql report NAME -- PROGRAM`, and the reports that sample in place of reading a recording.

use std::path::Path;
use std::process::Stdio;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::support::recording::{wait_until, with_programs};
use crate::support::{PERFQL, Sandbox, Value, number};

fn report(sandbox: &Sandbox, words: &str) -> Vec<Value> {
    sandbox.perfql(&Vec::from_iter(["--format", "jsonl", "report"].into_iter().chain(words.split(' ')))).rows()
}

#[test]
fn the_program_gets_its_words_as_they_are_and_redirected_input() {
    let Some(sandbox) = with_programs() else { return };
    let words = ["a b", "it's", "$HOME", "", "*", "--format"];
    let program = ["report", "waits", "--", "sh", "-c", "printf '%s|' \"$@\" > words; cat > input", "sh"];
    let ran = sandbox.perfql_with_input(&[&program[..], &words].concat(), b"piped");
    assert_eq!(ran.status, Some(0), "{ran:?}");
    assert_eq!(sandbox.sh("cat words input"), words.join("|") + "|piped");

    sandbox.sh(&format!("printf x > file; {PERFQL} report stat --set runs=3 -- sh -c 'cat >> each' < file"));
    assert_eq!(sandbox.sh("cat each"), "xxx");
    sandbox.perfql_with_input(&["report", "stat", "--", "cat"], b"once").says("gets empty input");
}

#[test]
fn the_reports_on_a_recording_sample_a_command_once() {
    let Some(sandbox) = with_programs() else { return };
    sandbox.write("run", "echo >> runs; exec ./spin both 0.2");
    let mut cases = vec![
        ("hotspots", "symbol", "hot"),
        ("lines", "symbol", "hot"),
        ("callers --set function=hot", "caller", "recurse"),
        ("overview", "command", "sh run"),
    ];
    if cfg!(target_arch = "x86_64") {
        cases.extend([("annotate", "name", "hot"), ("annotate --set target=spin:warm", "name", "warm")]);
    }
    for (name, column, expected) in cases {
        assert_eq!(report(&sandbox, &format!("{name} -- sh run"))[0][column], expected, "{name}");
        assert_eq!(sandbox.sh("wc -l < runs; rm runs").trim(), "1", "{name}");
    }
    assert!(report(&sandbox, "flame -- sh run").iter().any(|row| row["stack"][0] == "hot"));

    let changes = sandbox.perfql(&[
        "--format=jsonl",
        "--set=old_command=./spin warm 0.1",
        "report",
        "diff",
        "--",
        "./spin",
        "both",
        "0.3",
    ]);
    let first = &changes.rows()[0];
    assert!(first["symbol"] == "hot" && first["before"] == 0 && number(&first["after"]) > 0.0, "{first}");
}

#[test]
fn they_sample_a_process_too_and_can_save_what_they_saw() {
    let Some(sandbox) = with_programs() else { return };
    let process = sandbox.start(&["spin", "both", "60"], 1);
    let live = report(&sandbox, &format!("lines --set pid={} --set duration=500ms --set save=x.data", process.0.id()));
    assert_eq!(live[0]["symbol"], "hot");
    assert_eq!(report(&sandbox, "lines --set data=x.data")[0], live[0]);
}

#[cfg(target_arch = "x86_64")]
#[test]
fn a_report_that_benchmarks_replays_a_call_of_the_program() {
    let sandbox = Sandbox::new();
    sandbox.sh("cc -O2 $LIB/../examples/fizz_buzz.c");
    let rows = report(&sandbox, "latency_throughput --set target=a.out:fizz_buzz --set call=5 -- ./a.out 10");
    assert!(number(&rows[0]["latency"]) > 0.0, "{rows:?}");
    let too_few =
        ["report", "latency_throughput", "--set=target=a.out:fizz_buzz", "--set=call=5", "--", "./a.out", "2"];
    assert_eq!(sandbox.perfql(&too_few).status, Some(1));
}

#[test]
fn a_program_that_a_report_cannot_take_is_bad_usage() {
    let sandbox = Sandbox::new();
    for (words, message) in [
        ("machine -- true", "runs no program"),
        ("compare -- true", "also needs --set old_command="),
        ("stat --set command=ls -- true", "not both"),
        ("hotspots --set data=x.data -- true", "either data or command"),
        ("hotspots --set pid=1 -- true", "either command or pid"),
    ] {
        let ran = sandbox.perfql(&Vec::from_iter(["report"].into_iter().chain(words.split(' '))));
        assert!(ran.status == Some(2) && ran.stderr.contains(message), "{words}: {ran:?}");
    }
    let ran = sandbox.perfql(&["--no-run", "report", "overview", "--", "touch", "ran"]);
    assert!(ran.status == Some(1) && !sandbox.path("ran").exists(), "{ran:?}");
}

#[cfg(target_arch = "x86_64")]
#[test]
fn annotate_opens_at_the_hot_block_and_its_folds_keep_their_samples() {
    let Some(sandbox) = with_programs() else { return };
    sandbox.rows("SELECT count(*) FROM sampling('./spin both 0.3', save => 'perf.data')");
    let whole = report(&sandbox, "annotate --set target=spin:hot");
    let folded = report(&sandbox, "annotate --set functions=1 --set fold=true");
    assert!(whole.is_sorted_by_key(|row| row["address"].as_u64()), "{whole:#?}");
    let samples = |rows: &[Value]| rows.iter().map(|row| number(&row["samples"])).sum::<f64>();
    assert_eq!(samples(&folded), samples(&whole));
    sandbox.rows("COPY (FROM 'perf.data') TO 'x.parquet'");
    assert_eq!(report(&sandbox, "annotate --set target=spin:hot --set data=x.parquet"), whole);
    let is_fold = |row: &Value| row["assembly"].as_str().unwrap().ends_with(" cold");
    let hot_block = &folded[..folded.iter().position(is_fold).unwrap()];
    assert!(samples(hot_block) > 0.9 * samples(&whole) && folded.len() < whole.len(), "{folded:#?}");

    let listed = sandbox.rows("SELECT index, samples FROM analyze(recording => (FROM 'perf.data' WHERE symbol = 'hot'), max_instructions => 1)");
    assert_eq!(samples(&listed), samples(&whole));
    assert_eq!([&listed[0]["index"], &listed.last().unwrap()["index"]], [0, whole.len() - 1]);

    sandbox.fails("FROM analyze()", &["give a target"]);
    sandbox.fails("FROM analyze('spin:hot', recording => 'perf.data', top => 3)", &["leave one of the two out"]);
}

#[test]
fn ctrl_c_ends_the_run_of_a_report_but_cancels_a_comparison() {
    let Some(sandbox) = with_programs() else { return };
    sandbox.write("run", "./spin both 0.2; echo $$ > pid; exec ./spin both 600");
    let interrupted = |arguments: &[&str]| {
        let mut command = sandbox.command(PERFQL);
        command.args(["--format", "csv", "report"]).args(arguments).args(["--", "sh", "run"]);
        let perfql = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        wait_until(|| sandbox.path("pid").metadata().is_ok_and(|file| file.len() > 0));
        kill(Pid::from_raw(perfql.id() as i32), Signal::SIGINT).unwrap();
        let ended = perfql.wait_with_output().unwrap();
        assert!(!Path::new(&format!("/proc/{}", sandbox.sh("cat pid; rm pid").trim())).exists());
        (ended.status.success(), String::from_utf8(ended.stdout).unwrap())
    };
    for (name, expected) in [("hotspots", "hot,"), ("overview", "hot,"), ("waits", "spin,")] {
        let (has_succeeded, results) = interrupted(&[name]);
        assert!(has_succeeded && results.contains(expected), "{name}: {results}");
    }
    if cfg!(target_arch = "x86_64") {
        let mut command = sandbox.command(PERFQL);
        command.args([
            "--format",
            "csv",
            "report",
            "allocations",
            "--",
            "sh",
            "-c",
            "echo $$ > own; while :; do :; done",
        ]);
        let perfql = command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
        wait_until(|| sandbox.path("own").exists());
        kill(Pid::from_raw(perfql.id() as i32), Signal::SIGINT).unwrap();
        let ended = perfql.wait_with_output().unwrap();
        assert!(ended.status.success() && String::from_utf8_lossy(&ended.stdout).contains("leaked_bytes"));
    }
    assert_eq!(interrupted(&["diff", "--set", "old_command=./spin both 0.1"]), (false, String::new()));
}

#[test]
#[cfg(target_arch = "x86_64")]
fn annotate_shows_one_event() {
    let Some(sandbox) = with_programs() else { return };
    let events = "['cpu-clock:u', 'page-faults/period=1/u']";
    sandbox.rows(&format!("SELECT count(*) FROM sampling('./touch 3000', events => {events}, save => 'perf.data')"));
    for row in sandbox.rows("SELECT event, count(*) AS n FROM 'perf.data' WHERE dso = 'touch' GROUP BY event") {
        let listing =
            report(&sandbox, &format!("annotate --set target=touch --set event={}", row["event"].as_str().unwrap()));
        assert_eq!(listing.iter().filter_map(|line| line["samples"].as_f64()).sum::<f64>(), number(&row["n"]));
    }
    let commonest = sandbox.value("SELECT event FROM 'perf.data' GROUP BY event ORDER BY count(*) DESC LIMIT 1");
    assert!(report(&sandbox, "annotate").iter().all(|line| line["event"] == commonest));
    sandbox.perfql(&["report", "annotate", "--set", "event=cycles"]).says("no samples of cycles");
}

#[test]
fn the_sql_on_a_page_has_its_values_and_reads_what_was_saved() {
    let Some(sandbox) = with_programs() else { return };
    let arguments = ["--format", "html", "report", "overview", "--set", "save=x.data", "--", "./spin", "both", "0.1"];
    let page = sandbox.perfql(&arguments).stdout;
    assert!(page.contains("wall_clock =&gt; true") && page.contains("x.data"));
    assert!(!["sampling(", "$rows", "$command"].iter().any(|text| page.contains(text)));
}
