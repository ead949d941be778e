//! The output of `perf stat -x` and `perf stat -j`.
//!
//! Neither is what its name says: perf quotes no field, writes the locale's decimal comma even between commas, and
//! leaves a comma before a closing brace. So lines are taken apart here, and not by a CSV or JSON reader.

use std::collections::HashMap;

use perfql_linux::events::column_name;

use super::{Imported, Row};
use crate::text::KEY_COLUMNS;

/// One event's line.
#[derive(Debug, PartialEq)]
struct Count {
    seconds: Option<f64>,
    /// A CPU, core, socket or thread.
    place: Option<String>,
    cgroup: Option<String>,
    event: String,
    /// In nanoseconds, if it is a time.
    value: Option<f64>,
    running: Option<f64>,
}

impl Count {
    /// What is counted, and where.
    fn subject(&self) -> (&str, Option<&str>, Option<&str>) {
        (&self.event, self.place.as_deref(), self.cgroup.as_deref())
    }
}

/// The counts from one `# started on` line to the next. perf writes that line to a file, but not to standard error.
#[derive(Default)]
struct Section {
    has_start_line: bool,
    counts: Vec<Count>,
}

impl Section {
    /// The counts of each invocation of perf. A file has several after `--append` or `2>>`.
    fn runs(&self) -> Vec<&[Count]> {
        let is_same_stretch = |earlier: &Count, later: &Count| match (earlier.seconds, later.seconds) {
            (Some(earlier), Some(later)) => earlier <= later,
            (earlier, later) => earlier.is_none() && later.is_none(),
        };
        let mut runs = Vec::new();
        for (position, stretch) in self.counts.chunk_by(is_same_stretch).enumerate() {
            let has_intervals = stretch[0].seconds.is_some();
            let length = if has_intervals || self.has_start_line { stretch.len() } else { period_of(stretch) };
            // The first totals after intervals are their `--summary`.
            let starts_with_summary = !has_intervals && position > 0;
            runs.extend(stretch.chunks(length).skip(usize::from(starts_with_summary)));
        }
        runs
    }
}

/// The length of the shortest list of events that these counts repeat. One invocation may count an event several times.
fn period_of(counts: &[Count]) -> usize {
    let repeats_after = |length: &usize| {
        counts.len().is_multiple_of(*length)
            && counts.iter().zip(&counts[*length..]).all(|(count, later)| count.subject() == later.subject())
    };
    (1..counts.len()).find(repeats_after).unwrap_or(counts.len())
}

