//! Times that probes, stops or coroutines would make wrong, and the start in large binaries.

use std::fmt::Write;
use std::sync::Arc;

use perfql_binary::patch::{Recorder, Tracked, rewrite};
use perfql_binary::{Elf, Image, LoadBias};
use serde_json::json;

use crate::support::Sandbox;

const TINY_CALLS: &str = r#"
    #include <unistd.h>
    __attribute__((noipa)) long tiny(long x) { return x + 1; }
    __attribute__((noipa)) long busy(long x) { for (int turn = 0; turn < 1000000; turn++) x = tiny(x); return x; }
    __attribute__((noipa)) long patient(long x) { usleep(50000); return tiny(x) + 1; }
    int main() { return busy(0) + patient(0) == 0; }"#;

#[test]
fn a_time_is_larger_than_its_uncertainty_or_null_and_counts_stay_exact() {
    let sandbox = Sandbox::new();
    sandbox.write("t.c", TINY_CALLS);
    sandbox.sh("cc -O2 t.c");
    let summary = |functions: &str| {
        sandbox.run(&format!(
            "SELECT calls, duration_time AS time, uncertainty.duration_time AS off FROM profile('./a.out', summary => true,
             functions => {functions}) WHERE name IN ('busy', 'patient', 'tiny') ORDER BY name"
        ))
    };
    let all = summary("'*'");
    let [busy, patient, tiny] = &all.rows()[..] else { panic!("{all:?}") };
    assert_eq!([&busy["calls"], &patient["calls"], &tiny["calls"]], [1, 1, 1_000_001]);
    // Two million probes of at least a few nanoseconds, against three.
    assert!(busy["off"].as_f64() > Some(1e6) && patient["off"].as_f64() < Some(1e4), "{all:?}");
    assert!(patient["time"].as_f64() >= Some(5e7) && tiny["time"].is_number(), "{all:?}");
    // A busy machine may add more than the uncertainty, since the time is that of the wall clock.
    match busy["time"].as_f64() {
        Some(time) => assert!(Some(time) >= busy["off"].as_f64(), "{all:?}"),
        None => assert!(all.stderr.contains("busy") && all.stderr.trim_end().ends_with(": tiny"), "{}", all.stderr),
    }

    let without = summary("'!tiny'");
    assert!(
        without.rows().len() == 2 && without.rows()[0]["time"].is_number() && without.stderr.is_empty(),
        "{without:?}"
    );
    sandbox.fails("FROM profile('./a.out', functions => ['tiny', '!tin*'])", &["also left out"]);
    sandbox.fails("FROM profile('./a.out', functions => '!tinny')", &["tiny"]);
}

const STOPS: &str = r#"
    #include <pthread.h>
    #include <signal.h>
    #include <unistd.h>
    static void on_signal(int number) {}
    static void *nothing(void *argument) { return 0; }
    __attribute__((noipa)) int signalled() { return raise(SIGUSR1) + 1; }
    __attribute__((noipa)) int sleepy() { raise(SIGUSR1); return usleep(5000) + 1; }
    __attribute__((noipa)) int spawning() { pthread_t it; return pthread_create(&it, 0, nothing, 0) + pthread_detach(it); }
    int main() {
        signal(SIGUSR1, on_signal);
        for (int turn = 0; turn < 40; turn++) signalled(), spawning(), sleepy();
    }"#;

#[test]
fn the_stops_for_signals_and_new_threads_are_not_given_as_a_calls_time() {
    let sandbox = Sandbox::new();
    sandbox.write("t.c", STOPS);
    sandbox.sh("cc -O2 -pthread t.c");
    let call = "profile('./a.out', functions => ['signalled', 'sleepy', 'spawning']";
    let ran = sandbox.run(&format!(
        "SELECT count(*) AS calls, count(duration_time) AS timed, min(duration_time) AS least FROM {call}) GROUP BY name ORDER BY name"
    ));
    let [signalled, sleepy, spawning] = &ran.rows()[..] else { panic!("{ran:?}") };
    assert!(sleepy["timed"] == 40 && sleepy["least"].as_f64() >= Some(5e6), "{ran:?}");
    // Only a call that a busy machine has delayed is longer than its uncertainty.
    for (row, uncertainty) in [(signalled, 100e3), (spawning, 500e3)] {
        assert!(row["calls"] == 40 && row["least"].as_f64().is_none_or(|least| least > uncertainty), "{ran:?}");
    }
    assert!(signalled["timed"] == 40 && spawning["timed"] == 40 || ran.stderr.contains("got a signal"), "{ran:?}");

    let row = sandbox.row(&format!(
        "SELECT uncertainty.duration_time AS off, context_switches AS switches
         FROM {call}, summary => true, events => 'duration_time,context-switches') WHERE name = 'sleepy'"
    ));
    assert!((4e6..16e6).contains(&row["off"].as_f64().unwrap()), "{row}");
    assert!(row["switches"].as_f64().is_none_or(|switches| switches == 0.0 || switches >= 40.0), "{row}");
}

