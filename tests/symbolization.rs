//! Names, lines and addresses of samples, against binutils.

use serde_json::json;

use crate::support::recording::{RECORD, with_perf};
use crate::support::{PERFQL, Sandbox, has_program, skip, skip_on_this_machine};

fn line_of(sandbox: &Sandbox, mark: &str) -> u32 {
    sandbox.sh(&format!("grep -n LINE:{mark} $FIXTURES/spin.c | cut -d: -f1")).trim().parse().unwrap()
}

#[test]
fn every_layout_gives_the_addresses_and_lines_of_addr2line() {
    let Some(sandbox) = with_perf().filter(|_| has_program("ld.lld")) else { return };
    for flags in [
        "-gdwarf-5",
        "-gdwarf-4 -no-pie",
        "-g -gz -fuse-ld=lld",
        "-g -no-pie -Wl,--section-start=.text=0x900000",
        "-g -static",
    ] {
        sandbox.sh(&format!("cc -O1 {flags} $FIXTURES/spin.c -o program"));
        sandbox.record("", "./program both 0.05");
        let rows = sandbox.rows("SELECT DISTINCT address, symbol, source_file, line, file, build_id FROM 'perf.data' WHERE symbol IN ('hot', 'warm')");
        assert!(rows.len() >= 2, "{flags}");
        // Without `address`, neighbouring instructions share what was found for one of them.
        for columns in ["symbol, line", "line", "symbol"] {
            let counts = |filter| {
                format!("SELECT {columns}, count(*) FROM 'perf.data' {filter} GROUP BY ALL ORDER BY {columns}")
            };
            assert_eq!(sandbox.rows(&counts("")), sandbox.rows(&counts("WHERE address IS DISTINCT FROM 1")), "{flags}");
        }
        let build_id = sandbox.sh("readelf -n program | grep 'Build ID'");
        for row in rows {
            let printed = sandbox.sh(&format!("addr2line -f -i -e program {:#x}", row["address"].as_u64().unwrap()));
            let lines: Vec<_> = printed.lines().map(|line| line.split(' ').next().unwrap()).collect();
            assert_eq!(format!("{}:{}", row["source_file"].as_str().unwrap(), row["line"]), lines[1], "{flags}");
            assert_eq!(row["symbol"], lines[lines.len() - 2], "{flags}");
            assert_eq!(row["file"], sandbox.path("program").to_str().unwrap());
            assert_eq!(row["build_id"], build_id.split_whitespace().last().unwrap());
        }
    }
}

#[test]
fn frames_show_inlined_calls() {
    let Some(sandbox) = with_perf() else { return };
    sandbox.record("-g", "./spin both 0.05");
    let frame = |n| format!("concat_ws(' ', frames[{n}].symbol, frames[{n}].line, frames[{n}].inlined)");
    let frames = sandbox.commonest(&format!("[{}, {}, frames[3].symbol]", frame(1), frame(2)), "'perf.data'");
    assert_eq!(
        frames,
        json!([
            format!("churn {} true", line_of(&sandbox, "churn")),
            format!("hot {} false", line_of(&sandbox, "hot")),
            "recurse"
        ])
    );
    assert_eq!(sandbox.commonest("caller_of(stack, 'recurse')", "'perf.data'"), "both");
}

#[test]
fn a_stripped_program_is_named_by_its_debug_file() {
    let Some(sandbox) = with_perf() else { return };
    let expected = json!(format!("hot {}", line_of(&sandbox, "churn")));
    let hottest = |source: &str| sandbox.commonest("symbol || ' ' || line", source);
    for build_id in ["none", "sha1"] {
        sandbox.sh(&format!(
            "cc -O1 -g -Wl,--build-id={build_id} $FIXTURES/spin.c -o program
             objcopy --only-keep-debug --compress-debug-sections program program.debug
             objcopy --strip-debug --add-gnu-debuglink=program.debug program named
             objcopy --strip-all --add-gnu-debuglink=program.debug program"
        ));
        sandbox.record("", "./program both 0.05");
        assert_eq!(hottest("'perf.data'"), expected);
        assert!(sandbox.value("SELECT count(line) FROM symbols('named')").as_i64() > Some(0));
        sandbox.sh("mv program.debug kept; objcopy --only-keep-debug touch program.debug");
        assert_eq!(hottest("'perf.data'"), json!(null), "the debug file of another program");
    }
    let id = sandbox.commonest("build_id", "'perf.data'");
    let (first, rest) = id.as_str().unwrap().split_at(2);
    sandbox.sh(&format!("folder=root/usr/lib/debug/.build-id/{first}; mkdir -p $folder; mv kept $folder/{rest}.debug"));
    assert_eq!(hottest("samples('perf.data', symfs => 'root')"), expected);
    sandbox.sh("rm program");
    assert_eq!(hottest("samples('perf.data', symfs => 'root')"), expected, "the debug file alone");
}

