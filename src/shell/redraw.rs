//! A result that takes the place of the last one on a terminal, for `.watch` and `.top`.

use std::io;

use perfql_pictures::fitted;

use super::format::{Look, Screen};
use super::output::Output;
use super::style::{Color, moves_cursor};

/// The heading, the table's rules and its notes.
const LINES_BESIDES_ROWS: usize = 9;

impl Output {
    /// How a result must look to fit one screen. `None` where results can only follow one another.
    pub fn look_in_place(&self) -> Option<Look> {
        let screen = self.screen().filter(|_| moves_cursor(&io::stdout()))?;
        let rows = screen.size.lines.saturating_sub(LINES_BESIDES_ROWS).clamp(1, screen.rows);
        Some(Look { screen: Some(Screen { rows, may_wrap: false, ..screen }), ..self.look() })
    }

    pub fn redraw(&mut self, heading: &str, result: &[u8], notices: &[String]) -> io::Result<()> {
        let Some(screen) = self.screen() else { return Ok(()) };
        let aside = |text: &str| screen.palette.paint(Color::Faint, &fitted(text, screen.size.columns));
        let mut lines = vec![aside(heading)];
        lines.extend(String::from_utf8_lossy(result).lines().map(Into::into));
        lines.extend(notices.iter().map(|notice| aside(&format!("notice: {notice}"))));
        lines.truncate(screen.size.lines.saturating_sub(1));
        // Each line is erased as it is replaced, which does not flicker as clearing the screen does.
        let body: String = lines.iter().map(|line| format!("\x1b[2K{line}\n")).collect();
        self.write(format!("\x1b[H{body}\x1b[J"))
    }
}