const JUMPS_FROM_HANDLER: &str = r#"
    #include <setjmp.h>
    #include <signal.h>
    #include <unistd.h>
    static sigjmp_buf place;
    __attribute__((noipa)) void on_signal(int number) { siglongjmp(place, 1); }
    __attribute__((noipa)) int work() { return raise(SIGUSR1) + 1; }
    __attribute__((noipa)) int after() { return 1; }
    int main() {
        char stack[65536];
        sigaltstack(&(stack_t){.ss_sp = stack, .ss_size = sizeof stack}, 0);
        sigaction(SIGUSR1, &(struct sigaction){.sa_handler = on_signal, .sa_flags = SA_ONSTACK}, 0);
        for (volatile int turn = 0; turn < 3; turn++) {
            if (!sigsetjmp(place, 1)) work();
            usleep(10000), after();
        }
    }"#;

#[test]
fn a_handler_ends_where_it_jumps_to_even_if_its_stack_lies_above_that() {
    let sandbox = Sandbox::new();
    sandbox.write("t.c", JUMPS_FROM_HANDLER);
    sandbox.sh("cc -O2 t.c");
    let row = sandbox.row(
        "SELECT max(depth) FILTER (WHERE name = 'after') AS depth, count_if(ended_by = 'unwind') AS unwound,
             max(exclusive.duration_time) FILTER (WHERE name = 'main') > 29e6 AS has_its_sleep FROM profile('./a.out')",
    );
    assert_eq!(row, json!({"depth": 1, "unwound": 6, "has_its_sleep": true}));
}

const COROUTINES: &str = r#"
    #include <ucontext.h>
    static ucontext_t scheduler, tasks[2];
    static char stacks[2][65536];
    __attribute__((noipa)) int work(int x) { return x + 1; }
    __attribute__((noipa)) int handle(int task) { swapcontext(&tasks[task], &scheduler); return work(task) + 1; }
    static void serve(int task) { for (;;) handle(task); }
    int main() {
        for (int task = 0; task < 2; task++) {
            getcontext(&tasks[task]);
            tasks[task].uc_stack = (stack_t){.ss_sp = stacks[task], .ss_size = sizeof stacks[task]};
            makecontext(&tasks[task], (void (*)())serve, 1, task);
        }
        for (int turn = 0; turn < 20; turn++) swapcontext(&scheduler, &tasks[turn % 2]);
    }"#;

#[test]
fn calls_that_yield_to_other_coroutines_are_counted_but_not_timed() {
    let sandbox = Sandbox::new();
    sandbox.write("t.c", COROUTINES);
    sandbox.sh("cc -O2 t.c");
    let both = "profile('./a.out', functions => ['handle', 'work']";
    for sql in [
        format!("SELECT duration_time FROM {both}, summary => true)"),
        format!("SELECT parent_id FROM {both})"),
        "FROM sampling('./a.out', events => 'cpu-clock', during => 'handle')".into(),
    ] {
        sandbox.fails(&sql, &["switches stacks", "inside handle"]);
    }
    let counts = sandbox.rows(&format!("SELECT calls FROM {both}, summary => true) ORDER BY name"));
    assert_eq!(counts, [json!({"calls": 20}), json!({"calls": 18})]);
    let timed = sandbox.row("SELECT count(duration_time) AS timed FROM profile('./a.out', functions => 'work')");
    assert_eq!(timed["timed"], 18);
}

