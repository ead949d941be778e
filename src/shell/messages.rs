//! What goes to standard error: notices, progress and errors.

use std::io::{IsTerminal, Write, stderr};
use std::sync::atomic::{AtomicBool, Ordering};

use perfql_sql::Listener;

use super::format::printable;

static SHOWING_PROGRESS: AtomicBool = AtomicBool::new(false);
const ERASE_LINE: &str = "\r\x1b[K";

pub struct Terminal;

impl Listener for Terminal {
    fn notice(&self, message: &str) {
        say("notice", message);
    }

    fn progress(&self, what: &str, done: u64, total: u64) {
        if stderr().is_terminal() {
            SHOWING_PROGRESS.store(true, Ordering::Relaxed);
            let _ = write!(stderr(), "{ERASE_LINE}{}: {done} of {total}", printable(what));
        }
    }
}

pub fn error(message: &str) {
    say("error", message);
}

pub fn clear_progress() {
    if SHOWING_PROGRESS.swap(false, Ordering::Relaxed) {
        let _ = write!(stderr(), "{ERASE_LINE}");
    }
}

fn say(kind: &str, message: &str) {
    clear_progress();
    let lines: Vec<_> = message.lines().map(printable).collect();
    let _ = stderr().write_all(format!("{kind}: {}\n", lines.join("\n")).as_bytes());
}
