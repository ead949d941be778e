//! `analyze`, against objdump and llvm-mca.

use std::collections::BTreeMap;

use serde_json::json;

use crate::paths::build;
use crate::support::recording::{with_perf, with_programs};
use crate::support::{PERFQL, Sandbox, has_program};

/// Each instruction's length, by its address.
fn objdump(sandbox: &Sandbox, arguments: &str) -> BTreeMap<u64, u64> {
    let instruction = |line: &str| {
        let (address, rest) = line.trim().split_once(":\t")?;
        Some((u64::from_str_radix(address, 16).ok()?, rest.split('\t').next()?.split_whitespace().count() as u64))
    };
    sandbox.sh(&format!("objdump --insn-width=16 {arguments}")).lines().filter_map(instruction).collect()
}

fn listed(sandbox: &Sandbox, target: &str) -> Vec<(u64, u64)> {
    let ran = sandbox.perfql(&["--format", "csv", "-c", &format!("SELECT address, size FROM analyze('{target}')")]);
    let pair = |line: &str| line.split_once(',').map(|(a, b)| (a.parse().unwrap(), b.parse().unwrap())).unwrap();
    ran.stdout.lines().skip(1).map(pair).collect()
}

#[test]
fn all_of_libc_agrees_with_objdump_and_has_costs() {
    let sandbox = Sandbox::new();
    let libc = sandbox.sh("cc -print-file-name=libc.so.6").trim().to_owned();
    let (theirs, rows) = (objdump(&sandbox, &format!("-d {libc}")), listed(&sandbox, &libc));
    let ours = BTreeMap::from_iter(rows.iter().copied());
    assert_eq!(ours.len(), rows.len(), "an instruction is listed twice");
    // objdump joins `fwait` to the x87 instruction after it.
    let is_fwait_pair =
        |address: u64| [address, address - 1].iter().any(|at| ours.get(at) == Some(&1) && theirs.get(at) > Some(&2));
    let differing: Vec<_> =
        ours.iter().filter(|(at, size)| theirs.get(at) != Some(size) && !is_fwait_pair(**at)).collect();
    assert!(differing.is_empty(), "{differing:x?}");
    for symbol in sandbox.sh(&format!("nm -D -S --defined-only {libc}")).lines().filter(|line| line.contains(" T ")) {
        let [start, size] = [0, 1].map(|at| u64::from_str_radix(symbol.split(' ').nth(at).unwrap(), 16).unwrap());
        assert!(theirs.range(start..start + size).all(|(address, _)| ours.contains_key(address)), "{symbol}");
    }
    for cpu in ["skylake", "znver2", "sapphirerapids"] {
        let row = sandbox
            .row(&format!("SELECT count(latency) / count(*) AS share FROM analyze('{libc}', cpu_model => '{cpu}')"));
        assert!(row["share"].as_f64().unwrap() >= 0.99, "{cpu}: {row}");
    }
}

#[test]
fn llvm_mca_reads_every_kind_of_instruction_in_libc_and_gives_the_same_costs() {
    if !has_program("llvm-mca-22") {
        return;
    }
    let sandbox = Sandbox::new();
    let forms = "CREATE TABLE forms AS SELECT min(assembly) AS assembly, latency, uops \
        FROM analyze('libc.so.6', cpu_model => 'icelake-server') GROUP BY mnemonic, size, latency, uops";
    sandbox.sh(&format!(
        "{PERFQL} --format asm -c \"{forms}; FROM forms\" | llvm-mca-22 -mcpu=icelake-server -iterations=1 > /dev/null"
    ));
    let snippet = "imul rax, rbx; add rax, [rdi]; vmulpd ymm0, ymm1, ymm2; xor ecx, ecx; lea rax, [rax+rbx*2+1]; divsd xmm0, xmm1";
    for cpu in ["skylake", "znver4", "alderlake"] {
        let call = format!("analyze('{snippet}', cpu_model => '{cpu}')");
        let report = sandbox
            .sh(&format!("{PERFQL} --format asm -c \"FROM {call}\" | llvm-mca-22 -mcpu={cpu} -instruction-tables"));
        let theirs = report.lines().skip_while(|line| !line.ends_with("Instructions:")).skip(1);
        for (row, line) in sandbox.rows(&format!("SELECT uops, latency, throughput FROM {call}")).iter().zip(theirs) {
            let figures: Vec<f64> = line.split_whitespace().take(3).map(|figure| figure.parse().unwrap()).collect();
            assert_eq!(
                ["uops", "latency", "throughput"].map(|name| row[name].as_f64().unwrap())[..],
                figures,
                "{cpu}: {line}"
            );
        }
    }
}

