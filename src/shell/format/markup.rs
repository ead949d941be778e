//! Markdown and HTML tables, in which text stays text.

use std::io::{self, Write};

use perfql_pictures::{escape_html, printable};

use super::grid::{Column, Grid};
use super::values::NULL;

fn markdown_text(text: &str) -> String {
    let mut escaped = String::new();
    for (number, line) in text.split('\n').enumerate() {
        escaped += if number > 0 { "<br>" } else { "" };
        let line: Vec<char> = printable(line).chars().collect();
        for (index, c) in line.iter().enumerate() {
            let is_word = |index: Option<usize>| index.and_then(|i| line.get(i)).is_some_and(|c| c.is_alphanumeric());
            match c {
                '<' => escaped += "&lt;",
                '>' => escaped += "&gt;",
                '&' => escaped += "&amp;",
                // Inside a word it is no emphasis.
                '_' if is_word(index.checked_sub(1)) && is_word(Some(index + 1)) => escaped.push('_'),
                '\\' | '|' | '`' | '*' | '_' | '[' | ']' | '~' | '$' => escaped.extend(['\\', *c]),
                _ => escaped.push(*c),
            }
        }
    }
    escaped
}

pub fn write_markdown(grid: &Grid, out: &mut dyn Write) -> io::Result<()> {
    let mut row = |cell: &dyn Fn(&Column) -> String| {
        writeln!(out, "| {} |", grid.columns.iter().map(cell).collect::<Vec<_>>().join(" | "))
    };
    row(&|column| markdown_text(&column.name))?;
    row(&|column| if column.is_number { "---:" } else { "---" }.into())?;
    (0..grid.shown).try_for_each(|index| row(&|column| markdown_text(&column.cells[index])))?;
    // Without a blank line, the next table would be more rows of this one.
    writeln!(out, "{}", grid.row_note().map(|note| format!("\n{note}\n")).unwrap_or_default())
}

pub fn write_html(grid: &Grid, out: &mut dyn Write) -> io::Result<()> {
    let text = |text: &str| text.split('\n').map(|line| escape_html(&printable(line))).collect::<Vec<_>>().join("\n");
    write!(out, "<div class=\"rows\"><table>\n<thead><tr>")?;
    for column in &grid.columns {
        write!(out, "<th{}>{}</th>", if column.is_number { " class=\"number\"" } else { "" }, text(&column.name))?;
    }
    writeln!(out, "</tr></thead>\n<tbody>")?;
    for index in 0..grid.shown {
        write!(out, "<tr>")?;
        for column in &grid.columns {
            let cell = &column.cells[index];
            let attributes = match column.exact.get(index) {
                Some(exact) if exact == NULL => " class=\"number null\"".into(),
                Some(exact) if exact != cell => format!(" class=\"number\" title=\"{}\"", escape_html(exact)),
                Some(_) => " class=\"number\"".into(),
                None => String::new(),
            };
            write!(out, "<td{attributes}>{}</td>", text(cell))?;
        }
        writeln!(out, "</tr>")?;
    }
    writeln!(out, "</tbody>\n</table></div>")
}
