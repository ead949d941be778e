//! Suites: `'FILE:bench_*'`.

use serde_json::json;

use crate::support::Sandbox;

const SUITE: &str = r#"
#define CHAIN(count) ({ long x = 3; __asm__ volatile(".rept %c1\nimul %0, %0\n.endr" : "+r"(x) : "i"(count)); x; })
#if NEW
long bench_added(void) { return CHAIN(70); }
#endif
__attribute__((noipa)) static long helper(void) { return CHAIN(NEW ? 300 : 200); }
long bench_by_helper(void) { return helper() + 1; }
long bench_steady(void) { return CHAIN(200); }
long other(void) { return CHAIN(5); }
int main(void) { return 0; }"#;

fn with_suites() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.write("suite.c", SUITE);
    sandbox.sh("cc -O2 -DNEW=0 suite.c -o old; cc -O2 -DNEW=1 suite.c -o new");
    sandbox
}

#[test]
fn a_pattern_measures_each_function_that_matches() {
    let sandbox = with_suites();
    let rows = sandbox.rows("SELECT name, symbol FROM summary(benchmark('old:bench_*', mode => 'latency', events => 'cycles', samples => 10))");
    assert_eq!(rows, ["bench_by_helper", "bench_steady"].map(|name| json!({"name": name, "symbol": name})));
    sandbox.fails("FROM benchmark('old:test_*')", &["no function of old matches 'test_*'"]);
    sandbox.fails("FROM benchmark(['old:bench_*', 'new:other'])", &["suites or single targets"]);
    sandbox.fails("FROM benchmark(['old:oth*', 'new:bench_*'])", &["no function in common"]);
}

#[test]
fn two_suites_pair_by_name_and_a_changed_callee_is_changed_code() {
    let sandbox = with_suites();
    let ran = sandbox.run(
        "SELECT baseline, symbol, code_changed, verdict = 'higher' AS is_higher
         FROM compare(benchmark(['old:bench_*', 'new:bench_*'], mode => 'latency', events => 'cycles'), 'old')",
    );
    let row = |symbol, is_changed| json!({"baseline": format!("old:{symbol}"), "symbol": symbol, "code_changed": is_changed, "is_higher": is_changed});
    assert_eq!(
        ran.says("lacks them: bench_added of new").rows(),
        [row("bench_by_helper", true), row("bench_steady", false)]
    );
}

#[test]
fn code_that_reads_another_literal_is_not_called_unchanged() {
    let sandbox = Sandbox::new();
    sandbox.write("s.c", "long bench_text(void) { const char *volatile text = TEXT; return *text; } int main(void) {}");
    sandbox
        .sh(r#"cc -O2 -DTEXT='"ab"' s.c -o old; cc -O2 -DTEXT='"cd"' s.c -o new; cc -O2 -DTEXT='"\1\2"' s.c -o table"#);
    for (new, expected) in [("old", json!(false)), ("new", json!(true)), ("table", json!(null))] {
        let both = format!("benchmark(['old:bench_*', '{new}:bench_*'], mode => 'latency', events => 'cycles')");
        assert_eq!(sandbox.value(&format!("SELECT code_changed FROM compare({both})")), expected, "{new}");
    }
}

#[test]
fn a_suite_has_one_exit_status() {
    let sandbox = with_suites();
    let report = |old: &str, new: &str| sandbox.perfql(&["report", "regression", "--set", old, "--set", new]);
    let slower = report("old=old:bench_*", "new=new:bench_*");
    assert!(
        slower.status == Some(1) && slower.stderr.contains("bench_by_helper latency cycles went from"),
        "{slower:?}"
    );
    assert!(
        !slower.stderr.contains("bench_steady latency cycles went") && slower.stdout.contains("bench_steady"),
        "{slower:?}"
    );
}
