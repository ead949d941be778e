//! lib/perf: labels are found, add no instruction, and survive the linker's garbage collection.

use serde_json::json;

use crate::support::{Sandbox, has_program, skip_on_this_machine};

pub fn zig_build(flags: &str, output: &str) -> String {
    format!(
        "zig build-exe {flags} -fno-strip --gc-sections --dep perf -Mroot=$FIXTURES/labelled.zig -Mperf=${{PERF:-$LIB/perf/perf.zig}} -femit-bin={output}"
    )
}

/// `labelled` and `plain` must be built. The fixtures' region is eight 4-byte multiplies in `mix`.
fn check(sandbox: &Sandbox, build: &str) {
    sandbox.sh("./labelled");
    let function = |file: &str| {
        sandbox.row(&format!(
            "SELECT address, size FROM symbols('{file}') WHERE regexp_like(name, '(^|::|\\.)mix($|\\()') LIMIT 1"
        ))
    };
    let listing = |file: &str| {
        let (start, size) = (function(file)["address"].as_u64().unwrap(), function(file)["size"].as_u64().unwrap());
        sandbox.sh(&format!(
            "objdump -d --start-address={start} --stop-address={} {file} | grep '^ .*:' | cut -f 1,3",
            start + size
        ))
    };
    let without_addresses =
        |listing: &str| listing.lines().map(|line| line.split_once(':').unwrap().1.to_owned()).collect::<Vec<_>>();
    let labelled = listing("labelled");
    assert_eq!(without_addresses(&labelled), without_addresses(&listing("plain")), "{build}");

    let first_multiply = labelled.lines().find(|line| line.contains("imul")).unwrap().split(':').next().unwrap();
    let begin = u64::from_str_radix(first_multiply.trim(), 16).unwrap();
    let expected = [
        json!({"kind": "label", "name": "hot_begin", "address": begin, "size": null}),
        json!({"kind": "region", "name": "hot_begin..hot_end", "address": begin, "size": 32}),
        json!({"kind": "label", "name": "hot_end", "address": begin + 32, "size": null}),
    ];
    sandbox.sh("strip labelled -o stripped");
    for file in ["labelled", "stripped"] {
        let sql =
            format!("SELECT kind, name, address, size FROM symbols('{file}') WHERE name LIKE 'hot_%' ORDER BY name");
        assert_eq!(sandbox.rows(&sql), expected, "{build}");
    }
}

fn is_x86() -> bool {
    cfg!(target_arch = "x86_64") || {
        skip_on_this_machine("the fixtures are x86-64");
        false
    }
}

#[test]
fn the_executable_prints_each_header() {
    for (language, file) in [("c", "perf.h"), ("C++", "perf.h"), ("rust", "perf.rs"), ("zig", "perf.zig")] {
        Sandbox::new().sh(&format!("{} header {language} | cmp - $LIB/perf/{file}", crate::support::PERFQL));
    }
}

#[test]
fn c_and_cpp_with_gcc_and_clang() {
    let compilers = [("gcc", "-x c -std=c99"), ("g++", "-no-pie"), ("clang", "-x c"), ("clang++", "-fuse-ld=lld")];
    for (compiler, flags) in compilers.into_iter().filter(|(compiler, _)| is_x86() && has_program(compiler)) {
        if flags.contains("lld") && !has_program("ld.lld") {
            continue;
        }
        let sandbox = Sandbox::new();
        let build = format!(
            "{compiler} {flags} -O2 -Wall -Wextra -Werror -ffunction-sections -Wl,--gc-sections -I$LIB $FIXTURES/labelled.cpp"
        );
        sandbox.sh(&format!("{build} -o labelled; {build} -DNO_LABELS -o plain"));
        check(&sandbox, compiler);
    }
}

#[test]
fn a_label_in_an_inline_function_links_once() {
    let sandbox = Sandbox::new();
    sandbox.write(
        "shared.h",
        "#include \"perf/perf.h\"\ninline __attribute__((noinline)) void shared() { PERF_LABEL(once); }\n",
    );
    sandbox.write("a.cpp", "#include \"shared.h\"\nvoid b();\nint main() { shared(); b(); }\n");
    sandbox.write("b.cpp", "#include \"shared.h\"\nvoid b() { shared(); }\n");
    sandbox.sh("c++ -O2 -I$LIB -Wl,--gc-sections a.cpp b.cpp && ./a.out");
    assert_eq!(sandbox.rows("FROM symbols('a.out') WHERE name = 'once'").len(), 1);
}

#[test]
fn an_assembly_label_at_the_start_of_a_function_does_not_stand_in_for_it() {
    if is_x86() {
        let sandbox = Sandbox::new();
        sandbox.write("a.s", ".globl top\n.type work, @function\nwork: top: nop; nop; ret\n.size work, . - work\n");
        sandbox.sh("cc -shared -nostdlib a.s -o a.so");
        assert_eq!(sandbox.rows("SELECT symbol FROM analyze('a.so:work')"), vec![json!({"symbol": "work"}); 3]);
    }
}

#[test]
fn rust() {
    if is_x86() {
        let sandbox = Sandbox::new();
        let build = "rustc -O --edition 2021 $FIXTURES/labelled.rs";
        sandbox.sh(&format!("{build} -o labelled; {build} --cfg no_labels -o plain"));
        check(&sandbox, "rustc");
    }
}

#[test]
fn zig() {
    if is_x86() && has_program("zig") {
        let sandbox = Sandbox::new();
        sandbox.write("none.zig", "pub inline fn perf_label(comptime _: []const u8) void {}");
        sandbox.sh(&format!(
            "{}; PERF=none.zig; {}",
            zig_build("-OReleaseFast", "labelled"),
            zig_build("-OReleaseFast", "plain")
        ));
        check(&sandbox, "zig");
    }
}
