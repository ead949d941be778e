//! Which build a sample is named from, when its path has had several.

use serde_json::json;

use super::CLOCK;
use crate::support::recording::{RECORD, with_perf, with_programs};
use crate::support::{PERFQL, Sandbox};

/// A new file takes the path, or the old one is written over.
const DEPLOYS: [&str; 2] = ["cp second new; mv new app", "cp -p second app"];
const NO_BUILD_ID: &str = "-Wl,--build-id=none";

fn build_two(sandbox: &Sandbox, flags: &str) {
    sandbox.build_spinner("first", "old_work", flags);
    sandbox.build_spinner("second", "new_work", flags);
}

#[test]
fn sampling_names_each_build_that_ran_at_one_path_and_keeps_them() {
    let Some(sandbox) = with_programs() else { return };
    for flags in ["", NO_BUILD_ID] {
        build_two(&sandbox, flags);
        for deploy in DEPLOYS {
            sandbox.sh("rm -rf .debug; cp first app");
            let call =
                format!("sampling('sh', args => ['-c', './app 0.3; {deploy}; ./app 0.3'], {CLOCK}, save => 'x.data')");
            assert_eq!(sandbox.symbols_by_process(&call), ["old_work", "new_work"], "{flags} {deploy}");
            sandbox.sh("rm app");
            assert_eq!(sandbox.symbols_by_process("'x.data'"), ["old_work", "new_work"], "{flags} {deploy}");
        }
    }
}

#[test]
fn perfs_list_of_build_ids_does_not_name_a_build_that_was_replaced_meanwhile() {
    let Some(sandbox) = with_perf() else { return };
    build_two(&sandbox, "");
    for deploy in DEPLOYS {
        for (script, expected) in [("./app; DEPLOY; ./app", &["NULL", "new_work"][..]), ("./app; DEPLOY", &["NULL"])] {
            sandbox.sh("cp first app");
            sandbox.record("", &format!("sh -c '{}'", script.replace("DEPLOY", deploy)));
            sandbox.sh("cp perf.data copy.data");
            assert_eq!(sandbox.symbols_by_process("'perf.data'"), expected, "{script} {deploy}");
            assert_eq!(sandbox.symbols_by_process("'copy.data'"), expected, "{script} {deploy}");
            sandbox.run("SELECT count(symbol) FROM 'perf.data'").says("perf record --buildid-mmap");
        }
    }
    sandbox.sh("cp first app");
    sandbox.record("--buildid-mmap", &format!("sh -c './app; {}; ./app'", DEPLOYS[0]));
    sandbox.sh("mkdir old; cp first old/app");
    assert_eq!(sandbox.symbols_by_process("samples('perf.data', symfs => 'old')"), ["old_work", "new_work"]);
}

/// The links change the inodes of the binaries, as writing over them would.
#[test]
fn the_hard_links_of_perfs_cache_are_no_rebuild_and_hide_none() {
    let Some(sandbox) = with_perf() else { return };
    build_two(&sandbox, "");
    let record = |script: &str| {
        sandbox.sh(&format!(
            "perf --buildid-dir $PWD/.debug record -q -o perf.data -e cpu-clock:u sh -c '{script}'; cp perf.data copy.data"
        ))
    };
    sandbox.sh("cp first app");
    sandbox.record("-z -o no-ids.data", "./app");
    record("./app");
    for recording in ["'perf.data'", "'copy.data'", "'no-ids.data'"] {
        assert_eq!(sandbox.symbols_by_process(recording), ["old_work"], "{recording}");
    }
    sandbox.sh("sleep 0.05; touch -d yesterday second; cp -p second app");
    assert_eq!(sandbox.symbols_by_process("'no-ids.data'"), ["NULL"]);
    for deploy in ["cp second app", "mv second app"] {
        sandbox.sh("rm -r app .debug; cp first app");
        record(&format!("./app; {deploy}"));
        assert_eq!(sandbox.symbols_by_process("samples(['perf.data', 'copy.data'])"), ["NULL"], "{deploy}");
    }
}

#[test]
fn the_same_build_in_a_new_file_still_names_a_recording() {
    let Some(sandbox) = with_perf() else { return };
    sandbox.build_spinner("app", "work", "");
    sandbox.record("", "./app");
    sandbox.sh("cp app new; mv new app; cp perf.data copy.data");
    assert_eq!(sandbox.symbols_by_process("samples(['perf.data', 'copy.data']) WHERE dso = 'app'"), ["work"]);
    assert!(!sandbox.symbol_counts("samples(['perf.data', 'copy.data']) WHERE dso = 'app'").contains_key("NULL"));
}

#[test]
fn a_copy_of_a_recording_without_build_ids_takes_no_names_from_a_later_build() {
    let Some(sandbox) = with_perf() else { return };
    build_two(&sandbox, "");
    // A new file often gets the inode of the one that was just deleted.
    for deploy in DEPLOYS.into_iter().chain(["rm app; cp -p second app"]) {
        for options in ["-z", "-o - > perf.data", "-z -k mono"] {
            sandbox.sh(&format!("cp first app; {RECORD} -e cpu-clock:u {options} ./app; cp perf.data copy.data"));
            assert_eq!(sandbox.symbols_by_process("'copy.data'"), ["old_work"], "{options}");
            sandbox.sh(&format!("{deploy}; cp perf.data copy.data"));
            let ran = sandbox.run("SELECT count(symbol) AS n FROM 'copy.data' WHERE dso = 'app'");
            assert_eq!(ran.says("has changed since it was recorded").rows(), [json!({"n": 0})], "{deploy} {options}");
        }
    }
}

#[test]
fn a_saved_recording_keeps_its_names_and_lines_for_perf_and_for_diff() {
    let Some(sandbox) = with_perf() else { return };
    let split = "objcopy --only-keep-debug app app.debug; objcopy -S --add-gnu-debuglink=app.debug app";
    for (flags, file) in [("-DBEFORE", "before.data"), ("-O2", "after.data")] {
        sandbox.build_spinner("app", "work", flags);
        // The binaries are kept even though the query asks for no name.
        sandbox.sh(split);
        sandbox.rows(&format!("SELECT count(*) FROM sampling('./app', {CLOCK}, save => '{file}')"));
    }
    sandbox.sh("rm app app.debug");
    let ran = sandbox.run("FROM diff('before.data', 'after.data') WHERE symbol = 'work'");
    assert!(ran.stderr.is_empty() && ran.rows()[0]["before"].as_f64() > Some(5e7), "{ran:?}");
    assert!(sandbox.commonest("source_file", "'before.data'").as_str().unwrap().ends_with("spinner.c"));
    assert!(sandbox.sh("perf --buildid-dir .debug script -i before.data -F ip,sym").contains(" work\n"));
    assert_eq!(sandbox.sh("find .debug -type f -perm /077"), "", "copies are for their owner alone");
}

#[test]
fn a_cache_that_cannot_be_written_costs_only_the_copies() {
    let Some(sandbox) = with_programs() else { return };
    let sql = format!("SELECT count(*) FROM sampling('./spin warm 0.05', {CLOCK}, save => 'x.data')");
    let said = sandbox.sh(&format!("PERF_BUILDID_DIR=spin/cache {PERFQL} -c \"{sql}\" 2>&1"));
    assert!(said.contains("cannot copy them into perf's cache at spin/cache"), "{said}");
    assert_eq!(sandbox.commonest("symbol", "'x.data'"), "warm");
}
