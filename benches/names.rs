//! The names of real programs' samples: beside those that perf gives for the same recording, and where perf has none.

mod support;

use std::collections::HashMap;
use std::process::ExitCode;

use perfql_binary::demangle;
use support::{Bench, PERFQL};

const AGREEMENT_TARGET: f64 = 0.999;
const NAMED_TARGET: f64 = 0.99;
/// With fewer, a single sample would decide the first target.
const MIN_SAMPLES: usize = 2000;

/// The server listens on a socket in the scratch folder alone.
const REDIS: &str = "
redis-server --port 0 --unixsocket redis.sock --save '' > /dev/null &
trap 'kill $!; wait' EXIT
until [ -S redis.sock ]; do sleep 0.1; done
redis-benchmark -s redis.sock -q -P 32 -r 100000 -n 300000 -t set,get,lpush,sadd,hset,zadd > /dev/null
";

const JAVASCRIPT: &str = r"
const words = require('fs').readFileSync('text.md', 'utf8').split(/\W+/);
for (let round = 0; round < 400; round++) {
  const counts = new Map();
  for (const word of words) counts.set(word.toLowerCase(), (counts.get(word.toLowerCase()) ?? 0) + 1);
  const sorted = [...counts].sort((a, b) => b[1] - a[1] || a[0].localeCompare(b[0]));
  require('util').inspect(JSON.parse(JSON.stringify(sorted)), { maxArrayLength: 500 });
}
";

/// It compiles itself again and again, so most of the work is javac's.
const JAVA: &str = r#"
class Work {
    public static void main(String[] arguments) {
        for (int round = 0; round < 60; round++) {
            javax.tools.ToolProvider.getSystemJavaCompiler().run(null, null, null, "-d", "classes", "Work.java");
        }
    }
}
"#;

const PYTHON: &str = "
import ast, glob, os
for path in glob.glob(os.path.dirname(ast.__file__) + '/*.py') * 3:
    ast.dump(ast.parse(open(path, 'rb').read()))
";

const SQLITE: &str = r#"
#include <sqlite3.h>
int main(void) {
  sqlite3 *db;
  sqlite3_open(":memory:", &db);
  return sqlite3_exec(db, "CREATE TABLE t(a, b); CREATE INDEX i ON t(b);"
    "WITH RECURSIVE n(x) AS (SELECT 1 UNION ALL SELECT x + 1 FROM n WHERE x < 1000000) INSERT INTO t SELECT x, x * x % 997 FROM n;"
    "SELECT sum(a) FROM t GROUP BY b", 0, 0, 0);
}
"#;

