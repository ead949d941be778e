//! Why a statement failed.

use std::fmt;
use std::ops::Range;

use perfql_sql::assist::Explained;
use perfql_sql::datafusion::common::DataFusionError;
use perfql_sql::{error_message, own_error};

/// Why a statement of a [`Session`](crate::Session) failed. It displays as the cause, with the remedy where there is one.
#[derive(Clone, Debug)]
pub struct Error {
    kind: ErrorKind,
    message: String,
    place: Option<Range<usize>>,
}

/// What a program can tell about an [`Error`] without reading its message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The statement is wrong: its syntax, a name, a type or an argument. Or it needs SQL that perfql lacks.
    Invalid,
    /// The statement is valid, but no answer that perfql could give would be right, or the options forbid it.
    Refused,
    /// The measured program crashed, hung or ended early.
    Program,
    /// It needs more memory than [`Options::memory_limit`](crate::Options::memory_limit) allows.
    OutOfMemory,
    /// [`Handle::cancel`](crate::Handle::cancel) was called.
    Cancelled,
    /// A bug in perfql or DataFusion.
    Internal,
    /// Any other failure, such as a file that cannot be read or an `assert` that does not hold.
    Failed,
}

impl Error {
    /// What kind of failure it is.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// The bytes of the statement that it is about, where that is known.
    pub fn place(&self) -> Option<Range<usize>> {
        self.place.clone()
    }

    pub(crate) fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into(), place: None }
    }

    pub(crate) fn from_engine(error: &DataFusionError) -> Self {
        Self::new(kind_of(error), error_message(error))
    }

    pub(crate) fn explained(error: &DataFusionError, Explained { message, place }: Explained) -> Self {
        Self { kind: kind_of(error), message, place }
    }
}

fn kind_of(error: &DataFusionError) -> ErrorKind {
    match own_error(error) {
        Some(perfql_base::Error::Cancelled) => return ErrorKind::Cancelled,
        Some(perfql_base::Error::Program(_)) => return ErrorKind::Program,
        Some(perfql_base::Error::Refused(_)) => return ErrorKind::Refused,
        Some(_) => return ErrorKind::Failed,
        None => {}
    }
    match error.find_root() {
        DataFusionError::Collection(errors) => errors.first().map_or(ErrorKind::Invalid, kind_of),
        DataFusionError::SQL(..)
        | DataFusionError::Plan(_)
        | DataFusionError::SchemaError(..)
        | DataFusionError::NotImplemented(_)
        | DataFusionError::Configuration(_) => ErrorKind::Invalid,
        DataFusionError::ResourcesExhausted(_) => ErrorKind::OutOfMemory,
        DataFusionError::Internal(_) | DataFusionError::ExecutionJoin(_) => ErrorKind::Internal,
        _ => ErrorKind::Failed,
    }
}

impl fmt::Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.message)
    }
}

impl std::error::Error for Error {}
