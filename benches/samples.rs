//! Times whole perfql processes against `perf report` on recordings of a program with 4,000 functions.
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

struct Recording {
    name: &'static str,
    samples: u64,
    frequency: u64,
    call_graph: Option<&'static str>,
}

const FLAT: Recording = Recording { name: "flat", samples: 1_000_000, frequency: 50_000, call_graph: None };
const FRAME_POINTERS: Recording = Recording { name: "fp", samples: 600_000, frequency: 50_000, call_graph: Some("fp") };
const DWARF: Recording = Recording { name: "dwarf", samples: 20_000, frequency: 4000, call_graph: Some("dwarf") };

const TOP_FUNCTIONS: &str =
    "SELECT dso, symbol, sum(period) AS cost FROM '{}' GROUP BY ALL ORDER BY cost DESC LIMIT 20";
const TOP_LINES: &str =
    "SELECT source_file, line, sum(period) AS cost FROM '{}' GROUP BY ALL ORDER BY cost DESC LIMIT 20";
const SELF_AND_TOTAL: &str = "FROM functions(samples('{}')) ORDER BY total DESC LIMIT 20";

/// The question, its recording, perfql's query, perf's option, and the least ratio that is acceptable.
const CASES: [(&str, Recording, &str, &str, f64); 4] = [
    ("top functions", FLAT, TOP_FUNCTIONS, "--no-children", 5.0),
    ("top source lines", FLAT, TOP_LINES, "--no-children", 2.0),
    ("self and total, frame pointers", FRAME_POINTERS, SELF_AND_TOTAL, "--children", 10.0),
    ("self and total, DWARF", DWARF, SELF_AND_TOTAL, "--children", 4.0),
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
    let folder = concat!(env!("CARGO_TARGET_TMPDIR"), "/samples");
    let (program, path) = (format!("{folder}/layers"), format!("{folder}/{}-{scale}.data", recording.name));
    if !Path::new(&program).exists() {
        std::fs::create_dir_all(folder).unwrap();
        std::fs::write(format!("{program}.c"), source()).unwrap();
        bench.run(&["cc", "-O1", "-g", "-fno-omit-frame-pointer", &format!("{program}.c"), "-o", &program]);
    }
    if !Path::new(&path).exists() {
        let seconds = (recording.samples * scale) as f64 / recording.frequency as f64;
        // Two processes halve the wait for a large recording.
        let (script, seconds) =
            if scale == 1 { (r#"exec "$0" $1"#, seconds) } else { (r#""$0" $1 & "$0" $1; wait"#, seconds / 2.0) };
        let (frequency, seconds) = (recording.frequency.to_string(), seconds.to_string());
        let mut perf = vec!["perf", "record", "-e", "cpu-clock", "-m", "1024", "-F", &frequency, "-o", &path];
        perf.extend(recording.call_graph.into_iter().flat_map(|method| ["--call-graph", method]));
        bench.run(&[&perf[..], &["sh", "-c", script, &program, &seconds]].concat());
    }
    path
}

fn main() -> ExitCode {
    let mut bench = Bench::new();
    let is_large = std::env::args().any(|argument| argument == "--large");
    for (question, recording, query, option, floor) in CASES {
        for scale in [1].into_iter().chain(is_large.then_some(10)) {
            let path = record(&bench, &recording, scale);
            let sql = query.replace("{}", &path);
            let perfql = || bench.seconds(&[PERFQL, "--format", "csv", "-c", &sql]) * 1e3;
            let report = ["perf", "report", "--stdio", "-g", "none", "--no-inline", option, "-i", &path];
            let (samples, memory) = (bench.number(&format!("SELECT count(*) FROM '{path}'")), bench.megabytes(&sql));
            let what = format!("{question}, {samples} samples");
            if scale == 1 {
                let [ours, theirs] = medians(ROUNDS, [&perfql, &|| bench.seconds(&report) * 1e3]);
                let ratio = theirs / ours;
                let figure = format!("{ours:.0} ms, {memory:.0} MB; perf {theirs:.0} ms: {ratio:.1} ({floor} or more)");
                bench.target(&what, figure, ratio >= floor);
            } else {
                let [ours] = medians(ROUNDS, [&perfql]);
                bench.target(&what, format!("{ours:.0} ms, {memory:.0} MB (under 300)"), memory < 300.0);
            }
        }
    }
    bench.finish()
}
