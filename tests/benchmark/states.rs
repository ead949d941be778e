//! `config`. What each state costs is shown by benches/states.rs.

use serde_json::json;

use super::{FEW, instructions, succeeds, with_targets};
use crate::support::Sandbox;

#[test]
fn states_sweep_as_a_product_and_add_no_instruction() {
    let sandbox = with_targets();
    let config = "config => {dcache: ['hot', 'warm', 'COLD'], dtlb: 'cold', icache: 'cold', itlb: ['hot', 'cold']}";
    let rows = sandbox.rows(&format!(
        "SELECT DISTINCT config.dcache, config.itlb, operations FROM benchmark('t:load', {config}, {FEW}) ORDER BY ALL"
    ));
    assert_eq!(rows.len(), 6);
    assert_eq!(rows[0], json!({"dcache": "cold", "itlb": "cold", "operations": 1}));
    let cold = "config => {dcache: 'cold', icache: 'cold', itlb: 'cold'}";
    for (target, count) in [("t:chain2", 4.0), ("t:forty_begin..forty_end", 40.0), ("mov rax, [rdi]", 1.0)] {
        assert_eq!(instructions(&sandbox, &format!("'{target}', {cold}")), [count], "{target}");
    }
    for whole_memory in ["'t:uses_libc'", "'t:count_down', data => {arg0: 5000}", "'t:main'"] {
        succeeds(&sandbox, &format!("{whole_memory}, {cold}"));
    }
}

#[test]
fn code_is_aligned_as_asked_and_no_more() {
    let sandbox = with_targets();
    for alignment in [1, 16, 4096] {
        let given = format!("data => {{rdi: {alignment}}}, config => {{code: {alignment}}}");
        succeeds(&sandbox, &format!("'t:checks_alignment', {given}"));
    }
    sandbox.fails("FROM benchmark('t:checks_alignment', data => {rdi: 16}, config => {code: 32})", &["SIGILL"]);
    succeeds(&sandbox, "'t:has_switch', data => {rdi: 16}, config => {code: 8}");
}

#[test]
fn placement_applies_to_the_child_alone() {
    let sandbox = Sandbox::new();
    let cpu = sandbox.row("SELECT max(cpu) AS cpu FROM cpus() WHERE allowed")["cpu"].clone();
    // getcpu, then getpriority, which returns 20 minus the nice value.
    let checks = format!(
        "'mov eax, 309; lea rdi, [rsp - 8]; xor esi, esi; syscall; cmp dword ptr [rdi], {cpu}; jne 1f; \
         mov eax, 140; xor edi, edi; syscall; cmp eax, 1; je 2f; 1: ud2; 2:'"
    );
    let allowed = "SELECT count(*) AS n FROM cpus() WHERE allowed";
    let placed =
        format!("SELECT DISTINCT harness.cpu FROM benchmark({checks}, config => {{cpu: {cpu}, priority: 19}}, {FEW})");
    let rows = sandbox.rows(&format!("{allowed}; {placed}; {allowed}"));
    assert_eq!((&rows[1]["cpu"], &rows[0]), (&cpu, &rows[2]));
    sandbox.fails(
        &format!(
            "FROM benchmark({checks}, config => {{cpu: {cpu}, priority: 19}}, {FEW}) UNION ALL FROM benchmark({checks})"
        ),
        &["SIGILL"],
    );
}

#[test]
fn a_setting_that_cannot_be_applied_is_an_error() {
    let sandbox = Sandbox::new();
    for (config, reason) in [
        ("cpu: 60000", "may run only on"),
        ("numa: 999", "nodes with memory"),
        ("code: 48", "power of two"),
        ("dcache: 'tepid'", "'hot', 'warm', 'cool', 'cold'"),
        ("cache: 'hot'", "dcache, icache"),
        ("seed: range(100), priority: range(19)", "3800 series"),
    ] {
        sandbox.fails(&format!("FROM benchmark('nop', config => {{{config}}})"), &[reason]);
    }
}
