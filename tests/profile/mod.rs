//! `profile`, on programs whose calls are known.

mod arguments;
mod during;
mod running;
mod times;

use std::collections::BTreeMap;

use serde_json::json;

use crate::support::{Ran, Sandbox, Value, has_program};

fn build(flags: &str) -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.sh(&format!("{flags} -w -pthread $FIXTURES/profiled.cpp -o a.out"));
    sandbox
}

/// The calls of each name. What the program printed is in the file `out`.
fn counts(sandbox: &Sandbox, command: &str, arguments: &str) -> (BTreeMap<String, i64>, Ran) {
    let call = format!("profile('{command}', summary => true, stdout => 'out' {arguments})");
    let ran = sandbox.run(&format!("SELECT name, sum(calls) AS calls FROM {call} GROUP BY name"));
    let count = |row: &Value| (row["name"].as_str().unwrap().to_owned(), row["calls"].as_i64().unwrap());
    (ran.rows().iter().map(count).collect(), ran)
}

#[test]
fn calls_are_counted_exactly_and_the_output_is_the_same() {
    for flags in
        ["g++ -O0", "g++ -O1 -no-pie -fno-pie", "g++ -O2 -fcf-protection", "g++ -Os -static", "clang++ -Os -fno-plt"]
    {
        if flags.starts_with("clang") && !has_program("clang++") {
            continue;
        }
        let sandbox = build(flags);
        let before = std::fs::read(sandbox.path("a.out")).unwrap();
        let (calls, ran) = counts(&sandbox, "./a.out calls", "");
        assert_eq!(sandbox.sh("cat out"), sandbox.sh("./a.out calls"), "{flags}: {}", ran.stderr);
        let names = [
            "main",
            "empty",
            "choose",
            "tail_calls_leaf",
            "leaf",
            "many",
            "fib",
            "deep",
            "hot_begin..hot_end",
            "milestone",
        ];
        let found = names.map(|name| calls.get(name).copied().unwrap_or(0));
        assert_eq!(found, [1, 700, 700, 700, 830, 700, 177, 50_001, 3, 3], "{flags}: {}", ran.stderr);
        assert!(before == std::fs::read(sandbox.path("a.out")).unwrap());

        let endings = sandbox.row(
            "SELECT string_agg(name || ' ' || ended_by || ' ' || n, ', ' ORDER BY name, ended_by) AS all, max(longest) AS longest
             FROM (SELECT name, ended_by, count(*) AS n, max(duration_time) FILTER (WHERE name = 'jumper') AS longest FROM profile('./a.out unwind')
                   WHERE name IN ('catcher', 'thrower', 'jumper') GROUP BY ALL)",
        );
        assert_eq!(endings["all"], "catcher return 10, jumper unwind 5, thrower return 5, thrower unwind 5", "{flags}");
        assert!(endings["longest"].as_f64().unwrap() < 1e8, "the sleep after the longjmp was counted");
    }
}

#[test]
fn awkward_code_is_patched_or_left_alone_by_name() {
    let sandbox = Sandbox::new();
    for flags in ["-pie", "-no-pie"] {
        sandbox.sh(&format!("cc {flags} $FIXTURES/awkward.s"));
        for events in ["'duration_time'", "['duration_time', 'page-faults']"] {
            let (calls, ran) = counts(
                &sandbox,
                "./a.out",
                &format!(", functions => ['*', 'inside_begin..inside_end'], events => {events}"),
            );
            assert_eq!(ran.stderr.lines().filter(|line| !line.contains("user space")).count(), 1, "{}", ran.stderr);
            assert!(ran.stderr.contains("cannot be patched safely: cannot_move"), "{}", ran.stderr);
            let names = "one_byte three_bytes loops_to_entry loops_into_patch reads_global starts_with_call falls_through \
                fallen_into keeps_state inside_begin..inside_end main";
            for name in names.split_whitespace() {
                // A jump that borrows the next function's bytes may lead below address 0, unless the program is a PIE.
                let may_be_left = flags == "-no-pie" && ["one_byte", "starts_with_call"].contains(&name);
                assert!(calls.get(name) == Some(&1) || may_be_left && ran.stderr.contains(name), "{name} with {flags}");
            }
        }
    }
}

