//! Results that read at a glance: units and shares, sweeps as curves, and Arrow for data frames.

use crate::support::python::has_python_modules;
use crate::support::terminal::Terminal;
use crate::support::{PERFQL, Sandbox};

const SAMPLES: &str = "CREATE TABLE s AS FROM (VALUES ('cpu-clock', ['parse', 'main'], 73000000), \
    ('cpu-clock', ['main'], 27000000), ('page-faults', ['parse', 'main'], 1234), ('cycles', ['main'], 73000000)) \
    AS t(event, stack, period);";

/// The screen's words, with one space between them.
fn words(screen: &str) -> String {
    screen.split_whitespace().collect::<Vec<_>>().join(" ")
}

#[test]
fn on_a_terminal_costs_have_their_unit_and_their_share_of_all_samples() {
    let sandbox = Sandbox::new();
    let mut terminal = Terminal::start(&mut sandbox.command(PERFQL));
    terminal.enter(SAMPLES);
    let mut shows = |sql: &str, parts: &[&str]| {
        let screen = words(&terminal.enter(sql));
        assert!(parts.iter().all(|part| screen.contains(part)), "{screen}");
    };
    shows("SELECT event, self FROM functions(s);", &["│ 73 ms 73.00% │", "│ 1234 100.00% │", "│ 73M 100.00% │"]);
    let clock = "functions((FROM s WHERE event = 'cpu-clock'))";
    shows(&format!("SELECT self, total FROM {clock} WHERE symbol = 'main';"), &["│ 27 ms 27.00% │ 100 ms 100.00% │"]);
    // There is no unit without an event, and no share of two wholes.
    shows("SELECT max(self) FROM functions(s);", &["│ 73000000 │"]);
    shows(&format!("SELECT self / 1e6 AS self FROM {clock};"), &["│ 73 │"]);
    shows(&format!("SELECT event, self FROM {clock} UNION ALL SELECT event, self FROM {clock};"), &["│ 73 ms │"]);
}

#[test]
fn a_pipe_gets_the_exact_costs() {
    let sql = format!("{SAMPLES} SELECT event, self FROM functions(s) WHERE symbol = 'parse'");
    for format in ["table", "csv", "json", "markdown", "line"] {
        let ran = Sandbox::new().perfql(&["--format", format, "-c", &sql]);
        assert!(ran.stdout.contains("73000000") && !ran.stdout.contains('%'), "{ran:?}");
    }
}

#[cfg(target_arch = "x86_64")]
#[test]
fn a_sweep_is_drawn_against_its_number_under_the_users_name() {
    let sandbox = Sandbox::new();
    sandbox.write("f.c", "long f(long n) { long x = 1; while (n--) x = x * x + n; return x; } int main() {}");
    sandbox.sh("cc -O1 -g f.c");
    sandbox.rows("COPY (FROM benchmark('a.out:f', data => {arg0: [10, 100, 1000, 10000]}, mode => 'latency', samples => 5)) TO 'x.svg'");
    let picture = sandbox.sh("cat x.svg");
    assert!(
        picture.contains(">arg0 (log scale)</text>") && picture.contains(">f</text>") && !picture.contains("rdi"),
        "{picture}"
    );
    let points = picture.rsplit_once("points=\"").unwrap().1.split('"').next().unwrap();
    let numbers = Vec::from_iter(points.split([' ', ',']).map(|part| part.parse::<f64>().unwrap()));
    let points = Vec::from_iter(numbers.chunks(2));
    // The picture's y runs downwards.
    assert!(points.len() == 4 && points.is_sorted_by(|a, b| a[0] < b[0] && a[1] > b[1]), "{points:?}");
}

#[test]
fn pandas_and_polars_read_the_arrow_format_from_a_pipe() {
    if !has_python_modules(&["pandas", "polars", "pyarrow"]) {
        return;
    }
    let sandbox = Sandbox::new();
    sandbox.write(
        "query.sql",
        "SELECT value + 9007199254740993 AS n, ['a', NULL] AS stack, {x: 0.5} AS s FROM range($rows) ORDER BY n",
    );
    sandbox.write(
        "read.py",
        "import sys, polars, pyarrow
stream = sys.stdin.buffer.read()
ours, theirs = polars.read_ipc_stream(stream), pyarrow.ipc.open_stream(stream).read_pandas()
print(ours.shape, theirs.shape, ours.head(1).rows(), theirs['n'].head(1).tolist())",
    );
    let read =
        |rows: u32| sandbox.sh(&format!("{PERFQL} --format arrow --set rows={rows} query.sql | python3 read.py"));
    let first = "[(9007199254740993, ['a', None], {'x': 0.5})] [9007199254740993]";
    assert_eq!(read(20_000), format!("(20000, 3) (20000, 3) {first}\n"));
    assert_eq!(read(0), "(0, 3) (0, 3) [] []\n");
}

#[test]
fn a_terminal_is_spared_the_arrow_format() {
    let sandbox = Sandbox::new();
    let mut terminal = Terminal::start(sandbox.command(PERFQL).args(["--format", "arrow"]));
    assert!(terminal.enter("SELECT 1;").contains("send it to a pipe or a file"));
}
