//! The interactive loop.

use std::path::PathBuf;

use perfql_sql::split_statements;
use rustyline::DefaultEditor;
use rustyline::error::ReadlineError;

use super::{Failed, OnFailure, Shell, fail};

pub fn run(shell: &mut Shell) -> Result<(), Failed> {
    let mut editor = DefaultEditor::new().or_else(|error| fail(&format!("cannot use the terminal: {error}")))?;
    let history = history_file().filter(|_| shell.settings.may_run);
    // A history that cannot be read or written is no reason to refuse a shell.
    let _ = history.as_ref().map(|file| editor.load_history(file));
    eprintln!(
        "perfql {}. End statements with a semicolon; .help lists functions and commands.",
        env!("CARGO_PKG_VERSION")
    );
    let mut entry = String::new();
    while !shell.finished {
        match editor.readline(if entry.is_empty() { "perfql> " } else { "   ...> " }) {
            Ok(line) => entry.extend([&line, "\n"]),
            Err(ReadlineError::Interrupted) => entry.clear(),
            Err(ReadlineError::Eof) => break,
            Err(error) => return fail(&format!("cannot read the terminal: {error}")),
        }
        if entry.trim_start().starts_with('.') || split_statements(&entry).1.is_none() {
            if editor.add_history_entry(entry.trim()).unwrap_or(false) {
                let _ = history.as_ref().map(|file| editor.append_history(file));
            }
            let _ = shell.run_lines(std::mem::take(&mut entry).as_bytes(), None, OnFailure::Stop);
        }
    }
    Ok(())
}

fn history_file() -> Option<PathBuf> {
    let state = std::env::var_os("XDG_STATE_HOME").filter(|folder| !folder.is_empty()).map(PathBuf::from);
    let folder = state.or_else(|| Some(std::env::home_dir()?.join(".local/state")))?.join("perfql");
    std::fs::create_dir_all(&folder).ok()?;
    Some(folder.join("history"))
}
