//! Times whole perfql processes against `perf report` on recordings of a program with 4,000 functions.
//!
//! `cargo bench --bench samples` records what it needs once, and keeps it under `target/tmp`.
//! `-- --large` also runs perfql on recordings ten times the size (3 GB), to show how time and memory grow.

use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Instant;

const PERFQL: &str = env!("CARGO_BIN_EXE_perfql");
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

/// Its output, and the seconds that it took.
fn run(command: &mut Command) -> (String, f64) {
    let start = Instant::now();
    let output = command.env("DEBUGINFOD_URLS", "").stdin(Stdio::null()).output().expect("the command should start");
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    (String::from_utf8_lossy(&output.stdout).into_owned(), start.elapsed().as_secs_f64())
}

fn perfql(sql: &str) -> (String, f64) {
    run(Command::new(PERFQL).args(["--format", "csv", "-c", sql]))
}

fn number(sql: &str) -> f64 {
    perfql(sql).0.lines().last().and_then(|value| value.parse().ok()).expect("the query should give a number")
}

fn record(folder: &Path, recording: &Recording, scale: u64) -> PathBuf {
    let (program, path) = (folder.join("layers"), folder.join(format!("{}-{scale}.data", recording.name)));
    if !program.exists() {
        std::fs::write(folder.join("layers.c"), source()).unwrap();
        run(Command::new("cc").current_dir(folder).args([
            "-O1",
            "-g",
            "-fno-omit-frame-pointer",
            "layers.c",
            "-o",
            "layers",
        ]));
    }
    if !path.exists() {
        let seconds = (recording.samples * scale) as f64 / recording.frequency as f64;
        let mut perf = Command::new("perf");
        perf.args(["record", "-e", "cpu-clock", "-m", "1024", "-F", &recording.frequency.to_string(), "-o"]).arg(&path);
        perf.args(recording.call_graph.map(|method| format!("--call-graph={method}")));
        // Two processes halve the wait for a large recording.
        let (script, seconds) =
            if scale == 1 { (r#"exec "$0" $1"#, seconds) } else { (r#""$0" $1 & "$0" $1; wait"#, seconds / 2.0) };
        run(perf.args(["sh", "-c", script]).arg(program).arg(seconds.to_string()));
    }
    path
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// The sample count, and perfql's peak resident memory in MB.
fn size(path: &Path, sql: &str) -> (f64, f64) {
    let command = format!("'{PERFQL}', args => ['-c', '{}']", sql.replace('\'', "''"));
    (
        number(&format!("SELECT count(*) FROM '{}'", path.display())),
        number(&format!("SELECT max_rss / 1e6 FROM counting({command})")),
    )
}

fn main() {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("samples");
    std::fs::create_dir_all(&folder).unwrap();
    let is_large = std::env::args().any(|argument| argument == "--large");
    println!(
        "{:<32}{:>10}{:>11}{:>9}{:>8}{:>8}{:>8}",
        "question", "samples", "perfql ms", "perf ms", "ratio", "floor", "RSS MB"
    );
    let mut all_met = true;
    for (question, recording, query, option, floor) in CASES {
        let path = record(&folder, &recording, 1);
        let sql = query.replace("{}", &path.to_string_lossy());
        let report = || {
            run(Command::new("perf").args(["report", "--stdio", "-g", "none", "--no-inline", option, "-i"]).arg(&path))
        };
        let (ours, theirs): (Vec<_>, Vec<_>) = (0..ROUNDS).map(|_| (perfql(&sql).1 * 1e3, report().1 * 1e3)).unzip();
        let (ours, theirs, (samples, memory)) = (median(ours), median(theirs), size(&path, &sql));
        println!("{question:<32}{samples:>10}{ours:>11.0}{theirs:>9.0}{:>8.1}{floor:>8}{memory:>8.0}", theirs / ours);
        all_met &= theirs / ours >= floor;
        if is_large {
            let path = record(&folder, &recording, 10);
            let sql = query.replace("{}", &path.to_string_lossy());
            let (ours, (samples, memory)) =
                (median((0..ROUNDS).map(|_| perfql(&sql).1 * 1e3).collect()), size(&path, &sql));
            println!("{:<32}{samples:>10}{ours:>11.0}{memory:>33.0}", "  at ten times the size");
            all_met &= memory < 300.0;
        }
    }
    assert!(all_met, "a target was missed");
}
