//! `paths`, checked by running the inputs that it finds.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;

use serde_json::json;

use crate::support::{Sandbox, Value, has_program};

pub fn build(flags: &str) -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.sh(&format!("{flags} -g -w $FIXTURES/explored.c $FIXTURES/replay.c -o a.out"));
    sandbox
}

/// Runs each path's inputs in a.out, or in a library of it. Gives the result, and whether they took that path.
fn replay(sandbox: &Sandbox, library: &str, paths: &[Value]) -> Vec<(i64, bool)> {
    let mut input = String::new();
    for path in paths {
        let is_input = |cell: &&Value| cell["access"] == "read" && !cell["value"].is_null();
        let reads: Vec<&Value> = path["memory"].as_array().unwrap().iter().filter(is_input).collect();
        let arguments =
            ["rdi", "rsi", "rdx", "rcx", "r8", "r9"].map(|name| path["data"][name].as_i64().unwrap_or(-99).to_string());
        let float = |at| {
            let mut given = path["float_data"].as_array().unwrap().iter();
            given.find(|it| it["register"] == format!("xmm{at}")).map_or("-99".into(), |it| it["bits"].to_string())
        };
        let arguments = [arguments.to_vec(), (0..8).map(float).collect()].concat();
        write!(input, "{} {} {}", path["addresses"][0], arguments.join(" "), reads.len()).unwrap();
        reads.iter().for_each(|cell| write!(input, " {} {} {}", cell["address"], cell["size"], cell["value"]).unwrap());
        input.push('\n');
    }
    sandbox.write("inputs", input);
    let output = sandbox.sh(&format!("ulimit -c 0; LD_BIND_NOW=1 ./a.out {library} < inputs"));
    assert_eq!(output.lines().count(), paths.len());
    let outcome = |(path, line): (&Value, &str)| {
        let numbers: Vec<i64> = line.split(' ').map(|number| number.parse().unwrap()).collect();
        (numbers[0], path["addresses"] == json!(numbers[1..]))
    };
    paths.iter().zip(output.lines()).map(outcome).collect()
}

/// Checks that each path's inputs take it, and gives each function's results.
fn results(sandbox: &Sandbox, functions: &[&str]) -> BTreeMap<String, BTreeSet<i64>> {
    let query =
        |name: &&str| format!("FROM paths('a.out:{name}', max_paths => 24) WHERE complete OR name = 'command';");
    let paths = sandbox.rows(&functions.iter().map(query).collect::<String>());
    let mut results = BTreeMap::<String, BTreeSet<i64>>::new();
    for (path, (result, is_taken)) in paths.iter().zip(replay(sandbox, "", &paths)) {
        assert!(is_taken, "{path}");
        results.entry(path["name"].as_str().unwrap().into()).or_default().insert(result);
    }
    results
}

#[track_caller]
fn assert_all_are_taken(sandbox: &Sandbox, library: &str, paths: &[Value]) {
    let outcomes = paths.iter().zip(replay(sandbox, library, paths));
    let wrong: Vec<String> =
        outcomes.filter(|(_, (_, is_taken))| !is_taken).map(|(path, _)| path.to_string()).collect();
    assert!(wrong.is_empty(), "{} of {} paths are not taken:\n{}", wrong.len(), paths.len(), wrong.join("\n"));
}

#[test]
fn paths_through_the_thread_local_state_of_libc_are_taken() {
    let (sandbox, names) =
        (build("gcc -O1 -fPIC"), ["isalpha", "toupper", "strtol", "free", "pthread_getspecific", "uselocale"]);
    let query = |name| format!("FROM paths('libc.so.6:{name}', max_paths => 8) WHERE complete;");
    let paths = sandbox.rows(&names.map(query).concat());
    assert!(names.iter().all(|name| paths.iter().any(|path| path["name"] == *name)));
    assert_all_are_taken(&sandbox, "libc.so.6", &paths);
}

#[test]
#[ignore = "it takes a minute"]
fn complete_paths_of_whole_libraries_are_taken() {
    for library in ["libz.so.1", "libm.so.6", "libc.so.6"] {
        let sandbox = build(&format!("gcc -O1 -fPIC -Wl,--no-as-needed -l:{library}"));
        let paths = sandbox.rows(&format!("FROM paths('{library}', budget => '20ms', max_paths => 24) WHERE complete"));
        assert_all_are_taken(&sandbox, library, &paths);
        eprintln!("{library}: all {} paths are taken", paths.len());
    }
}

