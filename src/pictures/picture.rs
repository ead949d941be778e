//! Gathers rows, and gives them back as a picture or a profile.

use std::io::Write;
use std::sync::Arc;

use arrow::array::{RecordBatch, StringArray};
use arrow::compute::kernels::cmp::eq;
use arrow::compute::{cast, concat_batches, filter_record_batch};
use arrow::datatypes::{DataType, SchemaRef};
use perfql_base::stacks::{stack_columns, texts};

use crate::canvas::{Scene, png, svg};
use crate::chart::{self, Chart};
use crate::columns::Table;
use crate::options::Kind;
use crate::stacks::{Shows, Stacks, firefox, flame, folded, pprof};
use crate::text::printable;
use crate::timeline::Timeline;
use crate::{Options, Result, escape_html};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Format {
    Svg,
    Png,
    Html,
    Folded,
    Pprof,
    Firefox,
    Trace,
}

/// Each format's name, and how its files' names end.
const FORMATS: [(Format, &str, &[&str]); 7] = [
    (Format::Svg, "svg", &[".svg"]),
    (Format::Png, "png", &[".png"]),
    (Format::Html, "html", &[".html", ".htm"]),
    (Format::Folded, "folded", &[".folded", ".collapsed"]),
    (Format::Pprof, "pprof", &[".pprof", ".pprof.gz", ".pb.gz"]),
    (Format::Trace, "trace", &[".trace.json", ".trace.json.gz"]),
    (Format::Firefox, "firefox", &[".firefox.json", ".json.gz"]),
];

impl Format {
    pub fn named(name: &str) -> Option<Self> {
        FORMATS.iter().find(|(_, own, _)| own.eq_ignore_ascii_case(name)).map(|(format, ..)| *format)
    }

    pub fn of_file(path: &str) -> Option<Self> {
        let path = path.to_lowercase();
        FORMATS.iter().find(|(.., ends)| ends.iter().any(|end| path.ends_with(end))).map(|(format, ..)| *format)
    }
}

/// Stacks are added up as they come, so that a recording is never in memory as rows.
enum Content {
    Rows(SchemaRef, Vec<RecordBatch>),
    Stacks(Box<Stacks>),
    Calls(Timeline),
}

pub struct Picture {
    format: Format,
    options: Options,
    content: Content,
    /// The values of `event` that the option of that name left out.
    other_events: Vec<String>,
    rows: usize,
}

impl Picture {
    /// It fails if no rows of this schema could be drawn, so that nothing is measured in vain.
    pub fn new(format: Format, schema: &SchemaRef, options: &Options) -> Result<Self> {
        let table = Table::new(&RecordBatch::new_empty(Arc::clone(schema)))?;
        if options.event.is_some() && table.get("event").is_none() {
            fail!("the option event needs rows with a column 'event'");
        }
        let is_flame = match options.chart {
            Some(kind) => kind == Kind::Flame,
            None => options.x.is_none() && !stack_columns(schema).is_empty(),
        };
        let shows = match format {
            Format::Pprof => Some(Shows::Lines),
            Format::Firefox => Some(Shows::Samples),
            _ => (is_flame || format == Format::Folded).then_some(Shows::Names),
        };
        if options.baseline.is_some() && (shows != Some(Shows::Names) || format == Format::Folded) {
            fail!("the option baseline is for flame graphs");
        }
        let is_of_calls = format == Format::Trace || format == Format::Firefox && stack_columns(schema).is_empty();
        let content = match shows {
            _ if is_of_calls && Timeline::suits(schema) => Content::Calls(Timeline::default()),
            _ if format == Format::Trace => {
                fail!("a trace needs the columns name, start and finish, as profile gives them")
            }
            Some(shows) => Content::Stacks(Box::new(Stacks::new(schema, options, shows)?)),
            None => chart::check(&table, options).map(|()| Content::Rows(Arc::clone(schema), Vec::new()))?,
        };
        Ok(Self { format, options: options.clone(), content, other_events: Vec::new(), rows: 0 })
    }

    pub(crate) fn of(rows: &RecordBatch, options: &Options) -> Result<Self> {
        let mut picture = Self::new(Format::Html, rows.schema_ref(), options)?;
        picture.add(rows)?;
        Ok(picture)
    }

    /// Whether batches need this column. The others, which can be costly, may be left out of all of them.
    pub fn reads(&self, column: &str, data_type: &DataType) -> bool {
        match &self.content {
            Content::Stacks(stacks) => stacks.reads(column),
            Content::Calls(_) => Timeline::reads(column),
            Content::Rows(..) => chart::may_read(column, data_type, &self.options),
        }
    }

    /// Whether it takes anything from `frames` that only debug information has.
    pub fn reads_debug_info(&self) -> bool {
        match &self.content {
            Content::Stacks(stacks) => stacks.reads_debug_info(),
            Content::Rows(..) | Content::Calls(_) => true,
        }
    }

    pub fn only_sums_periods(&self) -> bool {
        matches!(&self.content, Content::Stacks(stacks) if stacks.only_sums_periods())
    }

    /// The bytes that it holds.
    pub fn size(&self) -> usize {
        match &self.content {
            Content::Stacks(stacks) => stacks.size(),
            Content::Calls(timeline) => timeline.size(),
            Content::Rows(_, batches) => batches.last().map_or(0, |batch| self.rows * batch.num_columns() * 16),
        }
    }

