//! Every kind of target.

use serde_json::json;

use super::{FEW, instructions, number, succeeds, with_targets};
use crate::support::{Sandbox, has_program};

#[test]
fn functions_run_after_constructors_in_every_kind_of_executable() {
    let sandbox = Sandbox::new();
    for flags in ["-pie -fPIE", "-no-pie", "-static", "-static-pie"] {
        sandbox.sh(&format!("cc -O2 {flags} -I$LIB $FIXTURES/targets.c -o t"));
        succeeds(&sandbox, "'t:uses_libc'");
        assert_eq!(instructions(&sandbox, "'t:chain17'"), [19.0], "{flags}");
    }
}

#[test]
fn a_stripped_program_that_may_not_be_executed_is_called_by_address() {
    let sandbox = with_targets();
    let address = sandbox.sh("nm t | awk '$3 == \"uses_libc\" { print $1 }'; strip t; chmod -x t; mv t 'é a:b'");
    succeeds(&sandbox, &format!("'é a:b:0x{}'", address.trim()));
    sandbox.fails("FROM benchmark('é a:b:uses_libc')", &["stripped"]);
}

#[test]
fn snippets_count_exactly_in_both_backends() {
    let sandbox = Sandbox::new();
    assert_eq!(instructions(&sandbox, "'imul rax, rax; nop', config => {backend: ['loop', 'unroll']}"), [2.0, 2.0]);
    assert_eq!(instructions(&sandbox, "'again: dec rcx; jnz again', data => {rcx: [3, 10]}"), [6.0, 20.0]);
    assert_eq!(instructions(&sandbox, "'rep stosb', data => {rcx: 100}"), [1.0]);
    for snippet in ["mov rax, fs:[0x28]", "mov rax, [rax]", "push rax", "std", "mov eax, 39; syscall"] {
        succeeds(&sandbox, &format!("'{snippet}'"));
    }
    let all = "rax rbx rcx rdx rsi rdi rbp r8 r9 r10 r11 r12 r13 r14 r15".split(' ').map(|r| format!("inc {r}"));
    assert_eq!(instructions(&sandbox, &format!("'{}'", all.collect::<Vec<_>>().join("; "))), [15.0]);
}

#[test]
fn a_function_may_clobber_what_it_should_keep() {
    succeeds(&with_targets(), "'t:careless'");
}

