//! What counts as one function: namesakes, clones and inlined calls.

use serde_json::json;

use super::CLOCK;
use crate::support::recording::{assert_near, with_perf, with_programs};
use crate::support::{Sandbox, Value, has_program};

#[test]
fn two_functions_of_one_name_are_two_rows() {
    let Some(sandbox) = with_programs() else { return };
    for (file, function, rounds) in [("a", "step", 3), ("b", "step", 3), ("c", "hottest", 4)] {
        let work = format!(
            "static volatile long sink; for (unsigned long i = 0, x = sink; i < {rounds}00000; i++) sink = x = x * x + i;"
        );
        sandbox.write(
            &format!("{file}.c"),
            format!("static void {function}(void) {{ {work} }}\nvoid (*{file})(void) = {function};"),
        );
    }
    sandbox.write(
        "main.c",
        "extern void (*a)(void), (*b)(void), (*c)(void); int main() { for (int i = 0; i < 300; i++) a(), b(), c(); }",
    );
    sandbox.sh("cc -O1 -g -fno-omit-frame-pointer a.c b.c c.c main.c -o app");
    sandbox.rows(&format!("SELECT count(*) FROM sampling('./app', {CLOCK}, call_graph => 'fp', save => 'x.data')"));
    let rows =
        sandbox.rows("SELECT *, self / sum(self) OVER () AS share FROM functions('x.data') ORDER BY self DESC LIMIT 3");
    assert_eq!(rows.iter().map(|row| &row["symbol"]).collect::<Vec<_>>(), ["hottest", "step", "step"]);
    for step in &rows[1..] {
        assert_near(step["share"].as_f64().unwrap(), 0.3, 0.2);
        let located = sandbox.sh(&format!("nm -l app | grep -i '^0*{:x} t step'", step["address"].as_u64().unwrap()));
        assert!(located.contains(step["source_file"].as_str().unwrap()), "{step} {located}");
    }
    assert_ne!(rows[1]["source_file"], rows[2]["source_file"]);
    assert_eq!(sandbox.value("SELECT count(*) FROM call_tree('x.data') WHERE symbol = 'step' AND total > 2e7"), 2);
    sandbox.rows("COPY (FROM 'x.data') TO 'flame.svg'");
    assert!(sandbox.sh("cat flame.svg").matches("<title>step (").count() >= 2);
}

#[test]
fn a_clone_is_the_same_function_to_diff() {
    let Some(sandbox) = with_programs() else { return };
    sandbox.build_spinner("new", "render", "");
    sandbox.sh("objcopy --redefine-sym render=render.constprop.0 new old");
    let side = |program| format!("sampling('./{program}', {CLOCK})");
    let rows = sandbox.rows(&format!("FROM diff({}, {}) WHERE symbol LIKE 'render%'", side("old"), side("new")));
    assert!(rows.len() == 1 && rows[0]["symbol"] == "render", "{rows:?}");
    assert_near(rows[0]["after"].as_f64().unwrap(), rows[0]["before"].as_f64().unwrap(), 0.3);
}

#[test]
fn an_inlined_function_with_internal_linkage_has_the_name_of_its_symbol() {
    let Some(sandbox) = with_programs().filter(|_| has_program("c++")) else { return };
    sandbox.write(
        "app.cpp",
        "#include <cstddef>
         #define SPIN(k) long s = 1; for (long n = 30000000; n--;) s = s * s + k * n; return s;
         namespace {
         struct Parser { INLINE long run(const char *t) const { SPIN(*t) } };
         struct Writer { INLINE long run(const Parser &, std::size_t k) { SPIN(k) } };
         }
         namespace app { INLINE static long work(long k) { SPIN(k) } INLINE static long work(double k) { SPIN(3) } }
         int main(int c, char **v) {
           auto first = [](int k) INLINE_CALL { SPIN(k) };
           auto second = [](int k) INLINE_CALL { SPIN(k * 5) };
           return Parser().run(*v) + Writer().run(Parser(), c) + app::work(1L * c) + app::work(1.0) + first(c) + second(c) == 1;
         }",
    );
    let names = ["always_inline", "noipa"].map(|how| {
        sandbox.sh(&format!(
            "c++ -O2 -g -w -D'INLINE_CALL=__attribute__(({how}))' -D'INLINE=inline INLINE_CALL' app.cpp -o app"
        ));
        let functions = format!("functions(sampling('./app', {CLOCK}), inline => true)");
        sandbox.rows(&format!("SELECT symbol FROM {functions} WHERE self > 5e6 ORDER BY 1"))
    });
    assert_eq!((names[0].len(), &names[0]), (6, &names[1]));
}

