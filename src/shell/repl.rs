//! The interactive loop.

use std::path::PathBuf;
use std::rc::Rc;

use rustyline::error::ReadlineError;
use rustyline::history::DefaultHistory;
use rustyline::{CompletionType, Config, Editor};

use super::editor::Assistant;
use super::style::Palette;
use super::{Failed, OnFailure, Shell};

const HISTORY_ENTRIES: usize = 10_000;

pub fn run(shell: &mut Shell) -> Result<(), Failed> {
    perfql_linux::heap::keep_little_free_memory();
    let config = Config::builder().completion_type(CompletionType::List).completion_show_all_if_ambiguous(true);
    let editor = config.max_history_size(HISTORY_ENTRIES).and_then(|config| Editor::with_config(config.build()));
    let mut editor: Editor<Assistant, DefaultHistory> =
        editor.or_else(|error| shell.fail(&format!("cannot use the terminal: {error}")))?;
    let history = history_file().filter(|_| shell.settings.may_run);
    // A history that cannot be read or written is no reason to refuse a shell.
    let _ = history.as_ref().map(|file| editor.load_history(file));
    eprintln!(
        "perfql {}. End statements with a semicolon. Tab completes, and .help lists functions and commands.",
        env!("CARGO_PKG_VERSION")
    );
    // The editor waits for a whole statement by itself, except on a terminal that it cannot draw on.
    let mut entry = String::new();
    while !shell.finished {
        let (engine, parameters) = (Rc::clone(&shell.engine), shell.settings.parameters.clone());
        editor.set_helper(Some(Assistant { engine, parameters, palette: Palette::of(&std::io::stdout()) }));
        match editor.readline(if entry.is_empty() { "perfql> " } else { "   ...> " }) {
            Ok(lines) => entry.extend([&lines, "\n"]),
            Err(ReadlineError::Interrupted) => entry.clear(),
            Err(ReadlineError::Eof) => break,
            Err(error) => return shell.fail(&format!("cannot read the terminal: {error}")),
        }
        if super::reader::is_whole(&entry) {
            if editor.add_history_entry(entry.trim()).unwrap_or(false) {
                let _ = history.as_ref().map(|file| editor.append_history(file));
            }
            let _ = shell.run_stream(std::mem::take(&mut entry).as_bytes(), OnFailure::Stop);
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
