//! Times whole perfql processes against `perf report` and samply, on recordings of a program with 4,000 functions, and of node.
//!
//! `cargo bench --bench samples` records what it needs once, and keeps it under `target/tmp`.
//! `-- --large` also runs perfql on recordings ten times the size (3 GB), to show how time and memory grow.

mod support;

use std::fmt::Write;
use std::path::Path;
use std::process::ExitCode;

use support::{Bench, PERFQL, medians};

const LAYERS: usize = 8;
const WIDTH: usize = 500;
const ROUNDS: usize = 5;

const FOLDER: &str = concat!(env!("CARGO_TARGET_TMPDIR"), "/samples");

struct Recording {
    name: &'static str,
    samples: u64,
    frequency: u64,
    options: &'static [&'static str],
    /// It runs for as many seconds as its next argument says.
    command: &'static str,
}

const FLAT: Recording =
    Recording { name: "flat", samples: 1_000_000, frequency: 20_000, options: &[], command: "layers" };
const COMPRESSED: Recording = Recording { name: "compressed", options: &["-z"], ..FLAT };
const FRAME_POINTERS: Recording = Recording { name: "fp", samples: 600_000, options: &["-g"], ..FLAT };
const DWARF: Recording =
    Recording { name: "dwarf", samples: 20_000, frequency: 4000, options: &["--call-graph", "dwarf"], ..FLAT };
const NODE: Recording =
    Recording { name: "node", samples: 200_000, frequency: 20_000, options: &["-g"], command: "busy.js" };

/// It keeps V8's parser, compilers, collector and regular expressions busy.
const NODE_SCRIPT: &str = r#"#!/usr/bin/env -S node --perf-basic-prof --no-logfile-per-isolate --logfile=/dev/null
for (let round = 0, end = Date.now() + 1000 * process.argv[2]; Date.now() < end; round++) {
  const make = new Function('n', `return Array.from({length: n}, (_, i) => ({id: i * ${round} % 977, name: 'item ' + i}))`);
  const text = JSON.stringify(make(3000).sort((a, b) => a.id - b.id)).replace(/item (\d+)/g, '$1');
  new Map(JSON.parse(require('zlib').inflateSync(require('zlib').deflateSync(text))).map(item => [item.name, item]));
}
"#;

const TOP_FUNCTIONS: &str =
    "SELECT dso, symbol, sum(period) AS cost FROM '{}' GROUP BY ALL ORDER BY cost DESC LIMIT 20";
const TOP_LINES: &str =
    "SELECT source_file, line, sum(period) AS cost FROM '{}' GROUP BY ALL ORDER BY cost DESC LIMIT 20";
const TOP_BY_FUNCTIONS: &str = "SELECT dso, symbol, self FROM functions('{}') LIMIT 20";
const SELF_AND_TOTAL: &str = "SELECT dso, symbol, self, total FROM functions('{}') ORDER BY total DESC LIMIT 20";
/// It also has each function's source file, which perf does not look up.
const ALL_COLUMNS: &str = "FROM functions('{}') ORDER BY total DESC LIMIT 20";

/// The question, its recording, perfql's query, perf's option, and the least ratio that is acceptable, if there is one.
const CASES: [(&str, Recording, &str, &str, Option<f64>); 9] = [
    ("top functions, by GROUP BY", FLAT, TOP_FUNCTIONS, "--no-children", Some(15.0)),
    ("top functions, by functions", FLAT, TOP_BY_FUNCTIONS, "--no-children", Some(15.0)),
    ("top source lines", FLAT, TOP_LINES, "--no-children", Some(7.0)),
    ("self and total, frame pointers", FRAME_POINTERS, SELF_AND_TOTAL, "--children", Some(25.0)),
    ("the same, with source files", FRAME_POINTERS, ALL_COLUMNS, "--children", None),
    ("self and total, DWARF", DWARF, SELF_AND_TOTAL, "--children", Some(12.0)),
    ("top functions, compressed", COMPRESSED, TOP_FUNCTIONS, "--no-children", None),
    ("top functions of node", NODE, TOP_FUNCTIONS, "--no-children", None),
    ("self and total of node", NODE, SELF_AND_TOTAL, "--children", None),
];

