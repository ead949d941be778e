//! The shell on a terminal, as an emulator shows it.

use crate::support::terminal::{COLUMNS, Terminal};
use crate::support::{PERFQL, Sandbox};

fn shell(sandbox: &Sandbox) -> Terminal {
    Terminal::start(sandbox.command(PERFQL).env("PERFQL_PAGER", "cat > paged").env_remove("NO_COLOR"))
}

#[test]
fn tab_completes_each_kind_of_name() {
    let sandbox = Sandbox::new();
    sandbox.sh("cc -O2 $FIXTURES/../../examples/fizz_buzz.c; mkdir 'my data'; echo 'height,b\n1,2' > 'my data/x.csv'");
    let mut terminal = shell(&sandbox);
    terminal.enter("CREATE TABLE timings AS SELECT 1 AS elapsed;");
    // A bar marks the cursor, where that is not at the end.
    for (typed, completed) in [
        ("sele", "select"),
        ("SELECT geom", "SELECT geomean("),
        ("FROM benchm", "FROM benchmark("),
        ("FROM tim", "FROM timings"),
        ("FROM timings WHERE ela", "FROM timings WHERE elapsed"),
        ("FROM analyze('a.o", "FROM analyze('a.out"),
        ("FROM analyze('a.out:fizz", "FROM analyze('a.out:fizz_buzz"),
        ("FROM analyze('a.out:mix_begin..mix_e", "FROM analyze('a.out:mix_begin..mix_end"),
        ("FROM benchmark('nop', tear", "FROM benchmark('nop', teardown =>"),
        ("FROM benchmark('nop', mode => 'lat", "FROM benchmark('nop', mode => 'latency'"),
        ("FROM benchmark('nop', config => {dca", "FROM benchmark('nop', config => {dcache:"),
        ("FROM benchmark('nop', config => {dcache: ['w", "FROM benchmark('nop', config => {dcache: ['warm'"),
        ("FROM counting('ls', events => 'cycles,task-c", "FROM counting('ls', events => 'cycles,task-clock"),
        ("SELECT page_f| FROM counting('touch ran')", "SELECT page_faults FROM counting('touch ran')"),
        ("SELECT c.tsc| FROM cpus() c", "SELECT c.tsc_frequency FROM cpus() c"),
        ("SELECT running.task| FROM counting('ls')", "SELECT running.task_clock FROM counting('ls')"),
        ("FROM 'my d", "FROM 'my data/"),
        ("FROM 'my data/x.csv' WHERE hei", "FROM 'my data/x.csv' WHERE height"),
        (".sch", ".schema"),
        (".mode mark", ".mode markdown"),
        (".report diagn", ".report diagnose"),
        (".report diagnose target=a.out:has", ".report diagnose target=a.out:hash"),
    ] {
        let (before, after) = typed.split_once('|').unwrap_or((typed, ""));
        terminal.clear();
        terminal.press(&format!("{before}{after}{}\t", "\x02".repeat(after.len())));
        terminal.wait_until(|screen| screen == format!("perfql> {completed}"));
    }
    assert!(!sandbox.path("ran").exists());
}

#[test]
fn a_statement_of_several_lines_is_one_entry_of_a_lasting_history() {
    let sandbox = Sandbox::new();
    assert!(shell(&sandbox).enter("SELECT 6000 *\r7 AS answer;").contains("42000"));
    let mut again = shell(&sandbox);
    again.press("\x1b[A");
    again.wait_until(|screen| screen.ends_with("perfql> SELECT 6000 *\n7 AS answer;"));
    // Up a line, and in front of its star.
    again.press("\x1b[A\x05\x02+ 1 \x1b[B\x05\r");
    again.wait_until(|screen| screen.contains("6007"));
}

#[test]
fn colour_is_used_unless_it_is_refused() {
    let sandbox = Sandbox::new();
    let is_coloured = |mut terminal: Terminal| {
        terminal.enter("SELECT 'a', NULL; SELECT nope;");
        let written = String::from_utf8_lossy(&terminal.written).into_owned();
        written.split("\x1b[").skip(1).any(|code| code.trim_start_matches(char::is_numeric).starts_with('m'))
    };
    assert!(is_coloured(shell(&sandbox)));
    assert!(!is_coloured(Terminal::start(sandbox.command(PERFQL).env("NO_COLOR", "1"))));
}

