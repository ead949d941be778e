//! Where results go, and in which format.

use std::io::{self, BufWriter, IsTerminal, Write};
use std::path::Path;
use std::process::{Command, Stdio};

use arrow::array::RecordBatch;
use perfql::Rows;
use perfql_linux::cancel::Cancel;
use perfql_linux::files::find_in_path;
use perfql_linux::terminal::{self, Size};

use super::engine::{Outcome, Sink};
use super::format::{Encoder, Format, Look, Screen};
use super::messages;
use super::output_file::Redirection;
use super::page::Page;
use super::style::{Color, Palette, moves_cursor, wrapped};

const DEFAULT_ROWS: usize = 1000;
/// A terminal that does not know its size is most often a program's.
const UNBOUNDED: Size = Size { columns: 10_000, lines: 10_000 };

pub struct Output {
    pub format: Format,
    pub guards_formulas: bool,
    /// How many rows a terminal shows.
    pub rows: usize,
    pub uses_pager: bool,
    pub page: Page,
    stream: BufWriter<Box<dyn Write>>,
    /// The file that `stream` writes to, if it is not standard output.
    redirection: Option<Redirection>,
    is_terminal: bool,
}

impl Output {
    pub fn new(format: Format, guards_formulas: bool, uses_pager: bool) -> Self {
        let (stream, is_terminal) = (buffered(io::stdout()), io::stdout().is_terminal());
        Self {
            format,
            guards_formulas,
            rows: DEFAULT_ROWS,
            uses_pager,
            page: Page::default(),
            stream,
            redirection: None,
            is_terminal,
        }
    }

    /// Ends the present output, and goes on in a file.
    pub fn redirect(&mut self, path: &Path, cancel: &Cancel) -> io::Result<()> {
        self.close()?;
        let redirection = Redirection::open(path, cancel)?;
        (self.stream, self.is_terminal) = (buffered(redirection.writer()?), false);
        self.redirection = Some(redirection);
        Ok(())
    }

    pub fn set_format(&mut self, format: Format) -> io::Result<()> {
        if std::mem::replace(&mut self.format, format) == format { Ok(()) } else { self.end_page() }
    }

    fn end_page(&mut self) -> io::Result<()> {
        self.page.close(&mut self.stream)?;
        self.stream.flush()
    }

    /// Ends the present output, and goes on in standard output.
    pub fn close(&mut self) -> io::Result<()> {
        let ended = self.end_page();
        let Some(redirection) = self.redirection.take() else { return ended };
        (self.stream, self.is_terminal) = (buffered(io::stdout()), io::stdout().is_terminal());
        ended.and_then(|()| redirection.close())
    }

    /// A statement or a command has ended well. At the prompt, the file shows its result at once.
    pub fn note_success(&mut self, is_interactive: bool) -> io::Result<()> {
        self.redirection.as_mut().map_or(Ok(()), |redirection| redirection.note_success(is_interactive))
    }

    pub fn is_page(&self) -> bool {
        self.format == Format::Html
    }

    pub fn screen(&self) -> Option<Screen> {
        self.is_terminal.then(|| Screen {
            size: terminal::size_of(io::stdout()).unwrap_or(UNBOUNDED),
            rows: self.rows,
            palette: Palette::of(&io::stdout()),
            may_wrap: true,
        })
    }

    pub fn look(&self) -> Look {
        Look { format: self.format, screen: self.screen(), guards_formulas: self.guards_formulas }
    }

