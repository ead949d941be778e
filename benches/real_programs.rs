//! `profile` on real programs with every function tracked: its counts of calls beside those of callgrind.

mod support;

use std::collections::HashMap;
use std::process::ExitCode;

use support::Bench;

const SQLITE: &str = r#"
#include <sqlite3.h>
#include <stdio.h>
static int print(void *_, int count, char **values, char **names) { return puts(values[0]) < 0; }
int main(void) {
  sqlite3 *db;
  sqlite3_open(":memory:", &db);
  return sqlite3_exec(db, "CREATE TABLE t(a, b); CREATE INDEX i ON t(b);"
    "WITH RECURSIVE n(x) AS (SELECT 1 UNION ALL SELECT x + 1 FROM n WHERE x < 30000) INSERT INTO t SELECT x, x * x % 997 FROM n;"
    "SELECT sum(a) FROM t GROUP BY b ORDER BY 1 LIMIT 3", print, 0, 0);
}
"#;

/// The calls of each address of one binary, from callgrind's uncompressed output.
fn calls_by_address(output: &str, binary: &str) -> HashMap<u64, u64> {
    let (mut calls, mut caller, mut callee) = (HashMap::new(), "", None);
    for (key, value) in output.lines().filter_map(|line| line.split_once('=')) {
        match key {
            "ob" => caller = value,
            "cob" => callee = Some(value),
            "calls" if callee.take().unwrap_or(caller) == binary => {
                let words: Vec<&str> = value.split_whitespace().collect();
                let address = u64::from_str_radix(words[1].trim_start_matches("0x"), 16).unwrap();
                *calls.entry(address).or_default() += words[0].parse::<u64>().unwrap();
            }
            _ => {}
        }
    }
    calls
}

fn main() -> ExitCode {
    let mut bench = Bench::new();
    bench.write("sqlite.c", SQLITE);
    bench.write("work.py", "import json\nprint(len(json.dumps({str(n): [n] * 5 for n in range(5000)}, indent=1)))\n");
    bench.sh(r#"cc -O2 sqlite.c -l:libsqlite3.a -lm -o sqlite; cp "$REPOSITORY/benches/support/mod.rs" some.rs"#);
    for (name, program, arguments) in [
        ("SQLite, linked statically", "./sqlite", ""),
        ("CPython", "/usr/bin/python3", "-B work.py"),
        ("rustfmt", "$(rustc --print sysroot)/bin/rustfmt", "--emit stdout some.rs"),
    ] {
        let program = bench.sh(&format!("realpath {program}")).trim().to_owned();
        let output = bench.sh(&format!(
            "PYTHONHASHSEED=0 valgrind --tool=callgrind --dump-instr=yes --compress-pos=no --compress-strings=no \
             --callgrind-out-file=counts {program} {arguments} > theirs; cat counts"
        ));
        let theirs = calls_by_address(&output, &program);
        let ours = bench.rows(&format!(
            "SELECT address, calls FROM profile('{program} {arguments}', summary => true, stdout => 'ours', \
             env => {{'PYTHONHASHSEED': '0'}})"
        ));
        let pair = |row: &serde_json::Value| Some((row["calls"].as_u64()?, *theirs.get(&row["address"].as_u64()?)?));
        let pairs: Vec<(u64, u64)> = ours.iter().filter_map(pair).collect();
        let calls: u64 = pairs.iter().map(|(ours, _)| ours).sum();
        let equal = pairs.iter().filter(|(ours, theirs)| ours == theirs).count();
        let prints_the_same = bench.run(&["cat", "ours"]) == bench.run(&["cat", "theirs"]);
        let figure = format!("{calls} calls; {equal} of {} counts equal", pairs.len());
        bench.target(&format!("{name}: prints the same"), figure, prints_the_same && equal > 0);
    }
    bench.finish()
}
