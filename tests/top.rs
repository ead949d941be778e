//! `top`, on processes that the tests start.

use serde_json::json;

use crate::support::recording::with_programs;
use crate::support::terminal::Terminal;
use crate::support::{PERFQL, Sandbox, Value, number};

fn sum(rows: &[Value], column: &str) -> f64 {
    rows.iter().map(|row| number(&row[column])).sum()
}

#[test]
fn each_sample_counts_in_exactly_one_refresh() {
    let Some(sandbox) = with_programs() else { return };
    let rows = sandbox.rows(
        ".top interval=200ms SELECT time, event, period, symbol FROM sampling('./spin both 1', save => 'x.data')",
    );
    let saved = sandbox.row("SELECT count(*) AS samples, sum(period) AS cost FROM 'x.data'");
    assert_eq!([sum(&rows, "samples"), sum(&rows, "cost")], [number(&saved["samples"]), number(&saved["cost"])]);
    let refreshes = Vec::from_iter(rows.chunk_by(|a, b| a["refresh"] == b["refresh"]));
    assert!(refreshes.len() > 1, "{rows:?}");
    for refresh in refreshes {
        let share = 100.0 * number(&refresh[0]["cost"]) / sum(refresh, "cost");
        assert!((number(&refresh[0]["percent"]) - share).abs() < 0.006, "{refresh:?}");
    }
}

#[test]
fn it_stops_after_its_count_and_leaves_the_process_running() {
    let Some(sandbox) = with_programs() else { return };
    let mut process = sandbox.start(&["spin", "both", "120"], 1);
    let rows = sandbox.rows(&format!(".report top pid={} interval=1s count=2 rows=1", process.0.id()));
    let last = rows.last().unwrap();
    assert_eq!(json!([last["refresh"], last["symbol"], last["dso"]]), json!([2, "hot", "spin"]));
    // The one row's share is still of all the samples.
    assert!(rows.len() <= 2 && number(&last["percent"]) < 95.0, "{rows:?}");
    assert!(process.0.try_wait().unwrap().is_none());
}

#[test]
fn on_a_terminal_each_refresh_replaces_the_last_until_ctrl_c() {
    let Some(sandbox) = with_programs() else { return };
    let mut terminal = Terminal::start(&mut sandbox.command(PERFQL));
    terminal.press(".report top command='./spin both 120' interval=300ms\r");
    let screen = terminal.wait_until(|screen| {
        let refresh = screen.strip_prefix('#').and_then(|rest| rest.split(' ').next()?.parse::<u32>().ok());
        refresh > Some(2) && screen.contains("│ hot") && screen.contains('┘')
    });
    assert_eq!(screen.matches("percent").count(), 1, "{screen}");
    terminal.interrupt();
    assert!(!terminal.prompt().contains("error"));
}

#[test]
fn bad_options_and_queries_get_errors() {
    let sandbox = Sandbox::new();
    sandbox.fails(".top", &["needs a query"]);
    sandbox.fails(".top count=1", &["needs a query"]);
    sandbox.fails(".top interval=0 SELECT 1", &["interval must be"]);
    sandbox.fails(".top rows=-1 SELECT 1", &["rows must be a whole number"]);
    sandbox.fails(".top evry=1s SELECT 1", &["no option evry"]);
    sandbox.fails(".top SELECT 1 AS time, 'cycles' AS event", &["period is missing"]);
}
