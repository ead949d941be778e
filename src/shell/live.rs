//! Runs a report on a program or a process, where it would read a recording.
//!
//! A report allows that with a line such as `-- live: call_graph=auto` in its first comment, which gives the defaults of
//! `sampling`. Its `samples($data)` or `FROM $data` then gets a call of `sampling`, so `--sql` prints what really
//! runs.

use std::ops::Range;

use perfql::Parameters;
use perfql_linux::{sysfs, topology};
use perfql_sql::assist::{Lexeme, lexemes};

use super::reports::Script;

pub const DIRECTIVE: &str = "live:";
/// The arguments of `sampling` that `--set` can give.
pub const OPTIONS: [&str; 8] = ["duration", "events", "frequency", "call_graph", "stdin", "stdout", "stderr", "save"];
/// Each parameter that names a recording, with those that name something to sample in its place.
const SUBJECTS: [(&str, &[&str]); 3] =
    [("data", &["command", "pid"]), ("before", &["old_command"]), ("after", &["new_command", "pid"])];
const WALL_CLOCK: &str = "wall-clock";
const PID_DURATION: &str = "5s";

fn directive(script: &Script) -> Option<&str> {
    script.heading().find_map(|line| line.strip_prefix(DIRECTIVE))
}

/// The parameters with which this report samples in place of reading a recording.
pub fn subjects(script: &Script) -> Vec<&'static str> {
    if directive(script).is_none() {
        return Vec::new();
    }
    let declared = SUBJECTS.iter().filter(|(recording, _)| script.declares(recording));
    declared.flat_map(|(_, subjects)| subjects.iter().copied()).collect()
}

/// Whether the report is of one run, whose length the user chooses. Half of a comparison cannot be cut short.
pub fn may_end_early(script: &Script) -> bool {
    script.declares("duration") || subjects(script).contains(&"command")
}

/// The script as it is, unless `given` names something to sample.
pub fn adapt(mut script: Script, given: &Parameters) -> Result<Script, String> {
    let Some(defaults) = directive(&script).map(String::from) else { return Ok(script) };
    let is_given = |name: &str| given.get(name).is_some_and(|value| !value.is_empty());
    for (recording, subjects) in SUBJECTS {
        let named: Vec<&str> = [&[recording], subjects].concat().into_iter().filter(|name| is_given(name)).collect();
        let subject = match named[..] {
            _ if !script.declares(recording) => continue,
            [subject] if subject != recording => subject,
            [first, second, ..] => return Err(format!("give {} either {first} or {second}, not both", script.name)),
            _ => continue,
        };
        let words = lexemes(&script.text);
        let mut edits = Vec::new();
        match &readings(&words, recording)[..] {
            [] => continue,
            [call] => {
                edits.push((bytes_of(&words, call), sampling_call(subject, &defaults, is_given)));
                // A view would run the program again for each query.
                let mut statement = words[..call.start].iter().rev().take_while(|word| !word.is(";"));
                edits.extend(
                    statement.find(|word| word.is("VIEW")).map(|word| (word.start..word.end(), "TABLE".into())),
                );
            }
            _ => {
                return Err(format!(
                    "{} reads samples(${recording}) several times, and would sample each time. Read it once, into a view",
                    script.name
                ));
            }
        }
        for call in calls(&words, "recording", recording) {
            edits.push((bytes_of(&words, &call), description(subject, is_given("save"))));
        }
        edits.sort_by_key(|(place, _)| std::cmp::Reverse(place.start));
        for (place, text) in edits {
            script.text.replace_range(place, &text);
        }
    }
    Ok(script)
}

/// A statement that gives the same rows again. Where it sampled into `$save`, it reads that file, and runs nothing.
pub fn reading_saved(statement: &str, parameters: &Parameters) -> String {
    let (words, mut text) = (lexemes(statement), statement.to_owned());
    let starts = (0..words.len()).rev().filter(|&start| words[start].is("sampling"));
    for call in starts.filter_map(|start| call_at(&words, start)) {
        let has = |text: &str| words[call.clone()].iter().any(|word| word.text == text);
        if has("$save") && parameters.get("save").is_some_and(|path| !path.is_empty()) {
            let is_given = has("$events") && parameters.get("events").is_some_and(|events| events.contains(WALL_CLOCK));
            let reading = format!("samples($save, wall_clock => {})", is_given || has(&quoted(WALL_CLOCK)));
            text.replace_range(bytes_of(&words, &call), &reading);
        }
    }
    text
}

/// The words that stand for the samples of the recording in this parameter.
fn readings(words: &[Lexeme], parameter: &str) -> Vec<Range<usize>> {
    let mut found = calls(words, "samples", parameter);
    for (start, pair) in words.windows(2).enumerate() {
        if pair[0].is("FROM") && pair[1].text.strip_prefix('$') == Some(parameter) {
            found.push(start + 1..start + 2);
        }
    }
    found
}

/// The words of each call of a function whose first argument is this parameter.
fn calls(words: &[Lexeme], function: &str, parameter: &str) -> Vec<Range<usize>> {
    let mut found = Vec::new();
    for (start, head) in words.windows(3).enumerate() {
        if head[0].is(function) && head[1].is("(") && head[2].text.strip_prefix('$') == Some(parameter) {
            found.extend(call_at(words, start));
        }
    }
    found
}

/// The words from a function's name to its closing parenthesis.
fn call_at(words: &[Lexeme], start: usize) -> Option<Range<usize>> {
    let mut depth = 0;
    let closes = |word: &Lexeme| {
        depth += i32::from(word.is("(")) - i32::from(word.is(")"));
        depth == 0
    };
    words[start + 1..].iter().position(closes).map(|last| start..start + last + 2)
}

fn bytes_of(words: &[Lexeme], call: &Range<usize>) -> Range<usize> {
    words[call.start].start..words[call.end - 1].end()
}

pub fn quoted(text: &str) -> String {
    format!("'{}'", text.replace('\'', "''"))
}

/// `defaults` are `KEY=VALUE` words.
fn sampling_call(subject: &str, defaults: &str, is_given: impl Fn(&str) -> bool) -> String {
    let mut defaults: Vec<_> = defaults.split_whitespace().filter_map(|word| word.split_once('=')).collect();
    let mut arguments = Vec::new();
    if subject == "pid" {
        arguments.push("pid => string_split($pid::text, ',')::BIGINT[], children => true".to_owned());
        defaults.push(("duration", PID_DURATION));
    } else {
        arguments.push(format!("${subject}"));
        defaults.push(("stderr", "inherit"));
    }
    for option in OPTIONS {
        if is_given(option) {
            arguments.push(format!("{option} => ${option}"));
        } else if let Some((_, value)) = defaults.iter().find(|(key, _)| *key == option) {
            let value = if value.parse::<u64>().is_ok() { value.to_string() } else { quoted(value) };
            arguments.push(format!("{option} => {value}"));
        }
    }
    format!("sampling({})", arguments.join(", "))
}

/// What `recording` would say of where and what was sampled.
fn description(subject: &str, is_saved: bool) -> String {
    let text = |value: Option<String>| value.map_or("NULL::text".into(), |value| quoted(&value));
    format!(
        "(SELECT {} AS command_line, {} AS recording, {} AS host, {} AS cpu_model, {} AS kernel)",
        if subject == "pid" { "'pid ' || $pid".into() } else { format!("${subject}") },
        if is_saved { "$save" } else { "NULL::text" },
        text(sysfs::host_name()),
        text(topology::Model::get().name.clone()),
        text(sysfs::kernel_release()),
    )
}