#[test]
fn a_loop_that_gives_way_to_a_probe_moves_whole_and_keeps_its_alignment() {
    let sandbox = Sandbox::new();
    // The `ret` has no padding after it, so its probe needs the loop's last bytes.
    sandbox.write(
        "t.s",
        ".intel_syntax noprefix\n.globl main, work\n.type work, @function\n.type main, @function
         work: mov eax, 1\n mov ecx, 9\n again: imul eax, eax\n inc eax\n xor edx, edx\n dec ecx\n jnz again\n ret
         .size work, . - work\n main: call work\n xor eax, eax\n ret\n.size main, . - main\n.section .note.GNU-stack\n",
    );
    sandbox.sh("cc t.s");
    assert_eq!(sandbox.row("SELECT calls FROM profile('./a.out', functions => 'work', summary => true)")["calls"], 1);

    let elf = Elf::parse(Arc::new(std::fs::read(sandbox.path("a.out")).unwrap())).unwrap();
    let (work, bias) = (elf.find_function("work").unwrap().address, 1 << 32);
    let recorder =
        Recorder { code: vec![0xc3], entries: Default::default(), guards: Default::default(), wants_stand_ins: true };
    let (tracked, free) = ([(0, Tracked::Function(work))], [1 << 31..bias, 2 * bias..3 * bias]);
    let plan = rewrite(&Image::of(&elf), LoadBias(bias), &tracked, &recorder, &free, &|| false).unwrap();
    let head = work.0 + bias + 10;
    let copy_of = |offset: u64| plan.stand_ins.iter().rfind(|(_, own)| *own == head + offset).unwrap().0;
    assert_eq!([0, 3, 5, 7, 9].map(|offset| copy_of(offset) - offset), [copy_of(0); 5]);
    assert_eq!(copy_of(0) % 64, head % 64);
}

#[test]
fn an_exception_from_a_library_ends_its_call_where_the_program_catches_it() {
    let sandbox = Sandbox::new();
    sandbox.write("lib.cpp", "extern \"C\" void fails(int code) { throw code; }");
    sandbox.write(
        "main.cpp",
        "extern \"C\" void fails(int); int main() { for (int turn = 0; turn < 3; turn++) try { fails(turn); } catch (int) {} }",
    );
    sandbox.sh("g++ -O2 -shared -fPIC lib.cpp -o libfails.so; g++ -O2 main.cpp -L. -lfails -Wl,-rpath,$PWD");
    let row = sandbox.row(
        "SELECT ended_by, count(duration_time) AS timed, max(depth) AS depth FROM profile('./a.out', functions => 'fails') GROUP BY 1",
    );
    assert_eq!(row, json!({"ended_by": "unwind", "timed": 3, "depth": 0}));
}

/// Functions with jump tables, none of which is called, of about 500 bytes each.
fn ballast(functions: usize) -> String {
    let mut text = String::from(".section .note.GNU-stack,\"\",@progbits\n");
    for n in 0..functions {
        writeln!(
            text,
            ".text\n.type unused{n},@function\nunused{n}: lea .Ltable{n}(%rip), %rcx\nmovslq (%rcx,%rdi,4), %rax\nadd %rcx, %rax\n\
             jmp *%rax\n.Lcase{n}: .fill 160, 3, 0xc0ff48\nret\n.size unused{n}, .-unused{n}\n\
             .section .rodata\n.Ltable{n}: .rept 4\n.long .Lcase{n} - .Ltable{n}\n.endr"
        )
        .unwrap();
    }
    text
}

#[test]
fn a_few_functions_of_a_large_binary_are_tracked_as_in_a_small_one() {
    let sandbox = Sandbox::new();
    sandbox.write("ballast.s", ballast(10_000));
    for flags in ["-O2", "-O2 -no-pie -fno-pie", "-Os -fno-plt"] {
        sandbox.sh(&format!("g++ {flags} -w -pthread $FIXTURES/profiled.cpp -o small; g++ {flags} -w -pthread $FIXTURES/profiled.cpp ballast.s -o large"));
        for (scene, functions) in [
            ("calls", "['choose', 'tail_calls_leaf', 'fib', 'hot_begin..hot_end']"),
            ("calls", "'compare'"),
            ("unwind", "['thrower', 'jumper']"),
            ("time", "'nap'"),
        ] {
            let calls = |program: &str| {
                let rows = sandbox.rows(&format!(
                    "SELECT name, ended_by, count(*) AS calls, count(duration_time) > 0 AS is_timed, max(depth) AS depth
                     FROM profile('./{program} {scene}', functions => {functions}, stdout => 'out') GROUP BY 1, 2 ORDER BY 1, 2"
                ));
                (rows, sandbox.sh("cat out"))
            };
            let small = calls("small");
            assert!(!small.0.is_empty() && calls("large") == small, "{flags} {functions}: {small:?}");
        }
    }
    sandbox.fails("FROM profile('./large calls', timeout => '1ms')", &["timeout", "patched"]);
}