#[test]
fn the_tree_and_its_times_add_up() {
    let sandbox = build("g++ -O2");
    let rows = sandbox.rows(
        "CREATE TABLE calls AS FROM profile('./a.out calls');
         SELECT p.name AS parent, count(*) AS n FROM calls c JOIN calls p ON c.parent_id = p.call_id WHERE c.name = 'leaf' GROUP BY ALL ORDER BY n;
         SELECT count(*) - count(DISTINCT call_id) AS repeats, max(depth) AS depth, min(exclusive.duration_time) >= 0 AS positive FROM calls;
         SELECT count(*) AS wrong FROM calls p JOIN (SELECT parent_id, min(start) AS first, sum(duration_time) AS inside FROM calls
         GROUP BY ALL HAVING bool_and(duration_time IS NOT NULL OR name = 'milestone')) c
         ON c.parent_id = p.call_id WHERE abs(p.duration_time - p.exclusive.duration_time - c.inside) > 1 OR c.first < p.start",
    );
    let parents = [("hot_begin..hot_end", 30), ("choose", 100), ("tail_calls_leaf", 700)]
        .map(|(parent, n)| json!({"parent": parent, "n": n}));
    assert_eq!(rows[..3], parents);
    assert_eq!(rows[3..], [json!({"repeats": 0, "depth": 50_001, "positive": true}), json!({"wrong": 0})]);

    // `nap` ends in a tail call to libc, whose time is part of it.
    let rows = sandbox
        .rows("SELECT name, duration_time, ended_by FROM profile('./a.out time', functions => 'nap*') ORDER BY start");
    let least = rows.iter().map(|row| (row["name"].as_str().unwrap(), row["duration_time"].as_f64().unwrap() / 1e6));
    assert!(
        least
            .zip([("naps_twice", 40.0), ("nap", 20.0), ("nap", 20.0)])
            .all(|(found, least)| found.0 == least.0 && found.1 >= least.1)
    );
    assert!(rows.len() == 3 && rows.iter().all(|row| row["ended_by"] == "return"), "{rows:?}");
    let from_libc = sandbox.run("SELECT DISTINCT ended_by FROM profile('./a.out calls', functions => 'compare')");
    assert_eq!(from_libc.rows(), [json!({"ended_by": "jump"})]);
    assert!(from_libc.stderr.contains("tail call") && from_libc.stderr.contains("compare"), "{}", from_libc.stderr);
}

#[test]
fn each_thread_has_its_own_calls_and_counters() {
    let sandbox = build("g++ -O2");
    let ran = sandbox.run(
        "CREATE TABLE calls AS FROM profile('./a.out threads', functions => ['touch', 'empty'], events => ['page-faults', 'instructions']);
         SELECT count(DISTINCT tid) AS threads, count(DISTINCT pid) AS processes, count(*) AS calls, sum(page_faults) AS faults FROM calls WHERE name = 'empty';
         SELECT floor(page_faults / 10) * 10 AS faults, count(*) AS calls FROM calls WHERE name = 'touch' GROUP BY ALL ORDER BY 1;
         SELECT count(instructions) > 0 AS counted FROM calls",
    );
    let rows = ran.rows();
    assert_eq!(rows[0], json!({"threads": 40, "processes": 1, "calls": 200_000, "faults": 0.0}));
    assert_eq!(rows[1..5], [100.0, 200.0, 300.0, 400.0].map(|faults| json!({"faults": faults, "calls": 10})));
    assert_eq!(rows[5]["counted"], !ran.stderr.contains("instructions is NULL"), "{}", ran.stderr);
}

#[test]
fn signal_handlers_are_calls_even_inside_a_probe_and_on_another_stack() {
    let sandbox = build("g++ -O2");
    let rows = sandbox.rows(
        "SELECT count(*) AS calls, count(*) FILTER (WHERE ended_by <> 'return') AS odd
         FROM profile('./a.out signals', stdout => 'out') WHERE name IN ('empty', 'interrupted', 'on_tick') GROUP BY name ORDER BY name",
    );
    let printed: Vec<i64> = sandbox.sh("cat out").lines().map(|line| line.parse().unwrap()).collect();
    assert_eq!(rows, [printed[1] * 1000, printed[1], printed[0]].map(|calls| json!({"calls": calls, "odd": 0})));
}

