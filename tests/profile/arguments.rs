//! Arguments, results and callers, and the report of allocations that is made of them.

use serde_json::{Value, json};

use crate::support::Sandbox;

const TYPED: &str = r#"
    #include <setjmp.h>
    #include <stdlib.h>
    #define FUNCTION __attribute__((noipa))
    volatile long sink;
    jmp_buf back;
    FUNCTION long six(long a, long b, long c, long d, long e, long f) { return a + b + c + d + e + f; }
    FUNCTION int narrow(int a, double x, unsigned char b, short c) { return a * x + b + c; }
    FUNCTION void nothing(unsigned a) { sink = a; }
    FUNCTION long tail(const char *text) { return strtol(text, 0, 10); }
    FUNCTION long escapes(long a) { longjmp(back, a); }
    FUNCTION void caller(void) {
        sink = six(1, -2, 3, 1L << 40, 5, 6), sink = narrow(-7, 2, 200, -300), nothing(-1), sink = tail("123");
        if (!setjmp(back)) escapes(9);
    }
    int main() { return caller(), 0; }"#;

#[test]
fn arguments_and_results_have_their_declared_types() {
    let sandbox = Sandbox::new();
    sandbox.write("t.c", TYPED);
    let calls = |flags: &str, events: &str| {
        sandbox.sh(&format!("cc {flags} t.c"));
        let rows = sandbox.rows(&format!(
            "SELECT [data.arg0, data.arg1, data.arg2, data.arg3, data.arg4, data.arg5, result] AS all, caller.symbol AS caller
             FROM profile('./a.out', functions => '{{six,narrow,nothing,tail,escapes}}', arguments => true, events => {events})
             ORDER BY call_id"
        ));
        assert!(rows.len() == 5 && rows.iter().all(|row| row["caller"] == "caller"), "{rows:?}");
        Vec::from_iter(rows.iter().map(|row| row["all"].clone()))
    };
    let six = json!([1, -2, 3, 1i64 << 40, 5, 6, (1i64 << 40) + 13]);
    for (flags, events) in [("-g -O0", "'duration_time'"), ("-g -O2", "['duration_time', 'page-faults']")] {
        let all = calls(flags, events);
        assert_eq!(all[0], six);
        assert_eq!(all[1], json!([-7, 200, -300, null, null, null, -114]));
        assert_eq!(all[2], json!([u32::MAX, null, null, null, null, null, null]));
        assert_eq!([&all[3][6], &all[4][0], &all[4][6]], [&json!(123), &json!(9), &Value::Null]);
    }
    assert_eq!(calls("-O2", "'duration_time'")[0], six);
    sandbox.fails("FROM profile('./a.out', arguments => true, summary => true)", &["summary", "arguments"]);
}

#[test]
fn a_caller_in_a_library_that_is_loaded_late_has_its_name() {
    let sandbox = Sandbox::new();
    sandbox.write("lib.c", "int from_plugin(int (*back)(int)) { return back(4) + 1; }");
    sandbox.write(
        "main.c",
        "#include <dlfcn.h>\nint twice(int x) { return 2 * x; }
         int main() { return ((int (*)(void *))dlsym(dlopen(\"./plugin.so\", RTLD_NOW), \"from_plugin\"))(twice) != 9; }",
    );
    sandbox.sh("cc -shared -fPIC lib.c -o plugin.so; cc main.c -ldl");
    let row =
        sandbox.row("SELECT caller.symbol AS caller FROM profile('./a.out', functions => 'twice', arguments => true)");
    assert_eq!(row["caller"], "from_plugin");
}

#[test]
fn a_caller_is_named_from_a_separate_debug_file() {
    let sandbox = Sandbox::new();
    sandbox
        .write("main.c", "#include <stdlib.h>\nstatic void *hidden() { return malloc(77); }\nint main() { hidden(); }");
    sandbox.sh("cc -g main.c; objcopy --only-keep-debug a.out a.debug; objcopy -S --add-gnu-debuglink=a.debug a.out");
    let rows = sandbox.perfql(&["report", "allocations", "--format", "jsonl", "--", "./a.out"]).rows();
    assert!(rows.iter().any(|row| row["caller"] == "hidden" && row["bytes"] == 77), "{rows:?}");
}

#[test]
fn the_allocations_report_has_each_callers_counts_bytes_peak_and_leaks() {
    let sandbox = Sandbox::new();
    let common = [
        ("churns", [1000, 100_000, 0, 0, 0]),
        ("leaks", [7, 7000, 7000, 7, 7000]),
        ("peaks", [10, 10_000_000, 10_000_000, 0, 0]),
    ];
    let of_libc = [("grows", [4, 84_300, 0, 0, 0]), ("aligns", [3, 1440, 0, 1, 500]), ("news", [6, 328, 0, 1, 8])];
    for (flags, more) in [("", &of_libc[..]), ("-static", &of_libc), ("-DOWN_ALLOCATOR", &[])] {
        sandbox.sh(&format!("g++ -O2 -w -pthread {flags} $FIXTURES/allocates.cpp"));
        let rows = sandbox.perfql(&["report", "allocations", "--set", "command=./a.out", "--format", "jsonl"]).rows();
        for (caller, expected) in common.iter().chain(more) {
            let row = rows.iter().find(|row| row["caller"] == *caller).unwrap_or_else(|| panic!("{flags}: {rows:?}"));
            let found = ["allocations", "bytes", "bytes_at_peak", "leaks", "leaked_bytes"].map(|column| &row[column]);
            assert_eq!(found, *expected, "{flags} {caller}");
        }
        let peak = rows[0]["peak_bytes"].as_i64().unwrap();
        assert!((10_007_000..10_100_000).contains(&peak), "{flags}: {}", rows[0]);
    }
}

#[test]
fn a_failed_allocation_is_not_counted_and_an_array_of_no_bytes_frees() {
    let sandbox = Sandbox::new();
    sandbox.write(
        "main.c",
        "#include <stdlib.h>\nint main() { return calloc(1l << 40, 1l << 40) || reallocarray(malloc(100), 5, 0); }",
    );
    sandbox.sh("cc -w main.c");
    let rows = sandbox.perfql(&["report", "allocations", "--format", "jsonl", "--", "./a.out"]).rows();
    assert_eq!(["allocations", "bytes", "leaks"].map(|column| &rows[0][column]), [1, 100, 0]);
}