#[test]
fn inputs_take_their_paths_and_reach_every_outcome() {
    let outcomes: [(&str, &[i64]); 16] = [
        ("fizz_buzz", &[0, 1, 2, 3]),
        ("hash_matches", &[0, 42]),
        ("two_arguments", &[0, 1, 2, 3]),
        ("dispatch", &[-8, -1, 5, 7, 8, 76, 101]),
        ("classify", &[0, 20, 30]),
        ("settle", &[0, 1, 2]),
        ("is_secret", &[0, 1]),
        ("calls", &[0, 7]),
        ("by_level", &[-1, 1]),
        ("sum_list", &[0]),
        ("by_thread", &[0, 1, 2]),
        ("uses_floats", &[0, 11, 22]),
        ("region_of", &[0, 1, 2]),
        ("steps", &[0, 1, 2]),
        ("command", &[0, 1, 2, 3]),
        ("fizz_buzz_text", &[]),
    ];
    for flags in ["gcc -O0 -fstack-protector-all", "gcc -O2 -no-pie -fno-pie", "gcc -Os", "clang -O0", "clang -O2"] {
        if flags.starts_with("clang") && !has_program("clang") {
            continue;
        }
        let results = results(&build(flags), &outcomes.map(|(name, _)| name));
        assert_eq!(results["fizz_buzz_text"].len(), 4, "{flags}");
        for (name, expected) in &outcomes[..15] {
            assert_eq!(Vec::from_iter(results[*name].iter().copied()), *expected, "{name} by {flags}");
        }
    }
}

#[test]
fn fizz_buzz_in_rust_has_four_small_inputs() {
    let sandbox = Sandbox::new();
    let body = "match (n % 3, n % 5) { (0, 0) => 3, (0, _) => 1, (_, 0) => 2, _ => 0 }";
    sandbox.write("f.rs", format!("#[unsafe(no_mangle)] pub extern \"C\" fn fizz_buzz(n: i32) -> i32 {{ {body} }}"));
    for level in [0, 2] {
        sandbox.sh(&format!("rustc --crate-type cdylib -C opt-level={level} f.rs"));
        let found = sandbox
            .row("SELECT array_agg(data.rdi ORDER BY data.rdi) AS n FROM paths('libf.so:fizz_buzz') WHERE complete AND data.rdi < 99");
        assert_eq!(found["n"], json!([1, 3, 5, 15]), "at opt-level {level}");
    }
}

#[test]
fn what_is_not_modelled_or_never_ends_is_incomplete_and_says_why() {
    let sandbox = build("gcc -O2");
    let reasons = |name: &str| {
        let rows = sandbox
            .rows(&format!("SELECT DISTINCT complete, reason, exhaustive FROM paths('a.out:{name}') ORDER BY 1"));
        assert!(rows.iter().all(|row| row["complete"] == row["reason"].is_null() && row["exhaustive"] == false));
        Value::from_iter(rows.iter().map(|row| row["reason"].clone()))
    };
    assert_eq!(reasons("uses_library"), json!(["call to strlen", null]));
    assert_eq!(reasons("uses_x87"), json!(["instruction fild", null]));
    let reason = |code: &str| sandbox.row(&format!("SELECT max(reason) AS it FROM paths('{code}')"))["it"].clone();
    assert_eq!(reason("mov al, [rdi]; mov esi, -1; mov al, [rdi + rsi]"), "index out of bounds");
    assert_eq!(reason("cmp rdi, [rsp]; jne 1f; nop; 1: nop"), "input that depends on where the program is loaded");
    assert_eq!(reasons("never_ends"), json!(["instruction bound"]));
    let looping = sandbox.run("SELECT count(*) AS n FROM paths('a.out:sum_list', max_paths => 5)");
    assert_eq!(looping.rows(), [json!({"n": 5})]);
    assert!(looping.stderr.contains("may have more paths"), "{}", looping.stderr);
}

#[test]
fn benchmark_draws_floating_point_arguments_from_the_paths() {
    let sql = "SELECT DISTINCT inputs FROM benchmark('a.out:steps', mode => 'latency', samples => 4, runs => 1)";
    let inputs = build("gcc -O2").row(sql)["inputs"].to_string();
    assert!(inputs.contains("xmm0: 3.0") && inputs.contains("xmm1: -1.0"), "{inputs}");
}

#[test]
fn registers_take_values_as_they_do_in_benchmark() {
    let sandbox = Sandbox::new();
    for (data, into_rax, expected) in [
        ("edi: -1", "mov rax, rdi", u32::MAX.into()),
        ("rdi: -1", "mov rax, rdi", u64::MAX),
        ("xmm0: 2.0", "unpckhpd xmm0, xmm0; movq rax, xmm0", 2f64.to_bits()),
    ] {
        let code = format!("{into_rax}; movabs rcx, {expected:#x}; cmp rax, rcx; je 1f; fld1; ud2; 1: ret");
        sandbox.write("f.s", format!(".globl f; .type f, @function; f: {code}; .size f, . - f\n"));
        let row = sandbox.row(&format!("FROM paths('f.s:f', data => {{{data}}})"));
        assert_eq!(row["complete"], true, "{data}: {row}");
        sandbox.rows(&format!("FROM benchmark('f.s:f', data => {{{data}}}, samples => 3)"));
        assert_eq!(sandbox.row("FROM paths('f.s:f', data => {rdi: 1, xmm0: 1.0})")["complete"], false);
    }
}

