//! What perfql adds to the engine's protocol: two calls, and the headers of every request.

use std::error::Error;
use std::time::Duration;

use arrow::datatypes::Schema;
use datafusion::common::{Result, internal_datafusion_err};
use datafusion_proto::protobuf;
use perfql_base::access::Access;
use perfql_tables::dataset::{Dataset, Layout, Question, Survey};
use perfql_tables::format::{self, Options};

pub const SURVEY: &str = "/perfql.Worker/Survey";
pub const REPORT: &str = "/perfql.Worker/Report";
pub const VERSION_HEADER: &str = "perfql-version";
pub const TASK_HEADER: &str = "perfql-task";
pub const DEFAULT_PORT: u16 = 7654;

/// A peer that is silent for the sum of these is taken for dead.
pub const PING_INTERVAL: Duration = Duration::from_secs(1);
pub const PATIENCE: Duration = Duration::from_secs(5);

/// Raise it when a message, or the partial state of an aggregate, changes between releases.
const REVISION: u32 = 4;

/// Both sides must have the same, since plans and partial aggregates have no stable form.
pub fn version() -> String {
    format!("{} (protocol {REVISION}, DataFusion {})", env!("CARGO_PKG_VERSION"), datafusion::DATAFUSION_VERSION)
}

pub fn mismatch(of_worker: &str, of_query: &str) -> String {
    format!("it has version {of_worker}, and the query comes from {of_query}; install the same perfql on both")
}

/// The outer layers of a network error only say that it is one.
pub fn root_cause(error: &(dyn Error + 'static)) -> String {
    std::iter::successors(Some(error), |&error| error.source()).last().unwrap_or(error).to_string()
}

/// They travel as their positions here.
const QUESTIONS: [Question; 5] =
    [Question::Matches, Question::Formats, Question::Columns, Question::Events, Question::Identities];

fn position<T: PartialEq>(all: &[T], one: T) -> u32 {
    all.iter().take_while(|other| **other != one).count() as u32
}

fn at<T: Copy>(all: &[T], position: u32) -> Result<T> {
    all.get(position as usize).copied().ok_or_else(|| internal_datafusion_err!("a message has an unknown value"))
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct DatasetMessage {
    #[prost(string, tag = 1)]
    function: String,
    #[prost(string, repeated, tag = 2)]
    patterns: Vec<String>,
    #[prost(btree_map = "string, string", tag = 3)]
    options: Options,
}

impl DatasetMessage {
    pub fn new(dataset: &Dataset) -> Self {
        let Dataset { format, patterns, .. } = dataset;
        Self { function: format.function().into(), patterns: patterns.clone(), options: format.options() }
    }

    pub fn within(self, access: &Access) -> Result<Dataset> {
        let format = format::named(&self.function, &self.options);
        let format = format.ok_or_else(|| internal_datafusion_err!("a worker does not run {}", self.function))?;
        Ok(Dataset::new(format, self.patterns, access.clone()))
    }
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct LayoutMessage {
    #[prost(message, required, tag = 1)]
    own: protobuf::Schema,
    #[prost(string, repeated, tag = 2)]
    keys: Vec<String>,
}

impl LayoutMessage {
    pub fn new(layout: &Layout) -> Result<Self> {
        Ok(Self { own: (&Schema::new(layout.own.clone())).try_into()?, keys: layout.keys.clone() })
    }

    pub fn layout(self) -> Result<Layout> {
        Ok(Layout { own: Schema::try_from(&self.own)?.fields, keys: self.keys })
    }
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct SurveyRequest {
    #[prost(message, required, tag = 1)]
    dataset: DatasetMessage,
    #[prost(uint32, tag = 2)]
    question: u32,
}

impl SurveyRequest {
    pub fn new(dataset: &Dataset, question: Question) -> Self {
        Self { dataset: DatasetMessage::new(dataset), question: position(&QUESTIONS, question) }
    }

    pub fn answer(self, access: &Access) -> Result<SurveyReply> {
        let survey = self.dataset.within(access)?.survey(at(&QUESTIONS, self.question)?);
        let Survey { matched, formats, layout, events, fingerprints } =
            survey.map_err(perfql_sql::cluster::external)?;
        Ok(SurveyReply {
            version: version(),
            fingerprints: fingerprints.into_iter().collect(),
            matched: matched.into_iter().collect(),
            formats: formats.into_iter().collect(),
            layout: LayoutMessage::new(&layout)?,
            events: events.into_iter().collect(),
        })
    }
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct SurveyReply {
    #[prost(string, tag = 1)]
    pub version: String,
    #[prost(string, repeated, tag = 3)]
    matched: Vec<String>,
    #[prost(string, repeated, tag = 4)]
    formats: Vec<String>,
    #[prost(message, required, tag = 5)]
    layout: LayoutMessage,
    #[prost(string, repeated, tag = 6)]
    events: Vec<String>,
    #[prost(fixed64, repeated, tag = 7)]
    fingerprints: Vec<u64>,
}

impl SurveyReply {
    pub fn survey(self) -> Result<Survey> {
        Ok(Survey {
            matched: self.matched.into_iter().collect(),
            formats: self.formats.into_iter().collect(),
            layout: self.layout.layout()?,
            events: self.events.into_iter().collect(),
            fingerprints: self.fingerprints.into_iter().collect(),
        })
    }
}

/// What a task has to say besides its rows. The request is the task's name.
#[derive(Clone, PartialEq, prost::Message)]
pub struct Report {
    /// Those since the last report.
    #[prost(string, repeated, tag = 1)]
    pub notices: Vec<String>,
    #[prost(string, repeated, tag = 2)]
    pub mixed_events: Vec<String>,
    /// How many rows it sent, once it has sent them all.
    #[prost(uint64, optional, tag = 3)]
    pub rows: Option<u64>,
}