/// `mini` is built as Fedora builds its packages. `root` is a container's whole file system.
const BUILD: &str = r#"
cat "$REPOSITORY"/docs/*.md > text.md
cp -r "$REPOSITORY/src" rust
cp -rL "$(go env GOROOT)/src/net" go
HOME=$PWD go build -o gofmt cmd/gofmt
HOME=$PWD go build -ldflags='-s -w' -o stripped-gofmt cmd/gofmt
cc -O2 -static sqlite.c -lsqlite3 -lm -o sqlite
objcopy --only-keep-debug sqlite symbols; strip --strip-debug symbols; xz symbols
strip sqlite -o mini; objcopy --add-section .gnu_debugdata=symbols.xz mini
mkdir root; mv sqlite root
"#;

/// What a tool says of a sample.
struct Name {
    symbol: String,
    /// From the start of its function.
    offset: Option<u64>,
}

impl Name {
    /// Two symbols that start at one address are aliases.
    fn is_same_function(&self, other: &Self) -> bool {
        self.symbol == other.symbol || self.offset.is_some() && self.offset == other.offset
    }
}

/// The samples that have a name, by thread and time.
type Names = HashMap<(i64, u64), Name>;

fn perfs_names(bench: &Bench) -> Names {
    let parse = |line: &str| {
        let (sample, frame) = line.split_once(": ")?;
        let (tid, seconds) = sample.trim().split_once(' ')?;
        let (_ip, function) = frame.trim().split_once(' ')?;
        let (symbol, offset) = function.rsplit_once("+0x")?;
        let name = Name { symbol: demangle(symbol).into_owned(), offset: u64::from_str_radix(offset, 16).ok() };
        Some(((tid.parse().ok()?, seconds.trim().replace('.', "").parse().ok()?), name))
    };
    bench
        .sh("perf --buildid-dir .debug script --ns --no-demangle -F tid,time,ip,sym,symoff")
        .lines()
        .filter_map(parse)
        .collect()
}

/// A function that is only called by its address has no name here.
fn our_names(bench: &Bench) -> Names {
    let rows = bench.rows(
        "SELECT tid, time, symbol, address, frames[-1].function_address AS start FROM 'perf.data'
         WHERE symbol NOT LIKE '%+0x%'",
    );
    let parse = |row: &serde_json::Value| {
        let offset = row["address"].as_u64().zip(row["start"].as_u64()).map(|(address, start)| address - start);
        Some(((row["tid"].as_i64()?, row["time"].as_u64()?), Name { symbol: row["symbol"].as_str()?.into(), offset }))
    };
    rows.iter().filter_map(parse).collect()
}

fn compare(bench: &mut Bench, what: &str) {
    let (theirs, ours) = (perfs_names(bench), our_names(bench));
    let (mut unnamed, mut other) = (0, 0);
    for (sample, name) in &theirs {
        match ours.get(sample) {
            None => unnamed += 1,
            Some(own) if !own.is_same_function(name) => other += 1,
            Some(_) => {}
        }
    }
    let share = 1.0 - f64::from(unnamed + other) / theirs.len() as f64;
    let figure = format!("{:.2}% of {}; {other} differ, {unnamed} unnamed", 100.0 * share, theirs.len());
    bench.target(what, figure, share >= AGREEMENT_TARGET && theirs.len() >= MIN_SAMPLES);
    for row in bench.rows("SELECT DISTINCT pid FROM 'perf.data' WHERE dso LIKE 'perf-%.map'") {
        _ = std::fs::remove_file(format!("/tmp/perf-{}.map", row["pid"]));
    }
}

fn sample(bench: &Bench, command: &str) {
    bench.write("command.sh", command);
    let sampling = "sampling('sh command.sh', events => 'cpu-clock:u', save => 'perf.data')";
    bench.run(&[PERFQL, "-c", &format!("SELECT count(*) FROM {sampling}")]);
}

fn main() -> ExitCode {
    let mut bench = Bench::new();
    for (file, text) in [("work.js", JAVASCRIPT), ("Work.java", JAVA), ("work.py", PYTHON), ("sqlite.c", SQLITE)] {
        bench.write(file, text);
    }
    bench.sh(BUILD);
    for (program, command) in [
        ("Redis", REDIS),
        ("node", "node --perf-basic-prof work.js"),
        ("Java", "java -XX:+UnlockDiagnosticVMOptions -XX:+DumpPerfMapAtExit Work.java"),
        ("CPython", "/usr/bin/python3 -B work.py"),
        ("gofmt", "./gofmt -s go go go > /dev/null"),
        ("rustfmt", "find rust -name '*.rs' | xargs rustfmt --edition 2024 --emit stdout > /dev/null"),
    ] {
        sample(&bench, command);
        compare(&mut bench, &format!("{program}, by sampling: as perf names them"));
        bench.sh("perf record -o perf.data -q -N --no-bpf-event -e cpu-clock:u sh command.sh");
        compare(&mut bench, &format!("{program}, by perf record: as perf names them"));
    }
    for (what, command, binary) in [
        ("Stripped Go", "./stripped-gofmt -s go go go > /dev/null", "stripped-gofmt"),
        ("MiniDebugInfo", "./mini", "mini"),
        ("A container that has ended", "unshare --map-root-user --mount --pid --fork chroot root /sqlite", "root"),
    ] {
        sample(&bench, command);
        bench.sh(&format!("rm -r {binary}"));
        let all = bench.number("SELECT count(*) FROM 'perf.data'");
        let [ours, theirs] = [our_names(&bench), perfs_names(&bench)].map(|names| names.len() as f64 / all);
        let figure = format!("{:.2}% of {all}; perf {:.2}%", 100.0 * ours, 100.0 * theirs);
        bench.target(&format!("{what}: named"), figure, ours >= NAMED_TARGET && all >= MIN_SAMPLES as f64);
    }
    bench.finish()
}
