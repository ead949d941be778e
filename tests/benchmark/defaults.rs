//! What `benchmark` does unasked is right, or refused.

use std::sync::atomic::{AtomicBool, Ordering};

use super::{FEW, number, succeeds, with_objects};
use crate::support::{PERFQL, Sandbox, has_program};

const THREE_WAYS: [&str; 4] = ["needs real inputs", "call => 'all'", "data => {", "inputs => 'explored'"];

fn with_defaults() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.sh("cc -O2 -g -pthread $FIXTURES/defaults.c -o d");
    sandbox
}

#[test]
fn explored_inputs_are_used_unasked_only_where_they_cover_the_function() {
    let sandbox = with_defaults();
    sandbox.fails("FROM benchmark('d:sum_bytes')", &THREE_WAYS);
    sandbox.fails("FROM benchmark('libc.so.6:strlen')", &THREE_WAYS);
    sandbox.fails("FROM benchmark('d:naps')", &["decides how much work"]);
    sandbox.fails("FROM benchmark('d:sums_what_main_set')", &["the variable count"]);
    sandbox.fails("FROM benchmark('d:calls_what_main_set')", &["the variable hook"]);
    with_objects().fails("FROM benchmark('objects:sort_numbers')", &THREE_WAYS);
    let inputs = |arguments: &str| {
        let row = sandbox.row(&format!("SELECT DISTINCT inputs FROM benchmark({arguments}, {FEW})"));
        row["inputs"].as_str().unwrap().to_owned()
    };
    assert_eq!(inputs("'d:print_fizz_buzz'").matches("rdi").count(), 4);
    let asked_for = inputs("'d:sum_bytes', inputs => 'explored'");
    assert!(asked_for.contains("rsi"), "{asked_for}");
    // How far exploration gets does not depend on how quickly it runs.
    assert_eq!(while_every_cpu_is_busy(|| inputs("'d:sum_bytes', inputs => 'explored'")), asked_for);
}

#[test]
fn inputs_that_perfql_chose_cannot_change_a_file() {
    let sandbox = with_defaults();
    sandbox.write("precious", "kept");
    let ran = sandbox.run(&format!("SELECT DISTINCT inputs FROM benchmark('d:tidy', {FEW})"));
    assert!(ran.stderr.contains("are left out") && ran.stderr.contains("unlink"), "{ran:?}");
    let inputs = ran.rows()[0]["inputs"].to_string();
    assert!(!inputs.contains('7') && !inputs.contains('9'), "{inputs}");
    sandbox.fails("FROM benchmark('d:discards')", &["no usable input", "unlink"]);
    assert_eq!(sandbox.sh("cat precious"), "kept");
}