/// One count of each event in each interval and place: the one that was running the longest.
fn without_repeats(run: &[Count]) -> Vec<&Count> {
    let (mut kept, mut positions) = (Vec::<&Count>::new(), HashMap::new());
    for count in run {
        let position = *positions.entry((count.seconds.map(f64::to_bits), count.subject())).or_insert(kept.len());
        match kept.get_mut(position) {
            None => kept.push(count),
            Some(best) if count.running > best.running => *best = count,
            Some(_) => {}
        }
    }
    kept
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
    let (mut sections, mut section, mut skipped) = (Vec::new(), Section::default(), None);
    for (number, line) in (1..).zip(text.lines()) {
        let line = line.trim_end_matches('\r');
        let is_comment = line.trim_start().starts_with('#');
        if line.starts_with("# started on") {
            sections.push(std::mem::replace(&mut section, Section { has_start_line: true, counts: Vec::new() }));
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
        section.counts.push(count);
    }
    sections.push(section);
    let runs = sections.iter().flat_map(|section| section.runs().into_iter().map(move |run| (run, section)));
    let mut has_unclear_repeats = false;
    for (number, (run, section)) in (0..).zip(runs) {
        let counts = without_repeats(run);
        has_unclear_repeats |= counts.len() < run.len() && !section.has_start_line;
        counts.into_iter().for_each(|count| add(&mut imported.rows, count, name, number));
    }
    if has_unclear_repeats {
        imported.notices.push(
            "an event comes more than once in what is taken for one run. If those are several runs with different \
             events, write them with `perf stat -o FILE --append`"
                .into(),
        );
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

/// Each interval, CPU and cgroup has a row. Cores, caches, sockets and threads are added up.
fn add(rows: &mut Vec<Row>, count: &Count, name: &str, run: i64) {
    let time = count.seconds.map(|seconds| (seconds * 1e9).round() as i64);
    let cpu = count.place.as_ref().and_then(|place| place.trim_start_matches("CPU").parse().ok());
    let current = rows
        .iter()
        .rev()
        .take_while(|row| (row.run, row.time) == (run, time))
        .position(|row| row.cpu == cpu && row.cgroup == count.cgroup);
    if current.is_none() {
        rows.push(Row { name: name.into(), run, time, cpu, cgroup: count.cgroup.clone(), ..Row::default() });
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
    let is_cgroup = |field: &str| !field.is_empty() && !field.ends_with('%') && !is_value(field);
    let before = before.strip_prefix(&["summary"]).unwrap_or(before);
    Some(Count {
        seconds: before.first().and_then(|field| number(field)),
        place: before
            .iter()
            .find(|field| !field.is_empty() && number(field).is_none())
            .map(|place| (*place).to_owned()),
        cgroup: Some(fields[end]).filter(|field| is_cgroup(field)).map(String::from),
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
            ["core", "cache", "cluster", "die", "socket", "node", "thread"]
                .into_iter()
                .find_map(field)
                .map(|place| format!("in {place}"))
        }),
        cgroup: field("cgroup").filter(|name| !name.is_empty()).map(String::from),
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
    fn an_event_that_is_counted_twice_is_still_one_run() {
        let start = "# started on Thu Jan  1 00:00:00 2026";
        let groups = "6,,faults,9,40.00,,\n1,,cs,9,40.00,,\n7,,faults,9,60.00,,\n2,,migrations,9,60.00,,";
        assert_eq!(faults_by_run(&[start, groups, start, groups]), [(0, 7.0), (1, 7.0)]);
        assert_eq!(faults_by_run(&[start, TOTAL, TOTAL]), [(0, 7.0)]);
        let unmarked = read(&[groups, groups, groups].join("\n"), "x").unwrap().unwrap();
        assert_eq!(
            unmarked.rows.iter().map(|row| (row.run, row.events.len())).collect::<Vec<_>>(),
            [(0, 3), (1, 3), (2, 3)]
        );
        assert!(unmarked.notices[0].contains("an event comes more than once"));
        let intervals =
            "0.1,3,,faults,9,100.00,,\n0.1,3,,faults,9,100.00,,\n0.2,4,,faults,9,100.00,,\n0.2,4,,faults,9,100.00,,";
        assert_eq!(faults_by_run(&[start, intervals, TOTAL, TOTAL]), [(0, 3.0), (0, 4.0)]);
    }

    #[test]
    fn caches_are_added_up_and_cgroups_are_not() {
        let json = |place: &str| format!(r#"{{{place}, "counter-value" : "7.0", "unit" : "", "event" : "faults"}}"#);
        let caches = [r#""cache" : "S0-D0-L3-ID0""#, r#""cache" : "S0-D0-L3-ID8""#].map(json).join("\n");
        for text in [&caches, "S0-D0-L3-ID0,8,7,,faults,9,100.00,,\nS0-D0-L3-ID8,8,7,,faults,9,100.00,,"] {
            assert_eq!(faults_by_run(&[text]), [(0, 14.0)], "{text}");
        }
        let cgroups = [r#""cgroup" : "/""#, r#""cgroup" : "a/b""#].map(json).join("\n");
        for text in [&cgroups, "7,,faults,/,9,100.00,,\n7,,faults,a/b,1.5%,9,100.00,,"] {
            let rows = read(text, "x").unwrap().unwrap().rows;
            let rows: Vec<_> = rows.iter().map(|row| (row.run, row.cgroup.as_deref(), row.events[0].1)).collect();
            assert_eq!(rows, [(0, Some("/"), Some(7.0)), (0, Some("a/b"), Some(7.0))], "{text}");
        }
    }

    #[test]
    fn other_tables_are_not_taken_for_it() {
        assert!(read("id,kind,name\n1,a,b\n2,,c\n", "x").unwrap().is_none());
        assert!(read("name,run,mode,state,calls,cycles\nf,0,,hot,9,100\n", "x").unwrap().is_none());
    }
}
