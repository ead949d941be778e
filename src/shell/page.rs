//! `--format html`: all the results of a run as one page that needs nothing else.

use std::io::{self, Write};

use perfql::Parameters;
use perfql_pictures::escape_html;
use perfql_sql::assist::{Kind, lexemes};

use super::reader::Entry;
use super::reports::Script;
use super::{OMIT, live, messages, plot};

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
    /// The statements that have made tables and views, and how many bytes of them some section has shown with its own SQL.
    definitions: String,
    shown_definitions: usize,
    /// A chart that nobody asked for, which gives way to a `.plot` of the same rows.
    pub offered_chart: Option<String>,
}

pub fn paragraph(class: &str, text: &str) -> String {
    format!("<p class=\"{class}\">{class}: {}</p>\n", escape_html(text))
}

/// SQL that can be pasted into a shell, with each parameter's value in its place.
pub fn with_values(sql: &str, parameters: &Parameters) -> String {
    let mut text = sql.to_owned();
    for word in lexemes(sql).iter().rev().filter(|word| word.kind == Kind::Parameter) {
        if let Some(value) = parameters.get(&word.text[1..]) {
            let is_bare =
                value.parse::<bool>().is_ok() || value.parse::<u64>().is_ok_and(|number| number.to_string() == *value);
            text.replace_range(word.start..word.end(), &if is_bare { value.clone() } else { live::quoted(value) });
        }
    }
    text
}

impl Page {
    pub fn describe(&mut self, script: &Script, parameters: &Parameters) {
        self.heading = script.heading().map(Into::into).collect();
        let title = script.heading().next().filter(|line| !line.starts_with('$')).unwrap_or(&script.name);
        self.title.get_or_insert_with(|| title.into());
        let mut given: Vec<_> =
            parameters.iter().filter(|(name, value)| !value.is_empty() && script.uses(name)).collect();
        given.sort();
        let row = |(name, value): (&String, &String)| {
            format!("<dt>{}</dt><dd>{}</dd>", escape_html(name), escape_html(value))
        };
        self.preface =
            format!("<h1>{}</h1>\n<dl>{}</dl>\n", escape_html(title), given.into_iter().map(row).collect::<String>());
    }

    /// The comment above an entry, without its directives.
    pub fn prose(&self, entry: &Entry) -> String {
        let is_directive = |line: &str| [plot::DIRECTIVE, OMIT].iter().any(|name| line.starts_with(name));
        let is_prose = |line: &&String| !self.heading.contains(line) && !is_directive(line);
        entry.comment.iter().filter(is_prose).cloned().collect::<Vec<_>>().join(" ")
    }

    pub fn introduce(&mut self, entry: &Entry, parameters: &Parameters) {
        self.comment = self.prose(entry);
        let shows_text = !entry.is_command || entry.text.starts_with(".plot ");
        self.statement = if shows_text { with_values(entry.text.trim(), parameters) } else { String::new() };
    }

    pub fn note_definition(&mut self, statement: &str, parameters: &Parameters) {
        self.definitions +=
            &format!("{};\n\n", with_values(&live::reading_saved(statement.trim(), parameters), parameters));
    }

    pub fn definitions(&self) -> &str {
        &self.definitions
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
        let mut statement = std::mem::take(&mut self.statement);
        if !statement.is_empty() {
            statement.insert_str(0, &self.definitions[self.shown_definitions..]);
            self.shown_definitions = self.definitions.len();
        }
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
