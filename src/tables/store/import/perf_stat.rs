//! The output of `perf stat -x` and `perf stat -j`.
//!
//! Neither is what its name says: perf quotes no field, writes the locale's decimal comma even between commas, and
//! leaves a comma before a closing brace. So lines are taken apart here, and not by a CSV or JSON reader.

use std::collections::HashSet;

use perfql_linux::events::column_name;

use super::{Imported, Row};
use crate::text::KEY_COLUMNS;

/// One event's line.
#[derive(Debug, PartialEq)]
struct Count {
    seconds: Option<f64>,
    /// A CPU, core, socket or thread.
    place: Option<String>,
    event: String,
    /// In nanoseconds, if it is a time.
    value: Option<f64>,
    running: Option<f64>,
}

/// The invocation of perf that the lines are from. A file has several after `--append` or `2>>`.
#[derive(Default)]
struct Run {
    number: i64,
    /// The interval, place and event of each of its lines.
    seen: HashSet<(Option<u64>, Option<String>, String)>,
    last_seconds: Option<f64>,
}

impl Run {
    fn end(&mut self) {
        *self = Self { number: self.number + i64::from(!self.seen.is_empty()), ..Self::default() };
    }

    /// perf marks no start on standard error. There, an event that comes again or an interval out of turn shows one.
    fn follow(&mut self, count: &Count) {
        let key = (count.seconds.map(f64::to_bits), count.place.clone(), count.event.clone());
        if self.seen.contains(&key) || count.seconds.is_some_and(|now| self.last_seconds.is_none_or(|last| now < last))
        {
            self.end();
        }
        self.seen.insert(key);
        self.last_seconds = count.seconds.or(self.last_seconds);
    }
}

const SEPARATORS: [char; 8] = [';', '\t', '|', ',', ' ', ':', '@', '#'];

pub(super) fn read(text: &str, name: &str) -> Result<Option<Imported>, String> {
    if text.contains("Performance counter stats for") && !text.contains("\"counter-value\"") {
        return Err("it is perf stat's output for people; write it again with `perf stat -x ,` or `-j`".into());
    }
    // A row of one of perfql's own tables can look like a count.
    let first_line = text.lines().next().unwrap_or_default();
    if first_line.split([',', ';', '\t']).any(|cell| KEY_COLUMNS.contains(&cell.trim().trim_matches('"'))) {
        return Ok(None);
    }
    let mut imported = Imported::default();
    let (mut run, mut skipped) = (Run::default(), None);
    for (number, line) in (1..).zip(text.lines()) {
        let line = line.trim_end_matches('\r');
        let is_comment = line.trim_start().starts_with('#');
        if line.starts_with("# started on") {
            run.end();
        }
        let count = if line.trim_start().starts_with('{') {
            json_line(line)
        } else {
            SEPARATORS.iter().find_map(|separator| csv_line(line, *separator))
        };
        let Some(count) = count.filter(|_| !is_comment) else {
            let is_foreign = !is_comment && !is_further_metric(line) && line.contains(char::is_alphanumeric);
            skipped = skipped.or(is_foreign.then_some(number));
            continue;
        };
        run.follow(&count);
        // `--summary` repeats the totals of the intervals.
        if count.seconds.is_some() || run.last_seconds.is_none() {
            add(&mut imported.rows, count, name, run.number);
        }
    }
    imported.notices.extend(
        skipped.map(|line| format!("lines that are not perf stat's were skipped, the first being line {line}")),
    );
    Ok((!imported.rows.is_empty()).then_some(imported))
}

/// A further metric of the event above has a line that starts with empty fields.
fn is_further_metric(line: &str) -> bool {
    ["\"metric", ";;;", ",,,", "\t\t\t", "|||"].iter().any(|mark| line.contains(mark))
        || line.trim_start_matches(|c: char| !SEPARATORS.contains(&c) || c == ' ').starts_with(",,")
}