#[test]
fn another_build_gives_no_names() {
    let Some(sandbox) = with_perf() else { return };
    sandbox.sh("perf --buildid-dir $PWD/cache record -q -o perf.data -e cpu-clock:u ./spin both 0.05");
    sandbox.record("--no-buildid -o no-ids.data", "./spin both 0.05");
    let places = "SELECT DISTINCT address, symbol FROM SOURCE WHERE dso = 'spin' ORDER BY 1";
    let places = |source: &str| sandbox.run(&places.replace("SOURCE", source));
    let before = places("'perf.data'").rows();
    sandbox.sh("mkdir -p kept root$PWD; cp spin root$PWD; mv spin kept; cc -O0 $FIXTURES/spin.c -o spin");

    let unnamed: Vec<_> = before.iter().map(|row| json!({"address": row["address"], "symbol": null})).collect();
    assert_eq!(places("'perf.data'").says("notice").says("build id differs").rows(), unnamed);
    assert!(places("'no-ids.data'").says("has changed").rows().iter().all(|row| row["symbol"].is_null()));
    assert_eq!(places("samples('perf.data', symfs => 'kept')").rows(), before);
    assert_eq!(places("samples('perf.data', symfs => 'root')").rows(), before);
    sandbox.sh("rm spin");
    assert_eq!(places("'perf.data'").says("not on this machine").rows(), unnamed);
    let cached = sandbox.sh(&format!(
        "PERF_BUILDID_DIR=cache {PERFQL} --format csv -c \"SELECT symbol FROM functions('perf.data') LIMIT 1\""
    ));
    assert_eq!(cached, "symbol\nhot\n");
    assert_eq!(
        sandbox.run("SELECT dso, count(*) FROM 'perf.data' GROUP BY ALL").stderr,
        "",
        "no binary is opened for dso"
    );
}

#[test]
fn stubs_the_vdso_and_generated_code_have_names() {
    let Some(sandbox) = with_perf() else { return };
    for flags in ["", if cfg!(target_arch = "x86_64") { "-fcf-protection -Wl,-z,ibtplt,-z,now" } else { "-Wl,-z,now" }]
    {
        sandbox.sh(&format!("cc -O1 -fno-builtin {flags} $FIXTURES/spin.c -o program"));
        sandbox.record("-F 10000", "./program library 0.2");
        let listing = sandbox.sh("objdump -d program | grep '@plt>:'");
        let stubs = sandbox.rows("SELECT DISTINCT address, symbol FROM 'perf.data' WHERE dso = 'program'");
        let mut checked = 0;
        for (start, name) in listing.lines().filter_map(|line| line.split_once(' ')) {
            let start = u64::from_str_radix(start, 16).unwrap();
            for stub in stubs.iter().filter(|stub| (start..start + 8).contains(&stub["address"].as_u64().unwrap())) {
                assert_eq!(stub["symbol"], name.trim_matches(['<', '>', ':']), "{flags}");
                checked += 1;
            }
        }
        if checked == 0 {
            skip_on_this_machine("this CPU took no sample in a PLT entry");
        }
    }
    let in_vdso = sandbox
        .run("SELECT count(symbol) AS named FROM 'perf.data' WHERE dso = '[vdso]' AND symbol LIKE '%clock_gettime'");
    assert!(!in_vdso.stderr.contains("no names"), "{in_vdso:?}");
    if in_vdso.rows()[0]["named"] == 0 {
        skip_on_this_machine("this kernel's vdso does its work in a function that has no symbol");
    }

    sandbox.record("", "./spin jit 0.05");
    let hottest = sandbox.commonest("[symbol, file]", "'perf.data'");
    std::fs::remove_file(hottest[1].as_str().filter(|file| file.starts_with("/tmp/perf-")).unwrap()).unwrap();
    assert_eq!(hottest[0], "JS:generated loop");
    sandbox.run("SELECT symbol FROM 'perf.data'").says("generated at run time");
}

#[test]
fn cpp_and_rust_names_are_demangled() {
    let Some(sandbox) = with_perf().filter(|_| has_program("c++") && has_program("rustc")) else { return };
    sandbox.write("a.cpp", "namespace ns { void work(int n) { for (volatile int i = 0; i < n;) i = i + 1; } } int main() { ns::work(5e7); }");
    sandbox.write(
        "b.rs",
        "#[inline(never)] fn work() { for i in 0..100_000_000 { std::hint::black_box(i); } } fn main() { work() }",
    );
    sandbox.sh("c++ a.cpp -o a; rustc -O b.rs");
    for (program, name) in [("./a", "ns::work(int)"), ("./b", "b::work")] {
        sandbox.record("", program);
        assert_eq!(sandbox.commonest("symbol", "'perf.data'"), name);
    }
}

#[test]
fn kernel_functions_are_those_that_perf_names() {
    let Some(sandbox) = with_perf() else { return };
    sandbox.sh(&format!("{RECORD} -e cpu-clock ./touch 20000"));
    let printed = sandbox
        .sh("perf script -F ip,sym,dso | awk '/kernel.kallsyms/ && !/unknown/ { print $1, $2 }' | LC_ALL=C sort -u");
    if printed.is_empty() {
        return skip("this user may not sample or name the kernel");
    }
    let ours = sandbox
        .rows("SELECT DISTINCT to_hex(ip) || ' ' || symbol AS line FROM 'perf.data' WHERE dso = '[kernel.kallsyms]'");
    let agreed = printed.lines().filter(|line| ours.contains(&json!({"line": line}))).count();
    // Among aliases, the choice may differ.
    assert!(agreed * 10 >= printed.lines().count() * 9, "{printed} {ours:?}");
}
