//! Code that a JIT compiler generates while it is sampled.

use super::CLOCK;
use crate::support::recording::{assert_near, with_perf, with_programs};
use crate::support::{Sandbox, has_program};

/// Four equal phases, each in a function that is compiled only then.
const PHASES: &str = "for (const phase of 'abcd') {
    const work = new Function(`return function phase_${phase}(n) { let x = 1; while (n--) x = (x * 3 + n) | 0; return x; }`)();
    for (const end = process.cpuUsage().user + 2e5; process.cpuUsage().user < end;) work(1e5);
}";

#[track_caller]
fn assert_equal_phases(sandbox: &Sandbox, samples: &str) {
    let counts = sandbox.symbol_counts(&format!("{samples} WHERE dso LIKE 'perf-%'"));
    let all: f64 = counts.values().sum();
    assert!(counts.get("NULL").is_none_or(|unnamed| *unnamed < 0.01 * all), "{counts:?}");
    for phase in ["phase_a", "phase_b", "phase_c", "phase_d"] {
        assert_near(
            counts.iter().filter(|(name, _)| name.contains(phase)).map(|(_, count)| count / all).sum(),
            0.25,
            0.4,
        );
    }
}

/// Removes the map that the recorded process left in /tmp.
fn remove_map(sandbox: &Sandbox, recording: &str) {
    _ = std::fs::remove_file(format!("/tmp/perf-{}.map", sandbox.commonest("pid", recording)));
}

#[test]
fn functions_that_are_compiled_late_have_names_live_and_saved() {
    let Some(sandbox) = with_programs().filter(|_| has_program("node")) else { return };
    sandbox.write("phases.js", PHASES);
    // The first writes a map line by line, and the second a jitdump through a large buffer.
    for flag in ["--perf-basic-prof", "--perf-prof"] {
        let call = format!("sampling('node {flag} phases.js', {CLOCK}, call_graph => 'fp', save => 'x.data')");
        let live = sandbox.rows(&format!("SELECT stack FROM {call} ORDER BY time, tid"));
        remove_map(&sandbox, "'x.data'");
        sandbox.sh("rm -f jit-*.dump");
        assert!(live == sandbox.rows("SELECT stack FROM 'x.data' ORDER BY time, tid"), "{flag}");
        assert_equal_phases(&sandbox, "'x.data'");
    }
}

#[test]
fn perfs_recording_needs_no_inject_to_use_a_jitdump() {
    let Some(sandbox) = with_perf().filter(|_| has_program("node")) else { return };
    sandbox.write("phases.js", PHASES);
    for clock in ["-k mono", ""] {
        sandbox.record(clock, "node --perf-prof phases.js");
        assert_equal_phases(&sandbox, "'perf.data'");
    }
}

#[test]
fn a_map_that_is_written_at_exit_names_the_live_rows() {
    let Some(sandbox) = with_programs().filter(|_| has_program("java")) else { return };
    sandbox.write(
        "Spin.java",
        "class Spin {
             static long churn(long x) { for (int i = 0; i < 100000; i++) x = x * x + i; return x; }
             public static void main(String[] a) { long x = 3; for (int i = 0; i < 4000; i++) x += churn(x); System.exit((int) x & 0); }
         }",
    );
    let java = "java -XX:+UnlockDiagnosticVMOptions -XX:+DumpPerfMapAtExit -XX:-Inline Spin.java";
    let live = sandbox.symbol_counts(&format!("sampling('{java}', {CLOCK}, save => 'x.data')"));
    remove_map(&sandbox, "'x.data'");
    assert!(live["long Spin.churn(long)"] > 500.0, "{live:?}");
    assert_eq!(live, sandbox.symbol_counts("'x.data'"));
}

#[test]
fn a_map_without_times_names_no_address_that_was_reused_and_another_processes_map_names_none() {
    let Some(sandbox) = with_perf() else { return };
    sandbox.record("", "./spin jit 0.1");
    let map = sandbox.commonest("file", "'perf.data'");
    let map = map.as_str().filter(|map| map.starts_with("/tmp/perf-")).unwrap();
    let named = || sandbox.run("SELECT count(symbol) AS n FROM 'perf.data' WHERE dso LIKE 'perf-%'");
    sandbox.sh(&format!("cp {map} first; sleep 0.1; touch {map}"));
    assert_eq!(named().says("no such map file of its process").rows()[0]["n"], 0);
    sandbox.sh(&format!("mkdir -p root/tmp; (cat first; sed 's/generated/later/' first) > root{map}"));
    let supplied =
        sandbox.run("SELECT count(symbol) AS n FROM samples('perf.data', symfs => 'root') WHERE dso LIKE 'perf-%'");
    assert_eq!(supplied.says("several functions were at one address").rows()[0]["n"], 0);
    sandbox.sh(&format!("cp first {map}; touch -d '5 seconds ago' {map}"));
    assert_eq!(named().says("no such map file of its process").rows()[0]["n"], 0);
    std::fs::remove_file(map).unwrap();
}