/// Each interval and CPU has a row. Cores, sockets and threads are added up.
fn add(rows: &mut Vec<Row>, count: Count, name: &str, run: i64) {
    let time = count.seconds.map(|seconds| (seconds * 1e9).round() as i64);
    let cpu = count.place.and_then(|place| place.trim_start_matches("CPU").parse().ok());
    let current = rows.iter().rev().take_while(|row| (row.run, row.time) == (run, time)).position(|row| row.cpu == cpu);
    if current.is_none() {
        rows.push(Row { name: name.into(), run, time, cpu, ..Row::default() });
    }
    let last = rows.len() - 1;
    let (row, column) = (&mut rows[last - current.unwrap_or(0)], column_name(&count.event));
    match row.events.iter_mut().find(|(own, _)| *own == column) {
        Some((_, total)) => *total = total.iter().copied().chain(count.value).reduce(|sum, more| sum + more),
        None => {
            row.running.push((column.clone(), count.running));
            row.events.push((column, count.value));
        }
    }
}

fn number(text: &str) -> Option<f64> {
    text.starts_with(|c: char| c.is_ascii_digit()).then(|| text.replace(',', ".").parse().ok())?
}

fn in_nanoseconds(value: Option<f64>, unit: &str) -> Option<f64> {
    value.map(|value| if unit == "msec" { (value * 1e6).round() } else { value })
}

/// `[time] [place [cpus]] value unit event [cgroup] [variance%] run-time percent ...`
fn csv_line(line: &str, separator: char) -> Option<Count> {
    let line = line.replace("<not supported>", "<>").replace("<not counted>", "<>");
    let fields: Vec<&str> = line.trim_start().split(separator).map(|field| field.trim().trim_matches('"')).collect();
    let is_value = |field: &str| field == "<>" || number(field).is_some();
    let is_name = |field: &str| field.starts_with(char::is_alphabetic) && !field.contains(' ');
    let at = fields.windows(3).position(|f| is_value(f[0]) && (f[1].is_empty() || is_name(f[1])) && is_name(f[2]))?;
    // `cpu/event=1,umask=2/` holds the separator.
    let end = (at + 3..=fields.len()).find(|end| fields[at + 2..*end].concat().matches('/').count() % 2 == 0)?;
    let after_variance =
        fields[end..].iter().take(3).position(|field| field.ends_with('%')).map_or(end, |variance| end + variance + 1);
    let tail: Vec<&str> = fields[after_variance..].iter().copied().skip_while(|field| !is_value(field)).collect();
    let (unit, percent) = (fields[at + 1], *tail.get(1).filter(|percent| is_value(percent))?);
    // perf writes the percentage with two decimals, so without a point, decimals are fields of their own.
    let has_split_decimals = separator == ','
        && !percent.contains('.')
        && tail.get(2).is_some_and(|field| field.len() == 2 && is_value(field));
    let joined = |whole: &str, decimals: &str| number(&format!("{whole}.{decimals}"));
    let (value, before) =
        match (has_split_decimals && !["", "ns"].contains(&unit) && fields[at] != "<>", at.checked_sub(1)) {
            (true, Some(whole)) => (joined(fields[whole], fields[at]), &fields[..whole]),
            _ => (number(fields[at]), &fields[..at]),
        };
    let percent = if has_split_decimals { joined(percent, tail[2]) } else { number(percent) };
    let before = before.strip_prefix(&["summary"]).unwrap_or(before);
    Some(Count {
        seconds: before.first().and_then(|field| number(field)),
        place: before
            .iter()
            .find(|field| !field.is_empty() && number(field).is_none())
            .map(|place| (*place).to_owned()),
        event: fields[at + 2..end].join(&separator.to_string()),
        value: in_nanoseconds(value, unit),
        running: value.and(percent).map(|percent| percent / 100.0),
    })
}