#[test]
fn data_that_leaves_out_an_argument_names_it() {
    let sandbox = with_defaults();
    sandbox.fails("FROM benchmark('d:sum_bytes', data => {arg0: 'text'})", &["leaves out arg1", "length", "size_t"]);
    succeeds(&sandbox, "'d:sum_bytes', data => {}");
    sandbox.write(
        "slices.rs",
        "#[unsafe(no_mangle)] #[inline(never)] pub fn digits(bytes: &[u8]) -> usize { bytes.iter().filter(|b| b.is_ascii_digit()).count() }
         #[unsafe(no_mangle)] #[inline(never)] pub fn shout(text: &str) -> String { text.to_uppercase() }
         fn main() { let word = std::env::args().next().unwrap(); println!(\"{}\", digits(shout(&word).as_bytes())); }",
    );
    sandbox.sh("rustc -O -g slices.rs");
    sandbox.fails(
        "FROM benchmark('slices:digits', data => {arg0: 'a1'})",
        &["leaves out arg1", "the length of `bytes`, of type `&[u8]`"],
    );
    sandbox.fails(
        "FROM benchmark('slices:shout', data => {arg0: 'text', arg1: 4})",
        &["leaves out arg2", "hidden pointer"],
    );
    succeeds(&sandbox, "'slices:shout', call => 1");
    if has_program("go") {
        let count = "package main\n\n//go:noinline\nfunc count(n int) (sum int) {\n\tfor i := 0; i < n; i++ {\n\t\tsum += i\n\t}\n\treturn\n}\n";
        sandbox.write("main.go", format!("{count}\nfunc main() {{ println(count(9)) }}\n"));
        sandbox.sh("GOCACHE=$PWD/cache go build -o program main.go");
        sandbox.fails("FROM benchmark('program:main.count', data => {arg0: 300})", &["leaves out rax", "Go passes"]);
    }
}

#[test]
fn a_targets_own_rare_slow_calls_count() {
    let sandbox = with_defaults();
    let ran = sandbox.run("FROM summary(benchmark('d:rarely_faults', events => 'page-faults', mode => 'throughput'))");
    assert!((number(&ran.rows()[0]["cost"]) - 0.1).abs() < 0.002, "{ran:?}");
    assert!(ran.stderr.contains(&format!("the rows cover {} calls", ran.rows()[0]["total_operations"])), "{ran:?}");
    let both = "['d:always_slow', 'd:rarely_slower'], events => 'cycles', mode => 'latency'";
    assert_eq!(sandbox.row(&format!("FROM compare(benchmark({both}))"))["verdict"], "higher");
}

#[test]
fn a_target_that_changes_its_input_gets_it_back_or_anew() {
    let sandbox = with_objects();
    for mode in ["latency", "throughput"] {
        for inputs in
            ["data => {arg0: 'zzzzyyyyxxxx', arg1: 3}", "data => {arg0: repeat('a', 400), arg1: 100}, setup => 'fill'"]
        {
            sandbox.rows(&format!(
                "FROM benchmark('objects:sort_unsorted', {inputs}, mode => '{mode}', samples => 4, runs => 1)"
            ));
        }
    }
    for restore in ["NULL", "true"] {
        sandbox.rows(&format!(
            "FROM benchmark('objects:note_fill', data => {{arg0: 'abcd'}}, setup => 'count_fill', restore => {restore},
                            stdout => 'given', mode => 'latency', samples => 2, runs => 1, iterations => 5)"
        ));
        let given = std::fs::read(sandbox.path("given")).unwrap();
        let given: Vec<u32> = given.as_chunks().0.iter().map(|bytes| u32::from_le_bytes(*bytes)).collect();
        assert!(given[given.len() - 10..].windows(2).all(|pair| pair[1] == pair[0] + 1), "{restore}: {given:?}");
    }
}

/// Runs `action` while this process spins on every CPU.
fn while_every_cpu_is_busy<T>(action: impl FnOnce() -> T) -> T {
    struct Stop<'a>(&'a AtomicBool);
    impl Drop for Stop<'_> {
        fn drop(&mut self) {
            self.0.store(true, Ordering::Relaxed);
        }
    }
    let is_done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        for _ in 0..2 * cpus() {
            scope.spawn(|| {
                while !is_done.load(Ordering::Relaxed) {
                    std::hint::black_box(())
                }
            });
        }
        let _stop = Stop(&is_done);
        action()
    })
}

fn cpus() -> usize {
    let allowed = nix::sched::sched_getaffinity(nix::unistd::Pid::this()).unwrap();
    (0..nix::sched::CpuSet::count()).filter(|cpu| allowed.is_set(*cpu).unwrap()).count()
}

/// The bounds are wide, since they tell only whether a whole thread, or the time of others, is counted.
#[test]
fn cpu_time_covers_a_targets_threads_and_not_other_programs() {
    let sandbox = with_defaults();
    let cost = |arguments: &str| {
        let sql = format!(
            "SELECT p50(cycles / operations) AS cycles, p50(task_clock / operations) AS time FROM benchmark({arguments}, events => 'cycles,task-clock', {FEW})"
        );
        let row = sandbox.row(&sql);
        assert!((20e6..45e6).contains(&number(&row["cycles"])) && number(&row["time"]) > 4e6, "{arguments}: {row}");
    };
    cost(&format!("'d:delegates', data => {{arg0: {}}}", cpus()));
    while_every_cpu_is_busy(|| cost("'d:spins', data => {}"));
}

#[test]
fn a_large_input_takes_memory_near_its_size() {
    const SIZE: u64 = 40 << 20;
    let sandbox = Sandbox::new();
    sandbox.sh(&format!("head -c {SIZE} /dev/zero | tr '\\0' a > large"));
    for value in [format!("repeat('a', {SIZE})"), "{file: 'large'}".into()] {
        sandbox.write("large.sql", format!("SELECT n FROM summary(benchmark('libc.so.6:strlen', data => {{arg0: {value}}}, mode => 'latency', samples => 60, runs => 1))"));
        let row = sandbox
            .row(&format!("SELECT max_rss, exit_code FROM counting('{PERFQL} large.sql', events => 'task-clock')"));
        assert!(row["exit_code"] == 0 && number(&row["max_rss"]) < 150e6 + 6.0 * SIZE as f64, "{value}: {row}");
    }
    let call = format!(
        "benchmark('libc.so.6:strlen', data => {{arg0: repeat('a', {SIZE})}}, mode => 'latency', samples => 60, runs => 1"
    );
    for statement in [format!("COPY (FROM {call})) TO 'x.parquet'"), format!("SELECT 1 FROM {call}, save => 'runs')")] {
        sandbox.fails(&statement, &["would take", "{file: 'PATH'}"]);
    }
}