#[test]
fn a_function_is_listed_with_its_cold_part_even_when_stripped() {
    let sandbox = build("gcc -O2");
    let parts =
        ["has_cold_part", "has_cold_part.cold"].map(|name| objdump(&sandbox, &format!("--disassemble={name} a.out")));
    let expected: Vec<(u64, u64)> = parts.iter().flatten().map(|(address, size)| (*address, *size)).collect();
    assert!(!parts[1].is_empty());
    assert_eq!(listed(&sandbox, "a.out:has_cold_part"), expected);
    sandbox.sh("strip a.out -o stripped");
    assert_eq!(listed(&sandbox, &format!("stripped:{:#x}", expected[0].0)), expected);
    let calls =
        sandbox.rows("SELECT name, symbol, source_text FROM analyze('a.out') WHERE callee = 'complain' ORDER BY index");
    assert_eq!(
        calls[1],
        json!({"name": "has_cold_part", "symbol": "has_cold_part.cold", "source_text": "complain(x + 1);"})
    );
}

#[test]
fn labels_and_regions_of_assembly_files_are_followed_through_tables() {
    let sandbox = Sandbox::new();
    sandbox.write(
        "f.s",
        "pick: and edi, 1; lea rdx, [rip + table]; movsxd rax, dword ptr [rdx + rdi * 4]; add rax, rdx; jmp rax
         other: hlt
         hot_begin: inc eax; jz far_away
         back: dec eax
         hot_end: ret
         one: neg eax; ret
         far_away: not eax; jmp back
         .section .rodata; table: .long hot_begin - table, one - table\n",
    );
    let mnemonics = |target: &str| {
        sandbox.row(&format!("SELECT string_agg(mnemonic || block, ' ' ORDER BY index) AS all FROM analyze('{target}')"))["all"].clone()
    };
    assert_eq!(mnemonics("f.s:pick"), "and0 lea0 movsxd0 add0 jmp0 inc1 je1 dec2 ret2 neg3 ret3 not4 jmp4");
    assert_eq!(mnemonics("f.s:hot_begin..hot_end"), "inc0 je0 dec1 not2 jmp2");
    assert_eq!(mnemonics("1: dec ecx; jnz 1b; .byte 6; nop"), "dec0 jne0 nop2");
    assert_eq!(sandbox.row("SELECT count(*) AS n FROM analyze('f.s')")["n"], 14);
}

#[test]
fn instructions_carry_the_inputs_that_reach_them() {
    let sandbox = build("gcc -O0");
    let reached = |value: i64| {
        let query = format!(
            "SELECT max(source_text) AS line FROM analyze('a.out:fizz_buzz') WHERE data.rdi = [{value}] AND mnemonic = 'mov'"
        );
        sandbox.row(&query)["line"].clone()
    };
    assert_eq!(reached(15), "if (n % 15 == 0) return 3;");
    assert_eq!(reached(5), "if (n % 5 == 0) return 2;");
    let first = sandbox.row("SELECT data FROM analyze('a.out:fizz_buzz') WHERE index = 0 AND array_has(data.rdi, 15)");
    assert_eq!((&first["data"]["rdi"], &first["data"]["rsi"]), (&json!([1, 3, 5, 15]), &json!(null)));
    let store = sandbox.row("SELECT memory FROM analyze('mov word ptr [rdi + 2], -3')");
    assert_eq!(store["memory"], json!([{"address": 0x500_0000_1002u64, "size": 2, "access": "write", "value": -3}]));
    // Exploring this one gives a notice, so its absence shows that nothing was explored.
    assert!(sandbox.run("SELECT data FROM analyze('a.out:sum_list')").stderr.contains("more paths"));
    assert_eq!(sandbox.run("SELECT assembly FROM analyze('a.out:sum_list')").stderr, "");
}