    pub fn printer(&mut self) -> Printer<'_> {
        Printer { output: self, writer: None, caption: String::new(), omits_empty: false, has_rows: false }
    }

    /// Text for people, such as help.
    pub fn print(&mut self, text: &str) -> io::Result<()> {
        if self.is_page() {
            return self.add_to_page(&format!("<pre>{}</pre>\n", perfql_pictures::escape_html(text)));
        }
        let is_tall = self.screen().is_some_and(|screen| text.lines().count() >= screen.size.lines);
        if self.uses_pager && is_tall && moves_cursor(&io::stdout()) && page_through(text) {
            Ok(())
        } else {
            self.write(text)
        }
    }

    pub fn write(&mut self, bytes: impl AsRef<[u8]>) -> io::Result<()> {
        self.stream.write_all(bytes.as_ref())?;
        self.stream.flush()
    }

    /// Whether a person will read the results, on a terminal or a page.
    pub fn is_for_people(&self) -> bool {
        self.is_page() || self.is_terminal && !self.format.is_for_programs()
    }

    pub fn add_to_page(&mut self, html: &str) -> io::Result<()> {
        self.page.add(html, &mut self.stream)?;
        self.stream.flush()
    }

    /// The user has been told of the failure, so a further one in tidying up after it is not reported.
    pub fn note_failure(&mut self, message: &str) {
        // A page is read far from standard error, so it holds its own errors.
        if self.is_page() {
            self.page.collect_notices();
            let _ = self.add_to_page(&super::page::paragraph("error", message));
            let _ = self.note_success(false);
        }
        if let Some(redirection) = &mut self.redirection {
            if let Ok(file) = redirection.writer() {
                // Taking the writer apart drops the bytes that it still holds.
                let _ = std::mem::replace(&mut self.stream, buffered(file)).into_parts();
            }
            let _ = redirection.note_failure();
        }
    }
}

fn buffered(stream: impl Write + 'static) -> BufWriter<Box<dyn Write>> {
    BufWriter::with_capacity(1 << 16, Box::new(stream))
}

/// It says whether a pager took the text.
fn page_through(text: &str) -> bool {
    let chosen = ["PERFQL_PAGER", "PAGER"].into_iter().find_map(|name| std::env::var(name).ok());
    let pager = chosen.or_else(|| find_in_path(Path::new("less")).map(|_| "less".into()));
    let Some(pager) = pager.filter(|pager| !pager.trim().is_empty()) else { return false };
    // Leave at once if it fits, or at Ctrl-C, and keep the text on the screen.
    let less = std::env::var("LESS").unwrap_or_else(|_| "FXK".into()) + " -R";
    let started = Command::new("sh").args(["-c", &pager]).env("LESS", less).stdin(Stdio::piped()).spawn();
    let Ok(mut child) = started else { return false };
    // The user may leave before the end, which less reports as 2 after Ctrl-C.
    let _ = child.stdin.take().map(|mut input| input.write_all(text.as_bytes()));
    child.wait().is_ok_and(|status| matches!(status.code(), None | Some(0 | 2 | 130)))
}

/// Writes the result of one statement.
pub struct Printer<'a> {
    output: &'a mut Output,
    writer: Option<Box<dyn Encoder>>,
    /// What a terminal shows above a table.
    pub caption: String,
    /// Whether a result without rows is left out, where a person reads it.
    pub omits_empty: bool,
    has_rows: bool,
}

impl Sink for Printer<'_> {
    fn begin(&mut self, rows: &Rows) -> Result<(), Outcome> {
        let writer = self.output.look().writer(rows.schema(), rows.units(), rows.event_totals());
        self.writer = Some(writer.map_err(Outcome::failed)?);
        Ok(())
    }

    fn rows(&mut self, batch: &RecordBatch) -> Result<(), Outcome> {
        self.has_rows |= batch.num_rows() > 0;
        if self.output.format.is_for_programs() {
            messages::end_progress();
        }
        self.writer.iter_mut().try_for_each(|writer| writer.write(batch, &mut self.output.stream))?;
        Ok(self.output.stream.flush()?)
    }
}

impl Printer<'_> {
    pub fn finish(self) -> Result<(), Outcome> {
        let output = self.output;
        if output.is_page() {
            output.page.collect_notices();
        }
        let Some(mut writer) = self.writer else { return Ok(()) };
        if !output.is_for_people() {
            writer.finish(&mut output.stream)?;
            return Ok(output.stream.flush()?);
        }
        if self.omits_empty && !self.has_rows {
            return Ok(());
        }
        let mut bytes = Vec::new();
        if let Some(screen) = output.screen()
            && output.format == Format::Table
            && !self.caption.is_empty()
        {
            writeln!(bytes)?;
            for line in wrapped(&perfql_pictures::printable(&self.caption), screen.size.columns, usize::MAX) {
                writeln!(bytes, "{}", screen.palette.paint(Color::Cyan, &line))?;
            }
        }
        writer.finish(&mut bytes)?;
        let text = String::from_utf8_lossy(&bytes);
        Ok(if output.is_page() { output.add_to_page(&text) } else { output.print(&text) }?)
    }
}