#[test]
fn tables_fit_and_never_cut_a_number() {
    let sandbox = Sandbox::new();
    let mut terminal = shell(&sandbox);
    let wide: Vec<String> = (1..30).map(|n| format!("value * {n}000000001 AS column_{n}")).collect();
    terminal.enter(&format!("CREATE VIEW v AS SELECT 7 AS same, {} FROM generate_series(1, 2);", wide.join(", ")));
    let screen = terminal.enter("FROM v;");
    assert!(["58000000002", "column_15,", "same=7"].iter().all(|part| screen.contains(part)), "{screen}");
    let screen = terminal.enter("SELECT repeat('長', 500) AS name, 2 / 3 AS part FROM range(2);");
    assert!(screen.contains("… │") && screen.contains(" 0.6667 "), "{screen}");
    for line in screen.lines().filter(|line| line.starts_with('│')) {
        assert!(line.ends_with('│') && unicode_width::UnicodeWidthStr::width(line) <= COLUMNS.into(), "{screen}");
    }
}

#[test]
fn a_unit_is_shown_only_where_the_value_still_has_it() {
    let sandbox = Sandbox::new();
    let mut terminal = shell(&sandbox);
    terminal.enter("CREATE TABLE t AS FROM counting('dd if=/dev/zero of=/dev/null bs=4M count=1');");
    let cells = |screen: String| screen.lines().rfind(|line| line.starts_with('│')).unwrap().to_owned();
    let row = cells(terminal.enter("SELECT p50(duration_time) AS t, max(max_rss) AS m FROM t;"));
    assert!(row.contains("s │") && row.contains("MiB"), "{row}");
    assert_eq!(cells(terminal.enter("FROM _;")), row);
    assert!(!cells(terminal.enter("SELECT duration_time / 1e6 AS duration_time FROM t;")).contains('s'));
}

#[test]
fn a_tall_result_is_limited_and_paged() {
    let sandbox = Sandbox::new();
    let mut terminal = shell(&sandbox);
    terminal.enter("FROM generate_series(1, 5000);");
    let paged = std::fs::read_to_string(sandbox.path("paged")).unwrap();
    assert!(paged.contains(" 1000 ") && !paged.contains("1001") && paged.contains("of 5000 rows"));
    assert!(terminal.enter("SELECT sum(value) FROM _;").contains("12502500"));
    let mut without = Terminal::start(sandbox.command(PERFQL).env("PERFQL_PAGER", "false"));
    assert!(without.enter("FROM generate_series(1, 77);").contains(" 77 │"));
}

#[test]
fn escapes_in_values_do_not_reach_the_terminal() {
    let sandbox = Sandbox::new();
    let mut terminal = shell(&sandbox);
    for format in ["table", "csv", "json", "jsonl", "markdown", "line", "asm", "html"] {
        terminal.enter(&format!(".mode {format}"));
        terminal.enter("SELECT chr(27) || ']0;x' || chr(7) || chr(155) || '2J' AS assembly;");
    }
    let written = String::from_utf8_lossy(&terminal.written);
    assert!(!written.contains("\x1b]") && !written.contains(['\x07', '\u{9b}']));
}

#[test]
fn long_work_shows_progress_and_watch_redraws_until_interrupted() {
    let sandbox = Sandbox::new();
    let mut terminal = shell(&sandbox);
    terminal.press("FROM counting('sleep 100');\r");
    terminal.wait_until(|screen| screen.contains("Ctrl-C cancels"));
    terminal.interrupt();
    assert!(!terminal.prompt().contains("Ctrl-C cancels"));

    terminal.press(".watch 10ms SELECT exit_code FROM counting('true')\r");
    terminal.wait_until(|screen| screen.starts_with('#') && !screen.starts_with("#1 ") && screen.contains('┘'));
    terminal.interrupt();
    let screen = terminal.prompt();
    assert!(screen.matches("│ exit_code │").count() == 1 && !screen.contains("error"), "{screen}");
}
