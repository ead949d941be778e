//! What goes to standard error: notices, progress and errors.

use std::io::{Write, stderr};
use std::ops::Range;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use perfql_linux::terminal;
use perfql_pictures::{fitted, printable};
use unicode_width::UnicodeWidthStr;

use super::style::{Color, Palette, moves_cursor};

const ERASE_LINE: &str = "\r\x1b[K";

struct State {
    /// What the statement is doing. `None` while no progress may be drawn.
    activity: Option<String>,
    is_showing_progress: bool,
    /// Those of the current statement.
    notices: Vec<String>,
    holds_notices: bool,
    /// Where each notice is said only once: those that have been.
    said: Option<Vec<String>>,
}

fn state() -> MutexGuard<'static, State> {
    static STATE: Mutex<State> = Mutex::new(State {
        activity: None,
        is_showing_progress: false,
        notices: Vec::new(),
        holds_notices: false,
        said: None,
    });
    STATE.lock().unwrap_or_else(PoisonError::into_inner)
}

impl State {
    fn clear_progress(&mut self) {
        if std::mem::take(&mut self.is_showing_progress) {
            let _ = write!(stderr(), "{ERASE_LINE}");
        }
    }
}

pub fn notice(message: &str) {
    if let Some(said) = &mut state().said {
        if said.iter().any(|earlier| earlier == message) {
            return;
        }
        said.push(message.into());
    }
    state().notices.push(message.into());
    if !state().holds_notices {
        say("notice", message);
    }
}

/// For a report, whose statements read the same recording and would each say the same about it.
pub fn say_notices_once() {
    state().said = Some(Vec::new());
}

pub fn progress(what: &str, done: u64, total: u64) {
    if let Some(activity) = &mut state().activity {
        *activity = format!("{what}: {done} of {total}");
    }
}

/// It says whether progress can be shown.
pub fn begin_statement() -> bool {
    let mut state = state();
    state.notices.clear();
    state.activity = (moves_cursor(&stderr()) && !state.holds_notices).then(|| "working".into());
    state.activity.is_some()
}

/// `ctrl_c` is what that key does.
pub fn show_progress(elapsed: Duration, ctrl_c: &str) {
    let mut state = state();
    if let Some(activity) = &state.activity {
        let line = format!("{:.1} s  {}  (Ctrl-C {ctrl_c})", elapsed.as_secs_f64(), printable(activity));
        let width = terminal::size_of(stderr()).map_or(80, |size| size.columns);
        let _ =
            write!(stderr(), "{ERASE_LINE}{}", Palette::of(&stderr()).paint(Color::Faint, &fitted(&line, width - 1)));
        state.is_showing_progress = true;
    }
}

/// For the rest of the statement, since its rows may be going to the same screen.
pub fn end_progress() {
    let mut state = state();
    state.clear_progress();
    state.activity = None;
}

pub fn take_notices() -> Vec<String> {
    std::mem::take(&mut state().notices)
}

/// While they are held, notices are only collected, and no progress is drawn.
pub fn hold_notices(holds: bool) {
    state().holds_notices = holds;
}

pub fn error(message: &str) {
    say("error", message);
}

pub fn say(kind: &str, message: &str) {
    let mut state = state();
    state.clear_progress();
    let color = match kind {
        "error" => Color::Red,
        "notice" => Color::Yellow,
        _ => Color::Faint,
    };
    let lines: Vec<_> = message.lines().map(printable).collect();
    let kind = Palette::of(&stderr()).paint(color, &format!("{kind}:"));
    let _ = stderr().write_all(format!("{kind} {}\n", lines.join("\n")).as_bytes());
}

/// Shows the line of a statement that holds `place`, and marks that.
pub fn point_at(statement: &str, place: Range<usize>, line_number: usize) {
    let width = terminal::size_of(stderr()).map_or(120, |size| size.columns).saturating_sub(8).max(20);
    let shown = |text: &str| printable(&text.replace('\t', " ")).into_owned();
    let before = shown(statement[..place.start].rsplit('\n').next().unwrap_or_default());
    let rest = statement[place.start..].lines().next().unwrap_or_default();
    let marked = shown(&rest[..place.len().min(rest.len())]).width();
    let before = match before.width() + rest.width() > width {
        true => fitted(&before.chars().rev().collect::<String>(), width / 2).chars().rev().collect(),
        false => before,
    };
    let rest = fitted(&shown(rest), width.saturating_sub(before.width()));
    let marks = Palette::of(&stderr()).paint(Color::Red, &"^".repeat(marked.min(rest.width()).max(1)));
    let lines = format!("{line_number:>4} | {before}{rest}\n{:>4} | {}{marks}\n", "", " ".repeat(before.width()));
    let _ = stderr().write_all(lines.as_bytes());
}