#[test]
fn variables_take_values_as_they_do_in_benchmark() {
    let sandbox = Sandbox::new();
    sandbox.write(
        "v.c",
        "float gain; char *title; int level; int main() { return gain > 1 && title[1] == 'b' && level; }",
    );
    sandbox.sh("cc v.c");
    let row = sandbox.row("FROM paths('a.out:main', data => {gain: 1.5, title: 'ab', level: -1})");
    let values = Vec::from_iter(row["memory"].as_array().unwrap().iter().map(|cell| cell["value"].as_i64().unwrap()));
    assert!(
        row["complete"] == true && [1.5f32.to_bits().into(), b'b'.into(), -1].iter().all(|it| values.contains(it)),
        "{row}"
    );
    sandbox.fails("FROM paths('a.out:main', data => {level: 4294967296})", &["has 4 bytes"]);
}

#[test]
fn an_inlined_region_is_listed_in_each_function_and_explored_from_its_own() {
    let sandbox = Sandbox::new();
    sandbox.write(
        "r.c",
        r#"#include "perf/perf.h"
           long armed;
           void arm(void) { armed = 1; }
           long work(long a, long x) {
               if (x != 77 + armed) return a;
               PERF_LABEL(r_begin); __asm__ volatile("nop; nop"); PERF_LABEL(r_end);
               return 1;
           }
           __attribute__((flatten)) int main(int n, char **words) { return work(1, n); }"#,
    );
    sandbox.sh("cc -O2 -I$LIB r.c");
    let region = "'a.out:r_begin..r_end'";
    let listed = sandbox.row(&format!("SELECT array_agg(symbol ORDER BY symbol) AS all FROM analyze({region})"));
    assert_eq!(listed["all"], json!(["main", "main", "work", "work"]));
    assert_eq!(sandbox.row(&format!("SELECT data.rsi FROM paths({region}, setup => 'a.out:arm')"))["rsi"], 78);
    let timed =
        format!("benchmark({region}, setup => 'a.out:arm', inputs => 'explored', mode => 'latency', samples => 2)");
    let inputs = sandbox.row(&format!("SELECT DISTINCT inputs FROM {timed}"))["inputs"].to_string();
    assert!(inputs.contains("rsi: 78"), "{inputs}");
}

#[test]
fn data_setup_and_teardown_shape_the_paths() {
    let sandbox = build("gcc -O0");
    let column = |expression: &str, call: &str| {
        sandbox.row(&format!("SELECT array_agg({expression}) AS all FROM paths({call})"))["all"].clone()
    };
    assert_eq!(column("data.rdi", "'a.out:fizz_buzz', data => {arg0: [30, -9]}"), json!([30, -9]));
    assert_eq!(column("float_data[1].as_double", "'a.out:steps', data => {xmm1: 0.0}"), json!([0.0, 3.0]));
    assert_eq!(column("data.rsi", "'a.out:fizz_buzz', data => {rdi: 7}"), json!([null]));
    assert_eq!(column("data.rdi", "'a.out:fizz_buzz', setup => 'mov edi, 10'"), json!([10]));
    assert_eq!(column("memory[3].value", "'a.out:is_secret', data => {rdi: 'sXcret'}"), json!([b'X']));
    assert_eq!(column("memory[1].value", "'a.out:by_level'"), json!([0, 9]));
    assert_eq!(column("memory[1].value", "'a.out:by_level', setup => 'raise_level'"), json!([9]));
    assert_eq!(column("memory[1].value", "'a.out:by_level', data => {level: 4}"), json!([4]));
    assert_eq!(column("complete", "'a.out:twice', data => {rdi: 1}, teardown => 'rdtsc'"), json!([false]));
    assert_eq!(column("data.rdi", "'cmp edi, -5; jne 1f; nop; 1: nop'"), json!([1, -5]));
    sandbox.fails("FROM paths('a.out:calls', data => {rsp: 1})", &["rsp cannot be given"]);
    sandbox.fails("FROM paths('a.out:calls', data => {levle: 1})", &["levle", "variable"]);
    sandbox.fails("FROM paths('a.out:calls', setup => 'raise_levle')", &["raise_level"]);
}