#[test]
fn forks_are_followed_and_every_ending_keeps_its_calls() {
    let sandbox = build("g++ -O2");
    let forked = sandbox.run("SELECT count(*) AS n FROM profile('./a.out fork', stdout => 'out') WHERE name = 'empty' GROUP BY pid ORDER BY n");
    assert_eq!(forked.rows(), [json!({"n": 30}), json!({"n": 70})]);
    assert_eq!(sandbox.sh("cat out"), "from a shell\n5\nreplaced\n");
    assert!(forked.stderr.contains("exec") && forked.stderr.contains("status 4"), "{}", forked.stderr);
    for (scene, notice) in [("exit", "status 3"), ("crash", "SIGSEGV")] {
        let call = format!(
            "profile('./a.out {scene}', functions => ['main', 'fatal', 'interrupted'], events => 'page-faults')"
        );
        let ran = sandbox.run(&format!("SELECT string_agg(name || ' ' || ended_by, ', ' ORDER BY call_id) AS all, count(page_faults) AS n FROM {call}"));
        assert_eq!(ran.rows(), [json!({"all": "main exit, interrupted return, fatal exit", "n": 3})]);
        assert!(ran.stderr.contains(notice), "{}", ran.stderr);
    }
    assert_eq!(sandbox.rows("SELECT name FROM profile('./a.out forever') LIMIT 50").len(), 50);
    let (calls, timed_out) = counts(&sandbox, "./a.out forever", ", timeout => '1s'");
    assert!(calls["main"] == 1 && timed_out.stderr.contains("timeout"), "{}", timed_out.stderr);
}

#[test]
fn a_rust_panic_unwinds_through_tracked_functions() {
    let sandbox = Sandbox::new();
    sandbox.write(
        "p.rs",
        r#"#[inline(never)] fn check(n: u32) -> u32 { assert!(n % 4 != 3); n }
           fn main() { println!("{}", (0..20).filter_map(|n| std::panic::catch_unwind(|| check(n)).ok()).sum::<u32>()) }"#,
    );
    sandbox.sh("rustc -O p.rs");
    let rows = sandbox.rows("SELECT ended_by, count(*) AS n FROM profile('./p', stdout => 'out') WHERE name = 'p::check' GROUP BY ALL ORDER BY n");
    assert_eq!(rows, [json!({"ended_by": "unwind", "n": 5}), json!({"ended_by": "return", "n": 15})]);
    assert_eq!(sandbox.sh("cat out"), "135\n");
}

#[test]
fn functions_are_selected_in_libraries_and_stripped_programs() {
    let sandbox = build("g++ -O1");
    let (calls, _) =
        counts(&sandbox, "./a.out calls", ", functions => ['libc.so.6:qsort', 'strcmp', 'compare', 'dup']");
    assert!(
        calls["qsort"] == 1 && calls["dup"] == 1 && calls["strcmp"] >= calls["compare"] && calls.len() == 4,
        "{calls:?}"
    );
    let (whole_library, _) = counts(&sandbox, "./a.out unwind", ", functions => ['libstdc++:*', 'libc:*']");
    assert_eq!((whole_library["__cxa_throw"], sandbox.sh("cat out")), (5, sandbox.sh("./a.out unwind")));
    let address = format!(
        "{:#x}",
        sandbox.row("SELECT address FROM symbols('a.out') WHERE name = 'fib'")["address"].as_u64().unwrap()
    );
    sandbox.sh("strip -R .perf.label a.out -o stripped");
    assert_eq!(counts(&sandbox, "./stripped calls", &format!(", functions => '{address}'")).0[&address], 177);
    sandbox.fails("FROM profile('./stripped calls')", &["stripped", "functions =>"]);
    sandbox.fails("FROM profile('./a.out calls', functions => 'tail_cals_leaf')", &["tail_calls_leaf"]);
    sandbox.fails(
        "FROM profile('./a.out calls', functions => 'libz.so.1:inflate')",
        &["does not load libz.so.1", "libc.so.6"],
    );
    sandbox.fails("FROM profile('./missing')", &["does not exist"]);
}

#[test]
fn a_region_that_ends_on_the_last_byte_of_the_code_is_tracked() {
    let sandbox = Sandbox::new();
    for flags in ["-pie", "-no-pie"] {
        sandbox.sh(&format!("cc -O2 {flags} -I$LIB $LIB/../examples/fizz_buzz.c"));
        let (calls, ran) = counts(&sandbox, "./a.out 15", "");
        assert_eq!(
            ["fizz_buzz", "hash", "mix_begin..mix_end"].map(|name| calls.get(name)),
            [15, 7, 7].each_ref().map(Some),
            "{}",
            ran.stderr
        );
    }
}
