//! Binaries without a symbol table.

use serde_json::json;

use super::CLOCK;
use crate::support::recording::{with_perf, with_programs};
use crate::support::{has_program, number};

#[test]
fn mini_debug_info_names_a_stripped_program() {
    let Some(sandbox) = with_programs().filter(|_| has_program("xz")) else { return };
    sandbox.build_spinner("app", "work", "");
    sandbox.sh("objcopy --only-keep-debug app mini; strip --strip-debug mini; xz mini
         strip app; objcopy --add-section .gnu_debugdata=mini.xz app");
    assert_eq!(sandbox.symbols_by_process(&format!("sampling('./app', {CLOCK})")), ["work"]);
}

#[test]
fn a_debug_file_names_the_labels_of_assembly() {
    let Some(sandbox) = with_programs().filter(|_| cfg!(target_arch = "x86_64")) else { return };
    sandbox.write(
        "app.c",
        r#"asm(".text; kernel: dec %rdi; jnz kernel; ret"); void kernel(long); int main() { kernel(300000000); }"#,
    );
    sandbox
        .sh("cc app.c -o app; objcopy --only-keep-debug app app.debug; objcopy -S --add-gnu-debuglink=app.debug app");
    assert_eq!(sandbox.symbols_by_process(&format!("sampling('./app', {CLOCK})")), ["kernel"]);
}

#[test]
fn stripped_code_has_a_row_for_each_function() {
    let Some(sandbox) = with_perf() else { return };
    sandbox.sh("strip spin -o bare");
    sandbox.record("-g", "./bare both 0.1");
    let rows = sandbox.rows("SELECT symbol, address FROM functions('perf.data') LIMIT 2");
    for (row, name) in rows.iter().zip(["hot", "warm"]) {
        let address =
            u64::from_str_radix(sandbox.sh(&format!("nm spin | sed -n 's/ T {name}$//p'")).trim(), 16).unwrap();
        assert_eq!(*row, json!({"symbol": format!("bare+{address:#x}"), "address": address}));
    }
    assert_eq!(sandbox.commonest("stack_complete", "'perf.data'"), true);

    sandbox.sh("rm bare");
    sandbox.rows("COPY (FROM functions('perf.data') LIMIT 3) TO 'top.svg' OPTIONS (x symbol, y self)");
    let chart = sandbox.sh("cat top.svg");
    assert!(chart.contains("[bare]") && !chart.contains("NULL"), "{chart}");
}

#[test]
fn gos_own_table_gives_what_its_dwarf_does() {
    let Some(sandbox) = with_programs().filter(|_| has_program("go") && has_program("llvm-addr2line-22")) else {
        return;
    };
    for mode in ["exe", "pie"] {
        sandbox.sh(&format!(
            "HOME=$PWD go build -buildmode={mode} -o whole $FIXTURES/inlined.go
             strip whole -o app; HOME=$PWD go build -buildmode={mode} -ldflags='-s -w' -o small $FIXTURES/inlined.go"
        ));
        for call_graph in ["fp", "dwarf"] {
            let ran = sandbox.run(&format!(
                "SELECT stack[1:3] AS stack, stack_complete FROM sampling('./small', {CLOCK}, call_graph => '{call_graph}')
                 GROUP BY ALL ORDER BY count(*) DESC LIMIT 1"
            ));
            let expected = json!({"stack": ["main.leaf", "main.middle", "main.main"], "stack_complete": true});
            assert_eq!((ran.rows(), ran.stderr.as_str()), (vec![expected], ""), "{mode} {call_graph}");
        }
        sandbox.rows(&format!("SELECT count(*) FROM sampling('./app', {CLOCK}, save => 'x.data')"));
        let places = sandbox.rows("SELECT DISTINCT address, frames FROM 'x.data' WHERE symbol = 'main.leaf'");
        assert!(places.iter().any(|place| place["frames"][0]["symbol"] == "main.mix"), "{places:?}");
        for place in places {
            let printed =
                sandbox.sh(&format!("llvm-addr2line-22 -f -i -e whole {:#x}", place["address"].as_u64().unwrap()));
            let line = |frame: &serde_json::Value| {
                format!(
                    "{}\n{}:{}\n",
                    frame["symbol"].as_str().unwrap(),
                    frame["source_file"].as_str().unwrap(),
                    frame["line"]
                )
            };
            assert_eq!(place["frames"].as_array().unwrap().iter().map(line).collect::<String>(), printed);
        }
    }
}

#[test]
fn a_goroutines_stack_ends_at_its_base_and_is_reached_from_its_threads_stack() {
    let Some(sandbox) = with_programs().filter(|_| has_program("go")) else { return };
    sandbox.sh("HOME=$PWD go build -o app $FIXTURES/goroutines.go");
    let row = sandbox.row(&format!(
        "SELECT count_if(array_position(stack, 'runtime.goexit.abi0') < len(stack)) AS past_base,
             count_if(list_contains(stack, 'runtime.systemstack.abi0') AND list_contains(stack, 'main.allocate')) > 0 AS reached
         FROM sampling('./app', {CLOCK}, call_graph => 'auto', runs => 3)"
    ));
    assert_eq!(row, json!({"past_base": 0, "reached": true}));
    // The allocator takes new memory on the thread's stack.
    for save in ["", ", save => 'x.data'"] {
        let row = sandbox.row(&format!(
            "SELECT count(*) AS n, count_if(list_contains(stack, 'runtime.mallocgc')) AS reached
             FROM sampling('./app', events => 'page-faults:u', period => 1, call_graph => 'auto'{save})
             WHERE list_contains(stack, 'runtime.(*mheap).alloc.func1') AND list_contains(stack, 'runtime.systemstack.abi0')"
        ));
        assert!(2.0 * number(&row["reached"]) > number(&row["n"]), "{row}");
    }
}