/// A function's share of all samples with its callees, by `perf report --inline` and by `functions`.
fn total_percents(sandbox: &Sandbox, perfs_name: &str, name: &str) -> [f64; 2] {
    let report = format!("perf report --stdio --inline --children -g none --sort sym | grep -m1 '{perfs_name}'");
    let theirs = sandbox.sh(&report).split('%').next().unwrap().trim().parse().unwrap();
    let all = "SELECT symbol, 100 * total / sum(self) OVER () AS percent FROM functions('perf.data', inline => true)";
    [sandbox.number(&format!("SELECT percent FROM ({all}) WHERE symbol = '{name}'")), theirs]
}

#[test]
fn inlined_calls_have_the_shares_of_perf_report() {
    let Some(sandbox) = with_perf().filter(|_| has_program("c++") && has_program("rustc")) else { return };
    sandbox.sh("c++ -O2 -g $FIXTURES/inlined.cpp -o app");
    sandbox.record("-m 128 --call-graph dwarf,1024", "./app");
    for (perfs_name, name, share) in
        [("heavy", "heavy()", 75.0), ("light", "light()", 25.0), ("churn", "churn(unsigned long)", 99.0)]
    {
        let [ours, theirs] = total_percents(&sandbox, perfs_name, name);
        assert!((ours - theirs).abs() < 0.1, "{name}: {ours} against {theirs}");
        assert_near(ours, share, 0.2);
    }
    let report = |name, more: &[&str]| sandbox.perfql(&[&["report", name, "--format", "jsonl"], more].concat());
    let inline = ["--set", "inline=true"];
    assert_eq!(report("hotspots", &[]).rows()[0]["symbol"], "outer()");
    assert_eq!(report("hotspots", &inline).rows()[0]["symbol"], "churn(unsigned long)");
    assert_eq!(report("callers", &[&inline[..], &["--set", "function=churn"]].concat()).rows()[0]["caller"], "heavy()");
    report("callers", &["--set", "function=churn"]).says("--set inline=true");
    let flame = |more: &[&str]| sandbox.perfql(&[&["report", "flame"], more].concat()).stdout;
    assert!(flame(&inline).contains("heavy") && flame(&[]).contains("outer") && !flame(&[]).contains("heavy"));
    let path = sandbox
        .rows("SELECT symbol FROM call_tree('perf.data', inline => true) WHERE total > 1e8 ORDER BY id DESC LIMIT 3");
    assert_eq!(path, ["churn(unsigned long)", "heavy()", "outer()"].map(|name| json!({"symbol": name})));
    let changed = "SELECT symbol FROM diff('perf.data', (FROM 'perf.data' LIMIT 9), inline => true) LIMIT 1";
    assert_eq!(sandbox.value(changed), "churn(unsigned long)");

    sandbox.write(
        "app.rs",
        "#[inline(always)] fn churn(n: u64) { let mut x = 3u64; for _ in 0..n { x = std::hint::black_box(x.wrapping_mul(x)); } }
         #[inline(always)] fn heavy() { churn(3_000_000) }
         fn main() { for _ in 0..30 { heavy(); churn(1_000_000) } }",
    );
    sandbox.sh("rustc -O -g app.rs");
    sandbox.record("-m 128 --call-graph dwarf,1024", "./app");
    for name in ["heavy", "churn"] {
        let [ours, theirs] = total_percents(&sandbox, name, &format!("app::{name}"));
        assert!((ours - theirs).abs() < 0.1 && ours > 50.0, "{name}: {ours} against {theirs}");
    }
}

#[test]
fn split_and_shared_dwarf_have_their_inlined_calls() {
    let Some(sandbox) =
        with_programs().filter(|_| has_program("c++") && has_program("llvm-dwp-22") && has_program("dwz"))
    else {
        return;
    };
    let hottest = || -> Value {
        let frames = format!("sampling('./app', {CLOCK})");
        sandbox.commonest("stack_of(frames)[1:3] || [regexp_replace(frames[1].function_file, '.*/', '')]", &frames)
    };
    let expected = json!(["churn(unsigned long)", "heavy()", "outer()", "inlined.cpp"]);
    for version in [4, 5] {
        sandbox.sh(&format!("c++ -O2 -gdwarf-{version} -gsplit-dwarf -c $FIXTURES/inlined.cpp; c++ inlined.o -o app"));
        assert_eq!(hottest(), expected, "DWARF {version}");
        sandbox.sh("llvm-dwp-22 inlined.dwo -o app.dwp; rm inlined.dwo");
        assert_eq!(hottest(), expected, "a package of DWARF {version}");
        sandbox
            .sh(&format!("rm app.dwp; c++ -O1 -gdwarf-{version} -gsplit-dwarf -Dheavy=other -c $FIXTURES/inlined.cpp"));
        assert_eq!(hottest()[0], "outer()", "the unit of another build");
    }
    for build in [
        "c++ -O2 -g -flto $FIXTURES/inlined.cpp -o app",
        "c++ -O2 -g $FIXTURES/inlined.cpp -o app; cp app twin; dwz -m shared -M $PWD/shared app twin",
    ] {
        sandbox.sh(build);
        assert_eq!(hottest(), expected, "{build}");
    }
}
