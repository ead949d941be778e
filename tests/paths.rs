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

/// Runs each complete path's inputs, checks that they take that path, and gives each function's results.
fn replay(sandbox: &Sandbox, functions: &[&str]) -> BTreeMap<String, BTreeSet<i64>> {
    let query = |name: &&str| format!("FROM paths('a.out:{name}', max_paths => 24) WHERE complete;");
    let (paths, mut input) = (sandbox.rows(&functions.iter().map(query).collect::<String>()), String::new());
    for path in &paths {
        let reads: Vec<&Value> =
            path["memory"].as_array().unwrap().iter().filter(|cell| cell["access"] == "read").collect();
        let arguments =
            ["rdi", "rsi", "rdx", "rcx", "r8", "r9"].map(|name| path["data"][name].as_i64().unwrap_or(-99).to_string());
        write!(input, "{} {} {}", path["addresses"][0], arguments.join(" "), reads.len()).unwrap();
        reads.iter().for_each(|cell| write!(input, " {} {} {}", cell["address"], cell["size"], cell["value"]).unwrap());
        input.push('\n');
    }
    sandbox.write("inputs", input);
    let (output, mut results) = (sandbox.sh("./a.out < inputs"), BTreeMap::<String, BTreeSet<i64>>::new());
    assert_eq!(output.lines().count(), paths.len());
    for (path, line) in paths.iter().zip(output.lines()) {
        let numbers: Vec<i64> = line.split(' ').map(|number| number.parse().unwrap()).collect();
        assert_eq!(path["addresses"], json!(numbers[1..]), "{path}");
        results.entry(path["name"].as_str().unwrap().into()).or_default().insert(numbers[0]);
    }
    results
}

#[test]
fn inputs_take_their_paths_and_reach_every_outcome() {
    let outcomes: [(&str, &[i64]); 11] = [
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
        ("fizz_buzz_text", &[]),
    ];
    for flags in ["gcc -O0 -fstack-protector-all", "gcc -O2 -no-pie -fno-pie", "gcc -Os", "clang -O0", "clang -O2"] {
        if flags.starts_with("clang") && !has_program("clang") {
            continue;
        }
        let results = replay(&build(flags), &outcomes.map(|(name, _)| name));
        assert_eq!(results["fizz_buzz_text"].len(), 4, "{flags}");
        for (name, expected) in &outcomes[..10] {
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
    assert_eq!(reasons("uses_floats"), json!(["instruction cvtsi2sd", null]));
    assert_eq!(reasons("never_ends"), json!(["instruction bound"]));
    let looping = sandbox.run("SELECT count(*) AS n FROM paths('a.out:sum_list', max_paths => 5)");
    assert_eq!(looping.rows(), [json!({"n": 5})]);
    assert!(looping.stderr.contains("may have more paths"), "{}", looping.stderr);
}

#[test]
fn data_setup_and_teardown_shape_the_paths() {
    let sandbox = build("gcc -O0");
    let column = |expression: &str, call: &str| {
        sandbox.row(&format!("SELECT array_agg({expression}) AS all FROM paths({call})"))["all"].clone()
    };
    assert_eq!(column("data.rdi", "'a.out:fizz_buzz', data => {arg0: [30, -9]}"), json!([30, -9]));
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