fn json_line(line: &str) -> Option<Count> {
    let field = |key: &str| {
        let rest = line.split_once(&format!("\"{key}\""))?.1.trim_start().strip_prefix(':')?.trim_start();
        match rest.strip_prefix('"') {
            Some(text) => text.split('"').next(),
            None => rest.split([' ', '}', '"']).next().map(|number| number.trim_end_matches(',')),
        }
    };
    let value = number(field("counter-value")?);
    Some(Count {
        seconds: field("interval").and_then(number),
        place: field("cpu").map(str::to_owned).or_else(|| {
            ["core", "die", "socket", "node", "thread"].into_iter().find_map(field).map(|place| format!("in {place}"))
        }),
        event: field("event")?.to_owned(),
        value: in_nanoseconds(value, field("unit").unwrap_or_default()),
        running: value.and(field("pcnt-running").and_then(number)).map(|percent| percent / 100.0),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn events(text: &str) -> Vec<Vec<(String, Option<f64>)>> {
        read(text, "x").unwrap().unwrap().rows.into_iter().map(|row| row.events).collect()
    }

    #[test]
    fn every_spelling_of_one_count_reads_the_same() {
        for line in [
            "12.34,msec,task-clock,12340000,100.00,0.9,CPUs utilized",
            "12,34,msec,task-clock,12340000,100,00,0,9,CPUs utilized",
            "12,34;msec;task-clock;12340000;100,00;0,9;CPUs utilized",
            "12.34\tmsec\ttask-clock\t1.50%\t12340000\t100.00\t\t",
            "12,34,msec,task-clock,1,50%,12340000,100,00,,",
            "12.34 msec task-clock 12340000 100.00 0.9 CPUs utilized",
            "\"12.34\",\"msec\",\"task-clock\",\"12340000\",\"100\",\"0.9\"",
            "     1.000123456,S0-D0,2,12.34,msec,task-clock,12340000,100.00,,",
            r#"{"counter-value" : "12,340000", "unit" : "msec", "event" : "task-clock", "pcnt-running" : 100,00, }"#,
        ] {
            assert_eq!(events(line), [[("task_clock".to_owned(), Some(12_340_000.0))]], "{line}");
        }
    }

    #[test]
    fn names_may_hold_commas_and_unsupported_is_null() {
        let text =
            "5,,cpu/event=0x3c,umask=1/u,9,50.00,,\n,,,,,0.5,insn per cycle\n<not supported>,,cycles,0,100.00,,\n";
        let imported = read(text, "x").unwrap().unwrap();
        assert_eq!(
            imported.rows[0].events,
            [("cpu_event_0x3c_umask_1_u".to_owned(), Some(5.0)), ("cycles".to_owned(), None)]
        );
        assert_eq!((imported.rows[0].running[0].1, imported.notices.len()), (Some(0.5), 0));
    }

    fn faults_by_run(lines: &[&str]) -> Vec<(i64, f64)> {
        let imported = read(&lines.join("\n"), "x").unwrap().unwrap();
        assert!(imported.notices.is_empty(), "{:?}", imported.notices);
        imported.rows.iter().map(|row| (row.run, row.events[0].1.unwrap())).collect()
    }

    const INTERVALS: &str = "0.1,3,,faults,9,100.00,,\n0.2,4,,faults,9,100.00,,";
    const TOTAL: &str = "7,,faults,18,100.00,,";

    #[test]
    fn a_summary_is_not_added_to_its_intervals() {
        let json = r#"{"counter-value" : "7.0", "unit" : "", "event" : "faults", "pcnt-running" : 100.00}"#;
        for summary in [TOTAL, json, "summary,CPU0,5,,faults,9,100.00,,\nsummary,CPU1,2,,faults,9,100.00,,"] {
            assert_eq!(faults_by_run(&[INTERVALS, summary]), [(0, 3.0), (0, 4.0)], "{summary}");
        }
    }

    #[test]
    fn each_invocation_is_a_run() {
        let start = "# started on Thu Jan  1 00:00:00 2026";
        assert_eq!(faults_by_run(&[start, INTERVALS, start, TOTAL]), [(0, 3.0), (0, 4.0), (1, 7.0)]);
        assert_eq!(faults_by_run(&[TOTAL, TOTAL, INTERVALS]), [(0, 7.0), (1, 7.0), (2, 3.0), (2, 4.0)]);
    }

    #[test]
    fn other_tables_are_not_taken_for_it() {
        assert!(read("id,kind,name\n1,a,b\n2,,c\n", "x").unwrap().is_none());
        assert!(read("name,run,mode,state,calls,cycles\nf,0,,hot,9,100\n", "x").unwrap().is_none());
    }
}