#[test]
fn mistakes_are_named() {
    let sandbox = build("gcc -O1");
    sandbox.fails("FROM analyze('a.out:fiz_buzz')", &["fizz_buzz"]);
    sandbox.fails("FROM analyze('missing.out')", &["missing.out does not exist"]);
    sandbox.fails("FROM analyze('nop', cpu_model => 'z80')", &["'skylake'", "'znver3'"]);
    sandbox.fails("FROM analyze('nop', recording => (SELECT 1))", &["no file column"]);
    assert!(sandbox.perfql(&["--format", "asm", "-c", "SELECT 1"]).stderr.contains("column named assembly"));
    assert_eq!(sandbox.perfql(&["--no-run", "-c", "FROM paths('a.out:never_ends')"]).status, Some(0));
}

#[test]
fn each_sample_lands_on_the_instruction_that_perf_annotate_gives_it() {
    let Some(sandbox) = with_perf() else { return };
    sandbox.sh("cc -O1 -g -no-pie $FIXTURES/spin.c -o fixed; cc -O1 -g -shared -fPIC -Dmain=run $FIXTURES/spin.c -o libspin.so");
    sandbox.sh("echo 'int run(); int main(int n, char **words) { return run(n, words); }' | cc -xc - -xnone ./libspin.so -o loader");
    for (program, file) in [("spin", "spin"), ("fixed", "fixed"), ("loader", "libspin.so")] {
        sandbox.record("", &format!("./{program} both 0.2"));
        let annotated = |line: &str| {
            let mut fields = line.split(':').map(str::trim);
            Some((
                fields.next()?.parse::<i64>().ok().filter(|n| *n > 0)?,
                u64::from_str_radix(fields.next()?, 16).ok()?,
            ))
        };
        let theirs = sandbox.sh("perf annotate -i perf.data --stdio --show-nr-samples --no-source -s hot");
        let theirs: Vec<_> =
            theirs.lines().filter_map(annotated).map(|(n, address)| json!({"address": address, "n": n})).collect();
        assert!(!theirs.is_empty());
        let joined = format!(
            "SELECT address, count(*) AS n FROM analyze('{file}:hot') JOIN 'perf.data' USING (file, address) GROUP BY ALL"
        );
        assert_eq!(sandbox.rows(&format!("{joined} ORDER BY address")), theirs, "{file}");
        // By its build id, a copy matches too.
        sandbox.sh(&format!("cp {file} copy"));
        assert_eq!(
            sandbox.rows(
                "SELECT address, samples AS n FROM analyze('copy:hot', recording => 'perf.data') WHERE samples > 0"
            ),
            theirs
        );
    }
    let report = sandbox.perfql(&["--format", "jsonl", "report", "annotate", "--set", "target=copy:hot"]).rows();
    assert!((report.iter().filter_map(|row| row["percent"].as_f64()).sum::<f64>() - 100.0).abs() < 0.1);
    assert!(report.iter().any(|row| row["source"].as_str().is_some_and(|text| text.ends_with("LINE:churn"))));
}

#[test]
fn a_recording_adds_a_column_for_each_event() {
    let Some(sandbox) = with_programs() else { return };
    let live = "sampling('./spin both 0.1', events => ['cpu-clock', 'task-clock'], period => 500000";
    let totals = |rows: &str| {
        format!(
            "SELECT sum(cpu_clock + task_clock) / sum(samples) AS period FROM analyze('spin:hot', recording => {rows});"
        )
    };
    let sources = [
        &format!("{live}, save => 'two.data')"),
        "'two.data'",
        "stored",
        "(FROM 'two.data' WHERE event = 'task-clock')",
    ];
    let statements = [
        totals(sources[0]),
        "CREATE TABLE stored AS FROM 'two.data';".into(),
        sources[1..].iter().map(|rows| totals(rows)).collect(),
    ];
    assert_eq!(sandbox.rows(&statements.concat()), vec![json!({"period": 500_000.0}); 4]);
}

#[test]
fn the_model_report_pairs_each_instruction_with_its_measurement() {
    let rows =
        Sandbox::new().perfql(&["--format", "jsonl", "report", "model", "--set", "code=imul rax,rax; not rax"]).rows();
    assert_eq!(Vec::from_iter(rows.iter().map(|row| &row["assembly"])), ["imul rax, rax", "not rax"]);
    assert!(
        rows[0]["latency"].as_f64() > rows[1]["latency"].as_f64()
            && rows[0]["measured"].as_f64() > rows[1]["measured"].as_f64()
    );
}