/// Each function works a little, then calls one of two in the next layer. The last layer calls libc.
fn source() -> String {
    let mut random = fastrand::Rng::with_seed(1);
    let mut c = String::from(
        "#include <stdlib.h>\n#include <string.h>\n#include <time.h>\ntypedef unsigned long word;\nvoid *volatile kept;\n\
         static inline word mix(word x, word k) {\n  x ^= x >> 29;\n  return x * k + 1;\n}\n",
    );
    for (layer, index) in (0..LAYERS).rev().flat_map(|layer| (0..WIDTH).map(move |index| (layer, index))) {
        let (rounds, key, next) = (random.u32(4..40), random.u64(..) | 1, layer + 1);
        let call = match [random.usize(..WIDTH), random.usize(..WIDTH)] {
            _ if next == LAYERS => "kept = memset(malloc(x % 900 + 1), 1, x % 900 + 1);\n  free(kept);".to_owned(),
            [a, b] => format!("x = x >> 40 & 1 ? f{next}_{a}(x) : f{next}_{b}(x);"),
        };
        let work = format!("for (int i = 0; i < {rounds}; i++)\n    x = mix(x, {key}ul);");
        writeln!(
            c,
            "__attribute__((noinline)) word f{layer}_{index}(word x) {{\n  {work}\n  {call}\n  return x + 1;\n}}"
        )
        .unwrap();
    }
    let entries: Vec<String> = (0..WIDTH).map(|index| format!("f0_{index}")).collect();
    writeln!(c, "word (*entries[])(word) = {{{}}};", entries.join(", ")).unwrap();
    c + &format!(
        "int main(int argc, char **argv) {{\n  word x = 1;\n  while (clock() < atof(argv[1]) * CLOCKS_PER_SEC)\n    \
         for (int i = 0; i < 10000; i++)\n      x = entries[(x >> 20) % {WIDTH}](x + i);\n}}\n"
    )
}

/// The path of the recording, which is kept for the next run.
fn record(bench: &Bench, recording: &Recording, scale: u64) -> String {
    let (layers, path) = (format!("{FOLDER}/layers"), format!("{FOLDER}/{}-{scale}.data", recording.name));
    if !Path::new(&layers).exists() {
        std::fs::write(format!("{layers}.c"), source()).unwrap();
        bench.run(&["cc", "-O1", "-g", "-fno-omit-frame-pointer", &format!("{layers}.c"), "-o", &layers]);
        bench.write("busy.js", NODE_SCRIPT);
        bench.run(&["install", "busy.js", FOLDER]);
    }
    if !Path::new(&path).exists() {
        // Two processes halve the wait.
        let (script, seconds) =
            (r#""$0" $1 & "$0" $1; wait"#, (recording.samples * scale / recording.frequency) as f64 / 2.0);
        let (frequency, seconds) = (recording.frequency.to_string(), seconds.to_string());
        // perf keeps its copies under `HOME`.
        let home = format!("HOME={}", bench.folder().display());
        let mut perf =
            vec!["env", &home, "perf", "record", "-e", "cpu-clock", "-m", "1024", "-F", &frequency, "-o", &path];
        perf.extend(recording.options);
        bench.run(&[&perf[..], &["sh", "-c", script, &format!("{FOLDER}/{}", recording.command), &seconds]].concat());
    }
    path
}

fn main() -> ExitCode {
    let mut bench = Bench::new();
    // perf's copies of the binaries and of the kernel's symbols are kept with the recordings, as they are for a user.
    bench.sh(&format!("mkdir -p '{FOLDER}/cache'; ln -s '{FOLDER}/cache' .debug"));
    let is_large = std::env::args().any(|argument| argument == "--large");
    for (question, recording, query, option, floor) in CASES {
        let measure = |bench: &Bench, scale| {
            let path = record(bench, &recording, scale);
            let sql = query.replace("{}", &path);
            let what = format!("{question}, {} samples", bench.number(&format!("SELECT count(*) FROM '{path}'")));
            (what, bench.megabytes(&sql), sql, path)
        };
        let milliseconds = |bench: &Bench, words: &[&str]| bench.seconds(words) * 1e3;

        let (what, memory, sql, path) = measure(&bench, 1);
        let perfql = [PERFQL, "--format", "csv", "-c", &sql];
        let perf =
            ["perf", "report", "--stdio", "-g", "none", "--no-inline", "--sort", "dso,symbol", option, "-i", &path];
        let [ours, theirs] = medians(ROUNDS, [&|| milliseconds(&bench, &perfql), &|| milliseconds(&bench, &perf)]);
        let samply = milliseconds(
            &bench,
            &["samply", "import", "--save-only", "--unstable-presymbolicate", "-o", "x.json", &path],
        );
        let (ratio, aim) = (theirs / ours, floor.map(|floor| format!(" ({floor} or more)")).unwrap_or_default());
        let figure =
            format!("{ours:.0} ms, {memory:.0} MB; samply {samply:.0} ms; perf {theirs:.0} ms: {ratio:.1}{aim} ");
        bench.target(&what, figure, ratio >= floor.unwrap_or(1.0));

        if is_large && floor.is_some() {
            let (what, memory, sql, _) = measure(&bench, 10);
            let [large] = medians(ROUNDS, [&|| milliseconds(&bench, &[PERFQL, "--format", "csv", "-c", &sql])]);
            let figure = format!("{large:.0} ms (under {:.0}), {memory:.0} MB (under 300)", 10.0 * ours);
            bench.target(&what, figure, large < 10.0 * ours && memory < 300.0);
        }
    }
    bench.finish()
}
