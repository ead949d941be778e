//! Past each limit of docs/sql.md there is a quick refusal, and below it an answer.

use crate::support::{PERFQL, Ran, Sandbox};

/// Runs a file of statements in 2 GiB of data and 20 s of CPU time, however loaded the machine is.
fn capped(sandbox: &Sandbox, flags: &str, sql: &str) -> Ran {
    sandbox.write("x.sql", sql);
    let script =
        format!("ulimit -d 2097152 -t 20; TOKIO_WORKER_THREADS=2 TMPDIR=$PWD exec {PERFQL} --format jsonl {flags}");
    let output = sandbox.command("bash").args(["-c", &script]).output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    Ran { status: output.status.code(), stdout: text(output.stdout), stderr: text(output.stderr) }
}

#[track_caller]
fn refused(sandbox: &Sandbox, sql: &str, message: &str) {
    let ran = capped(sandbox, "x.sql", sql);
    let start = |text: &str| text.chars().take(300).collect::<String>();
    assert!(
        ran.status == Some(1) && ran.stderr.contains(message),
        "{}: {:?} {}",
        start(sql),
        ran.status,
        start(&ran.stderr)
    );
}

fn nested(open: &str, inner: &str, close: &str, depth: usize) -> String {
    format!("SELECT {}{inner}{} AS v", open.repeat(depth), close.repeat(depth))
}

#[test]
fn a_statement_past_a_limit_is_refused() {
    let sandbox = Sandbox::new();
    let doubling: String = (0..40).map(|n| format!(", t{} AS (FROM t{n} UNION ALL FROM t{n})", n + 1)).collect();
    for (sql, message) in [
        (format!("SELECT '{}'", "x".repeat(4 << 20)), "limit of 4 MiB"),
        (nested("(", "1", ")", 50_000), "nested over 200 deep"),
        (nested("- ", "1", "", 900), "nested too deeply"),
        (nested("CAST(", "1 +", "", 40), "nested over 16 deep"),
        (nested("CASE WHEN true THEN ", "1 +", " END", 40), "nested over 16 deep"),
        (nested("", "1", " + 1", 50_000), "over 1000 operators"),
        (nested("", "1", "::INT", 2000), "over 1000 operators"),
        (nested("(", "1", &format!("{})", " + 1".repeat(900)), 20), "over 1000 operators"),
        (nested("", "1", " UNION SELECT 1", 5000), "over 1000 unions"),
        (format!("WITH t0 AS (SELECT 1 AS a){doubling} FROM t40"), "over 20000 steps"),
    ] {
        refused(&sandbox, &sql, message);
    }
    for (endless, message) in [("</dev/zero", "4 MiB"), ("< <(yes 'SELECT 1')", "4 MiB"), ("/dev/zero", "256 MiB")] {
        assert_ne!(capped(&sandbox, endless, "").says(message).status, Some(0));
    }
}

#[test]
fn a_large_statement_within_the_limits_runs() {
    let sandbox = Sandbox::new();
    let items: Vec<String> = (0..3000).map(|item| format!("-{item} - 1")).collect();
    for (sql, value) in [
        (nested("(", "1", ")", 150), 1),
        (nested("CASE WHEN false THEN 0 ELSE ", "2", " END", 16), 2),
        (nested("", "0", " + 1", 300), 300),
        (format!("SELECT cardinality([{}]) AS v", items.join(", ")), 3000),
        (format!("SELECT length('{}') AS v", "x".repeat(1 << 20)), 1 << 20),
    ] {
        assert_eq!(capped(&sandbox, "x.sql", &sql).rows()[0]["v"], value);
    }
}

#[cfg(target_arch = "x86_64")]
#[test]
fn a_sweep_or_a_search_past_its_limit_is_refused_or_cut_short() {
    let sandbox = Sandbox::new();
    for (call, message) in [
        ("benchmark('nop', data => {rdi: range(1, 10000000000)})", "over 1000000 items"),
        ("benchmark('nop', data => {rdi: range(999), rsi: range(999), rdx: range(999)})", "the limit is 2000"),
        ("benchmark('nop', config => {seed: range(9999), code: range(1, 4000)})", "the limit is 2000"),
        ("benchmark('nop', inputs => {rdi: range(999), rsi: range(999)})", "the limit is 65536"),
        ("benchmark('nop', samples => 100000000000)", "to 1000000"),
        ("paths('nop', data => {rdi: range(999), rsi: range(999)})", "at most 1024"),
        ("analyze('.fill 3000000000, 1, 0x90')", "limit of 8 MiB"),
        ("benchmark('.rept 10000000000; nop; .endr')", "limit of 8 MiB"),
        ("paths('nop', max_paths => 1000000)", "to 100000"),
    ] {
        refused(&sandbox, &format!("FROM {call}"), message);
    }
    let endless = "SELECT bool_or(exhaustive) AS all_seen FROM paths('2: imul rdi, rdi; add rdi, rsi; jnz 2b', budget => '100ms')";
    assert_eq!(capped(&sandbox, "x.sql", endless).rows()[0]["all_seen"], false);
}

#[test]
fn a_binary_that_would_inflate_past_its_limit_is_refused() {
    let sandbox = Sandbox::new();
    sandbox.sh("echo 'int main(void) { return 0; }' | cc -x c - -o plain; head -c 80M /dev/zero > zeros
         objcopy --add-section .debug_info=zeros plain; objcopy --compress-debug-sections=zlib plain bomb");
    refused(&sandbox, "FROM symbols('bomb')", "would take 80 MiB");
}

#[test]
fn a_stack_of_any_depth_is_summed_and_drawn() {
    let sandbox = Sandbox::new();
    let sql = "CREATE TABLE s AS SELECT 'e' AS event, 1 AS period, array_repeat('f', 100000) AS stack;
               COPY s TO 'x.svg'; COPY s TO 'x.html'; COPY s TO 'x.pprof'; COPY s TO 'x.json.gz';
               SELECT max(depth) AS depth FROM call_tree(s)";
    assert_eq!(capped(&sandbox, "x.sql", sql).rows()[0]["depth"], 99_999);
    assert!(sandbox.sh("cat x.svg").contains("outermost 256 of 100000"));
}

#[test]
fn under_a_memory_limit_a_sort_spills_and_a_join_fails_cleanly() {
    let sandbox = Sandbox::new();
    let rows = "(SELECT value, repeat('x', 200) || value AS text FROM range(300000))";
    let sort = format!("SELECT value FROM (FROM {rows} ORDER BY text DESC OFFSET 299999)");
    assert_eq!(capped(&sandbox, "--memory-limit 30M x.sql", &sort).rows()[0]["value"], 0);
    for sql in [
        format!("SELECT count(*) FROM {rows} a JOIN {rows} b USING (text)"),
        "COPY (FROM range(100000000)) TO 'x.svg'".into(),
    ] {
        let ran = capped(&sandbox, "--memory-limit 10M x.sql", &sql);
        assert!(ran.status == Some(1) && ran.stderr.contains("--memory-limit"), "{ran:?}");
    }
    assert_eq!(sandbox.sh("ls -A"), "x.sql\n");
}
