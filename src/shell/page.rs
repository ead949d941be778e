//! `--format html`: all the results of a run as one page that needs nothing else.

use std::io::{self, Write};

use perfql::Parameters;
use perfql_pictures::escape_html;

use super::reader::Entry;
use super::reports::Script;
use super::{messages, plot};

const POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'; img-src data:";

#[derive(Default)]
pub struct Page {
    is_open: bool,
    title: Option<String>,
    /// The lines of the script's first comment, which are not repeated above its first result.
    heading: Vec<String>,
    /// What goes above the next section: a script's description, and notices.
    preface: String,
    /// The comment and the text of the entry that is running.
    comment: String,
    statement: String,
    /// A chart that nobody asked for, which gives way to a `.plot` of the same rows.
    pub offered_chart: Option<String>,
}

pub fn paragraph(class: &str, text: &str) -> String {
    format!("<p class=\"{class}\">{class}: {}</p>\n", escape_html(text))
}

impl Page {
    pub fn describe(&mut self, script: &Script, parameters: &Parameters) {
        self.heading = script.heading().map(Into::into).collect();
        let title = script.heading().next().filter(|line| !line.starts_with('$')).unwrap_or(&script.name);
        self.title.get_or_insert_with(|| title.into());
        let mut given: Vec<_> = parameters.iter().filter(|(_, value)| !value.is_empty()).collect();
        given.sort();
        let row = |(name, value): (&String, &String)| {
            format!("<dt>{}</dt><dd>{}</dd>", escape_html(name), escape_html(value))
        };
        self.preface =
            format!("<h1>{}</h1>\n<dl>{}</dl>\n", escape_html(title), given.into_iter().map(row).collect::<String>());
    }

    pub fn introduce(&mut self, entry: &Entry) {
        let is_prose = |line: &&String| !self.heading.contains(line) && !line.starts_with(plot::DIRECTIVE);
        self.comment = entry.comment.iter().filter(is_prose).cloned().collect::<Vec<_>>().join(" ");
        self.statement = if entry.is_command { String::new() } else { entry.text.trim().into() };
    }

    pub fn collect_notices(&mut self) {
        for notice in messages::take_notices().iter().map(|notice| paragraph("notice", notice)) {
            if !self.preface.contains(&notice) {
                self.preface += &notice;
            }
        }
    }

    /// Writes a section, and before the first the top of the page.
    pub fn add(&mut self, html: &str, out: &mut dyn Write) -> io::Result<()> {
        if !std::mem::replace(&mut self.is_open, true) {
            write!(
                out,
                "<!DOCTYPE html>\n<html lang=\"en\">\n<head>\n<meta charset=\"utf-8\">\n\
                 <meta name=\"viewport\" content=\"width=device-width\">\n\
                 <meta http-equiv=\"Content-Security-Policy\" content=\"{POLICY}\">\n\
                 <link rel=\"icon\" href=\"data:,\">\n<title>{}</title>\n<style>\n{}</style>\n</head>\n<body>\n",
                escape_html(self.title.as_deref().unwrap_or("perfql")),
                include_str!("page.css"),
            )?;
        }
        self.write_pending(out)?;
        let tagged = |text: String, open: &str, close: &str| match text.is_empty() {
            true => text,
            false => format!("{open}{}{close}\n", escape_html(&text)),
        };
        let comment = tagged(std::mem::take(&mut self.comment), "<p>", "</p>");
        let statement = std::mem::take(&mut self.statement);
        let statement = tagged(statement, "<details><summary>SQL</summary><pre>", "</pre></details>");
        writeln!(out, "<section>\n{comment}{html}{statement}</section>")
    }

    fn write_pending(&mut self, out: &mut dyn Write) -> io::Result<()> {
        write!(out, "{}{}", self.offered_chart.take().unwrap_or_default(), std::mem::take(&mut self.preface))
    }

    pub fn close(&mut self, out: &mut dyn Write) -> io::Result<()> {
        if !self.is_open {
            return Ok(());
        }
        self.write_pending(out)?;
        *self = Self::default();
        writeln!(out, "<footer>perfql {}</footer>\n</body>\n</html>", env!("CARGO_PKG_VERSION"))
    }
}