    pub fn add(&mut self, batch: &RecordBatch) -> Result<()> {
        let mut batch = batch.clone();
        if let (Some(wanted), Some(events)) = (&self.options.event, batch.column_by_name("event")) {
            for event in texts(events)?.iter().flatten().filter(|event| event != wanted) {
                if self.other_events.len() < 20 && !self.other_events.iter().any(|other| other == event) {
                    self.other_events.push(event.to_owned());
                }
            }
            let is_wanted = eq(&cast(events, &DataType::Utf8)?, &StringArray::new_scalar(wanted))?;
            batch = filter_record_batch(&batch, &is_wanted)?;
        }
        self.rows += batch.num_rows();
        match &mut self.content {
            Content::Stacks(stacks) => stacks.add(&batch)?,
            Content::Calls(timeline) => timeline.add(&batch)?,
            Content::Rows(schema, batches) => {
                *schema = batch.schema();
                batches.push(batch);
            }
        }
        Ok(())
    }

    /// What the reader of a profile file should know. A picture says it in its own footnote.
    pub fn notes(&self) -> Vec<String> {
        match &self.content {
            Content::Stacks(stacks) => stacks.notes(),
            Content::Calls(Timeline { left_out: rows @ 1.., .. }) => {
                vec![format!("{rows} rows have no times, and are left out")]
            }
            Content::Rows(..) | Content::Calls(_) => Vec::new(),
        }
    }

    /// The contents of its file. One whose name ends in `.gz` `is_gzipped`.
    pub fn finish(&self, is_gzipped: bool) -> Result<Vec<u8>> {
        self.check_event()?;
        let bytes = match (self.format, &self.content) {
            (Format::Folded, Content::Stacks(stacks)) => folded::write(stacks)?.into_bytes(),
            (Format::Pprof, Content::Stacks(stacks)) => pprof::write(stacks)?,
            (Format::Firefox, Content::Stacks(stacks)) => firefox::write(stacks, self.options.title.as_deref())?,
            (_, Content::Calls(timeline)) => timeline.write(),
            (Format::Png, _) => png::write(&self.scene()?)?,
            (Format::Html, _) => self.html_page()?.into_bytes(),
            _ => svg::write(&self.scene()?).into_bytes(),
        };
        if !is_gzipped && self.format != Format::Pprof {
            return Ok(bytes);
        }
        let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
        encoder.write_all(&bytes)?;
        Ok(encoder.finish()?)
    }

    fn check_event(&self) -> Result<()> {
        match &self.options.event {
            Some(event) if self.rows == 0 && !self.other_events.is_empty() => {
                fail!("no row is of the event '{event}'. There are: {}", self.other_events.join(", "))
            }
            _ => Ok(()),
        }
    }

    fn draw<T>(&self, flames: impl FnOnce(&Stacks) -> T, chart: impl FnOnce(Chart) -> T) -> Result<T> {
        self.check_event()?;
        match &self.content {
            _ if self.rows == 0 => fail!("there are no rows to draw"),
            Content::Calls(_) => fail!("calls on a timeline are a file for another viewer"),
            Content::Stacks(stacks) if stacks.events.is_empty() => fail!("no row has a weight above 0 to draw"),
            Content::Stacks(stacks) => flame::check_baseline(stacks, &self.options).map(|()| flames(stacks)),
            Content::Rows(schema, batches) => Ok(chart(Chart::new(
                &Table::new(&concat_batches(schema, batches)?)?.with_units(&self.options),
                &self.options,
            )?)),
        }
    }

    fn scene(&self) -> Result<Scene> {
        self.draw(|stacks| flame::scene(stacks, &self.options), |chart| chart.scene(&self.options))
    }

    pub(crate) fn terminal(&self, width: usize, height: usize, color: bool) -> Result<String> {
        let (width, height) = (width.clamp(20, 1000), height.clamp(8, 1000));
        self.draw(
            |stacks| flame::terminal(stacks, &self.options, width, height, color),
            |chart| chart.terminal(width, height, color),
        )
    }

    pub(crate) fn html_fragment(&self) -> Result<String> {
        let figure = |chart: Chart| {
            let style = "<svg style=\"max-width:100%;height:auto\"";
            format!(
                "<div class=\"perfql-chart\">{}</div>\n",
                svg::write(&chart.scene(&self.options)).replacen("<svg", style, 1)
            )
        };
        self.draw(|stacks| flame::html(stacks, &self.options), figure)
    }

    fn html_page(&self) -> Result<String> {
        let title = escape_html(&printable(self.options.title.as_deref().unwrap_or("perfql")));
        let policy = "default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'; img-src data:";
        Ok(format!(
            "<!DOCTYPE html>\n<html lang=\"en\">\n<head>\n<meta charset=\"utf-8\">\n\
             <meta http-equiv=\"Content-Security-Policy\" content=\"{policy}\">\n\
             <meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n\
             <link rel=\"icon\" href=\"data:,\">\n<title>{title}</title>\n</head>\n\
             <body style=\"margin:16px\">\n{}</body>\n</html>\n",
            self.html_fragment()?
        ))
    }
}