#[test]
fn libraries_objects_and_archives() {
    let sandbox = Sandbox::new();
    sandbox.sh("cc -O2 -fPIC -I$LIB -c $FIXTURES/targets.c -o t.o; cc -shared t.o -o libt.so
                echo 'int other(void) { return 1; }' | cc -x c -c - -o other.o; ar rc libt.a other.o t.o");
    for file in ["libt.so", "t.o", "libt.a"] {
        succeeds(&sandbox, &format!("'{file}:uses_libc'"));
        assert_eq!(instructions(&sandbox, &format!("'{file}:forty_begin..forty_end'")), [40.0], "{file}");
    }
    let row = sandbox.row(&format!("SELECT DISTINCT file FROM benchmark('t.o:chain2', {FEW})"));
    assert_eq!(row["file"], sandbox.path("t.o").to_str().unwrap());
}

#[test]
fn an_indirect_function_is_its_implementation_not_its_resolver() {
    let counts = instructions(&Sandbox::new(), "'libc.so.6:strlen', data => {rdi: ['a', repeat('a', 4000)]}");
    assert!(counts[1] > counts[0] + 50.0, "{counts:?}");
}

#[test]
fn assembly_files_in_either_syntax() {
    let sandbox = Sandbox::new();
    sandbox.write("att.s", ".globl f\nf: mov $3, %ecx\nr_begin: dec %ecx\njnz r_begin\nr_end: ret\n");
    sandbox.write("intel.s", "a_begin: imul rax, [rip + k]\nnop\na_end:\nb_begin: nop\nb_end:\n.data\nk: .quad 3\n");
    for (target, count) in [
        ("att.s:f", 8.0),
        ("att.s:r_begin..r_end", 6.0),
        ("intel.s:a_begin..a_end", 2.0),
        ("intel.s:b_begin..b_end", 1.0),
    ] {
        assert_eq!(instructions(&sandbox, &format!("'{target}'")), [count], "{target}");
    }
}

#[test]
fn cpp_and_rust_functions_by_their_readable_names() {
    let sandbox = Sandbox::new();
    sandbox.sh("c++ -O2 -I$LIB $FIXTURES/labelled.cpp -o cpp; rustc -O --edition 2021 $FIXTURES/labelled.rs -o rust");
    for target in [
        "cpp:shapes::Box::area",
        "cpp:area() const",
        "cpp:scale(double)",
        "cpp:_Z5scalel",
        "rust:labelled::mix",
        "rust:mix",
    ] {
        succeeds(&sandbox, &format!("'{target}'"));
    }
    sandbox.fails("FROM benchmark('cpp:scale')", &["ambiguous", "scale(long)", "scale(double)"]);
    for file in ["cpp", "rust"] {
        assert_eq!(instructions(&sandbox, &format!("'{file}:hot_begin..hot_end'")), [8.0], "{file}");
    }
}

#[test]
fn zig_regions() {
    if has_program("zig") {
        let sandbox = Sandbox::new();
        sandbox.sh(&crate::labels::zig_build("-OReleaseFast", "zig"));
        assert_eq!(instructions(&sandbox, "'zig:hot_begin..hot_end'"), [8.0]);
    }
}

#[test]
fn regions_count_only_themselves() {
    let sandbox = with_targets();
    for (region, data, count) in
        [("forty", "arg0: 1", 40.0), ("tiny", "arg0: 1", 1.0), ("loop", "arg0: 7", 14.0), ("cloned", "arg0: 1", 5.0)]
    {
        assert_eq!(
            instructions(&sandbox, &format!("'t:{region}_begin..{region}_end', data => {{{data}}}")),
            [count],
            "{region}"
        );
    }
    let by_exit = instructions(&sandbox, "'t:exits_begin..exits_end', data => {arg0: [1, 2]}");
    assert!(by_exit[0] < 10.0 && by_exit[1] > 10.0, "{by_exit:?}");
    sandbox.fails("FROM benchmark('t:exits_begin..exits_end', data => {arg0: 99})", &["never reached"]);
    sandbox.fails("FROM benchmark('t:forty_end..tiny_begin')", &["is empty"]);

    let bounds = sandbox.row("SELECT hex(address) || '..' || hex(address + size) AS r FROM symbols('t') WHERE name = 'forty_begin..forty_end'");
    assert_eq!(instructions(&sandbox, &format!("'t:{}'", bounds["r"].as_str().unwrap())), [40.0]);
}

#[test]
fn each_pass_through_a_region_is_an_operation() {
    let sandbox = Sandbox::new();
    for flags in ["-O2", "-O0", "-O2 -no-pie -fno-pie"] {
        sandbox.sh(&format!("cc {flags} -I$LIB $FIXTURES/targets.c -o t"));
        let passes = |region: &str| {
            sandbox.row(&format!("SELECT DISTINCT operations FROM benchmark('t:{region}_begin..{region}_end', data => {{arg0: 24}}, {FEW})"))
        };
        assert_eq!(
            [passes("switch"), passes("cloned")],
            [json!({"operations": 24}), json!({"operations": 3})],
            "{flags}"
        );
    }
}

#[test]
fn main_starts_fresh_with_its_arguments_even_when_stripped_or_exiting() {
    let sandbox = with_targets();
    sandbox.sh("cc -O2 -s -static -I$LIB $FIXTURES/targets.c -o stripped");
    for (target, args) in
        [("t:main", "['a b']"), ("stripped:main", "['a b', '0']"), ("t:in_main_begin..in_main_end", "['a b', '0']")]
    {
        let call = format!("benchmark('{target}', args => {args}, env => {{WORD: 'w'}}, stdout => 'out', {FEW})");
        let row = sandbox.row(&format!(
            "SELECT count(DISTINCT run) AS runs, max(operations) AS each, count(cycles) AS n FROM {call}"
        ));
        assert_eq!(row, json!({"runs": 4, "each": 1, "n": 4}), "{target}");
        let output = sandbox.sh("cat out");
        assert!(output.lines().count() >= 4 && output.lines().all(|line| line == "a b w"), "{target}: {output}");
    }
    assert_eq!(instructions(&sandbox, "'t:in_main_begin..in_main_end'"), [20.0]);
    assert!(sandbox.run(&format!("FROM benchmark('t:main', args => ['x', '3'], {FEW})")).stderr.contains("status 3"));
}

#[test]
fn the_main_of_installed_programs() {
    let sandbox = Sandbox::new();
    for program in ["ls", "tree", "gcc"].into_iter().filter(|program| has_program(program)) {
        let sql = format!(
            "SELECT min(duration_time) AS ns FROM benchmark('{program}:main', args => '--version', stdout => 'out', {FEW})"
        );
        assert!(number(&sandbox.row(&sql)["ns"]) > 0.0);
        assert!(sandbox.sh("cat out").contains(program), "{program}");
    }
}
