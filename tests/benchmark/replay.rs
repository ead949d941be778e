//! `call => N`.

use serde_json::json;

use super::{FEW, instructions, number, succeeds, with_caller, with_objects};

#[test]
fn the_call_with_that_number_is_the_one_that_is_replayed() {
    let sandbox = with_caller();
    let calls = "'caller:count_down', args => ['count_down', '1000000'], call => [1, 500, 1000000]";
    assert_eq!(instructions(&sandbox, calls), [5.0, 1003.0, 3.0]);
    assert_eq!(instructions(&sandbox, "'caller:ten_begin..ten_end', args => ['has_region'], call => 2"), [10.0]);
    succeeds(&sandbox, "'libm.so.6:cbrt', command => './caller library', call => 7");
    succeeds(&sandbox, "'caller:work', args => ['threads', '1000'], call => 2500");
    succeeds(&sandbox, "'caller:prints', args => ['prints'], call => 2");
}

#[test]
fn each_timing_gets_the_registers_stack_and_heap_of_the_real_call() {
    let sandbox = with_caller();
    let cold = "config => [{dcache: ['hot', 'cold']}, {branch: 'unpredictable'}, {icache: 'cold'}, {dtlb: 'cold'}]";
    succeeds(&sandbox, &format!("'caller:checks_state', args => ['checks_state', '600'], call => [1, 500], {cold}"));
    succeeds(&sandbox, "'caller:allocates', args => ['allocates'], call => [1, 2, 3]");
    let sandbox = with_objects();
    succeeds(&sandbox, "'objects:sort_unsorted', call => 3");
    // The last two make the vector grow.
    succeeds(&sandbox, "'objects:append', call => [4, 5, 65537]");
}

#[test]
fn the_rows_say_which_call_it_was_and_what_it_took_in_place() {
    let sandbox = with_caller();
    let call = format!("'caller:touches', args => ['touches'], call => [9, 10], events => 'page-faults', {FEW}");
    let rows = sandbox.rows(&format!("SELECT call, cost, in_place, inputs FROM summary(benchmark({call}))"));
    for (row, (call, faults)) in rows.iter().zip([(9, 1.0), (10, 101.0)]) {
        let inputs = format!("call {call}, with the arguments touches");
        assert_eq!(*row, json!({"call": call, "cost": faults, "in_place": faults, "inputs": inputs}));
    }
    assert_eq!(rows.len(), 2);
}

#[test]
fn each_build_of_a_list_makes_its_own_objects() {
    let sandbox = with_caller();
    sandbox.sh("cc -O1 -no-pie -pthread -I$LIB $FIXTURES/caller.c -o other");
    let both = "['caller:checks_state', 'other:checks_state'], args => ['checks_state'], call => [2, 3]";
    let rows = sandbox.rows(&format!("FROM compare(benchmark({both}, runs => 3, samples => 6), events => 'cycles')"));
    let seen: Vec<_> = rows.iter().map(|row| (number(&row["call"]), number(&row["n_candidate"]))).collect();
    assert_eq!(seen, [(2.0, 3.0), (3.0, 3.0)]);
}

#[test]
fn a_replay_changes_nothing_outside_its_process() {
    let sandbox = with_caller();
    for (target, cause) in [
        ("writes_file", "uses a file"),
        ("writes_mapping", "writes to a shared mapping"),
        ("sends", "uses a socket"),
        ("signals", "sends a signal"),
        ("takes_lock", "a lock that another thread holds"),
    ] {
        sandbox.write("mapped", [0; 8]);
        sandbox.write("written", "");
        let call = format!("FROM benchmark('caller:{target}', args => ['outside'], call => 1)");
        sandbox.fails(&call, &[&format!("call 1 of {target} cannot be replayed"), cause, "call => 'all'"]);
        // The program itself may have got as far as doing each once.
        let read = |name| std::fs::read(sandbox.path(name)).unwrap();
        assert!(read("written").len() <= 1 && read("mapped")[0] <= 1 && read("mapped")[1..] == [0; 7], "{target}");
    }
    let printing = "FROM benchmark('caller:prints', args => ['prints'], call => 2, stdout => 'printed')";
    sandbox.fails(printing, &["cannot be replayed", "uses a file"]);
}

#[test]
fn a_call_that_never_happens_is_refused_with_how_many_there_were() {
    let missing = "FROM benchmark('caller:work', args => ['work', '37'], call => [5, 38])";
    with_caller().fails(missing, &["call 38 of work never happens", "37 calls"]);
}

#[test]
fn the_studies_and_diagnose_take_a_real_call() {
    let sandbox = with_objects();
    let report = |name, target: &str, inputs: &str| {
        sandbox.perfql(&["report", name, "--format", "jsonl", "--set", target, "--set", inputs]).rows()
    };
    for name in ["cache_ladder", "alignment", "branch_penalty", "latency_throughput"] {
        let rows = report(name, "target=objects:append", "call=4");
        assert!(!rows.is_empty() && rows.iter().all(|row| row["inputs"] == "call 4"), "{name}: {rows:?}");
        let rows = report(name, "target=objects:throws_if_odd", "data={arg0: 0x10}");
        assert!(
            rows.iter().all(|row| row["data"]["arg0"] == 16 || row["inputs"] == "{arg0: [16]}"),
            "{name}: {rows:?}"
        );
    }
    // Sorting new numbers mispredicts, and its data was just written, so it is in the cache.
    let rows = report("diagnose", "target=objects:sort_numbers", "call=5");
    assert!(rows[0]["inputs"] == "call 5" && number(&rows[0]["in_place"]) > 0.0, "{rows:#?}");
    let ranked: Vec<_> = rows[1..].iter().filter(|row| !row["rank"].is_null()).map(|row| &row["axis"]).collect();
    assert!(!ranked.contains(&&json!("data cache")) && !ranked.contains(&&json!("TLB")), "{rows:#?}");
}
