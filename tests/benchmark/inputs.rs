//! `data`, `inputs`, `setup`, `teardown` and `restore`.

use serde_json::json;

use super::{FEW, instructions, number, succeeds, with_targets};

const ALL: &str = "arg0: -5, rsi: 'text', arg2: X'0102', arg3: 0, r8: 0, r9: 6, arg6: 7, xmm0: 1.5, xmm1: 2.5::float, level: 9, title: 'name'";

#[test]
fn every_kind_of_input_arrives() {
    let sandbox = with_targets();
    let call = format!("benchmark('t:takes_all', data => {{{ALL}, '0x42000000000': 123}}, {FEW})");
    let data = json!({
        "rdi": -5, "rsi": "text", "rdx": "0102", "rcx": 0, "r8": 0, "r9": 6, "arg0": -5, "arg2": "0102", "arg3": 0, "arg6": 7,
        "xmm0": 1.5, "xmm1": 2.5, "level": 9, "title": "name", "0x42000000000": 123,
    });
    assert_eq!(sandbox.row(&format!("SELECT data FROM {call} LIMIT 1"))["data"], data);
    sandbox.rows(&format!("SELECT count(*) FROM {}", call.replace("latency", "throughput")));
    sandbox.fails(&format!("FROM benchmark('t:takes_all', data => {{{ALL}, 0x42000000000: 124}})"), &["SIGABRT"]);
}

#[test]
fn the_machine_starts_as_documented() {
    let sandbox = with_targets();
    succeeds(&sandbox, "'t:checks_start'");
    succeeds(&sandbox, "'t:extended'");
    succeeds(&sandbox, "'or rax, r15; jnz 1f; cvttsd2si ebx, xmm7; cmp ebx, 1; je 2f; 1: ud2; 2:'");
}

#[test]
fn data_sweeps_and_inputs_mix() {
    let sandbox = with_targets();
    assert_eq!(instructions(&sandbox, "'t:count_down', data => {arg0: [1, 10]}"), [3.0, 21.0]);
    assert_eq!(instructions(&sandbox, "'t:count_down', data => [{rdi: 2, rsi: 1}, {rdi: 3, rsi: 0}]"), [5.0, 7.0]);
    let both_orders =
        "'t:count_down', inputs => {edi: [1, 1, 10]}, config => {branch: ['predictable', 'unpredictable']}";
    assert_eq!(instructions(&sandbox, both_orders), [9.0, 9.0]);
    assert_eq!(
        sandbox.row(&format!("SELECT DISTINCT inputs FROM benchmark({both_orders}, {FEW})"))["inputs"],
        "{edi: [1, 1, 10]}"
    );
}

#[test]
fn a_pool_reaches_memory_and_the_stack_in_every_call() {
    let sandbox = with_targets();
    let agree = "'mov rax, 0x42000000000; cmp rdi, [rax]; jne 1f; cmp rdi, [rsp]; jne 1f; cvttsd2si rax, xmm2; cmp rax, rdi; je 2f; 1: ud2; 2:'";
    let pool = [1, 2, 3].map(|n| format!("{{rdi: {n}, arg6: {n}, xmm2: {n}, '0x42000000000': {n}}}")).join(", ");
    for more in ["config => {branch: 'unpredictable'}", "config => {backend: 'unroll'}", "operations => 1"] {
        let sql = format!(
            "SELECT count(*) AS n FROM benchmark({agree}, inputs => [{pool}], samples => 4, runs => 1, {more})"
        );
        assert_eq!(sandbox.row(&sql)["n"], 8);
    }
}

#[test]
fn with_no_inputs_the_explored_paths_are_the_pool() {
    let sandbox = with_targets();
    let row = sandbox.row(&format!("SELECT inputs, data.rdi FROM benchmark('t:second_key', {FEW}) LIMIT 1"));
    assert!(row["inputs"].as_str().unwrap().matches("rdi").count() == 2 && row["rdi"].is_null(), "{row}");
    sandbox.fails(&format!("FROM benchmark('t:consumes', {FEW})"), &["needs real inputs", "data => {arg0"]);
}

#[test]
fn setup_and_teardown_surround_the_target_and_are_not_counted() {
    let sandbox = with_targets();
    succeeds(&sandbox, "'t:holds', setup => 'give', teardown => 't:take'");
    assert_eq!(instructions(&sandbox, "'t:count_down', setup => 'mov edi, 4', teardown => 'nop'"), [9.0]);
    let faults = format!(
        "SELECT max(page_faults) AS n FROM benchmark('t:empty', setup => 'touches_pages', data => {{arg0: 9}}, events => 'page-faults', {FEW})"
    );
    assert_eq!(number(&sandbox.row(&faults)["n"]), 0.0);
    sandbox.fails("FROM benchmark('t:empty', setup => 'crashes', data => {})", &["setup crashed with SIGSEGV"]);
    sandbox.fails("FROM benchmark('t:empty', setup => 'giv')", &["setup", "Nearest names: give"]);
}

#[test]
fn restore_puts_back_inputs_and_globals() {
    let sandbox = with_targets();
    succeeds(&sandbox, "'t:consumes', data => {arg0: 'a'}, restore => true");
    succeeds(&sandbox, "'t:uses_libc', restore => true");
    let ran = sandbox.run("FROM benchmark('t:consumes', data => {arg0: 'a'})");
    assert!(ran.stderr.contains("restore => true") && ran.stderr.contains("SIGABRT"), "{}", ran.stderr);
}

#[test]
fn an_input_that_cannot_be_given_is_refused_with_the_reason() {
    let sandbox = with_targets();
    sandbox.sh("cc -O2 -no-pie -I$LIB $FIXTURES/targets.c -o fixed");
    for (data, reason) in [
        ("rsp: 1", "the stack must be real"),
        ("0x400010: 1", "the program owns it"),
        ("levl: 1", "Nearest names: level"),
        ("constant: 1", "it is a constant"),
        ("level: 5000000000", "has 4 bytes"),
        ("edi: 5000000000", "does not fit"),
        ("arg0: 1.5", "xmm0"),
        ("arg0: 1, rdi: 2", "the same input"),
        ("arg0: [1, 'a']", "one type"),
        ("arg0: []", "empty list"),
    ] {
        sandbox.fails(&format!("FROM benchmark('fixed:empty', data => {{{data}}})"), &[reason]);
    }
}
