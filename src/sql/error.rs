//! Errors between the layers, and as users read them.

use datafusion::common::DataFusionError;
use sqlparser::parser::ParserError;

/// Carries a lower layer's error through DataFusion.
pub fn external(error: impl Into<perfql_base::Error>) -> DataFusionError {
    DataFusionError::External(Box::new(error.into()))
}

/// For a valid statement that perfql will not answer.
pub fn refused(message: impl Into<String>) -> DataFusionError {
    external(perfql_base::Error::Refused(message.into()))
}

/// The lower layer's error that this one carries.
pub fn own_error(error: &DataFusionError) -> Option<&perfql_base::Error> {
    match error.find_root() {
        DataFusionError::External(cause) => cause.downcast_ref(),
        _ => None,
    }
}

pub fn lost_task(error: tokio::task::JoinError) -> DataFusionError {
    DataFusionError::ExecutionJoin(Box::new(error))
}

/// The cause alone, without the stages of the engine that it passed through.
pub fn error_message(error: &DataFusionError) -> String {
    match error.find_root() {
        DataFusionError::Plan(message) | DataFusionError::Execution(message) => {
            own_words_on_types(message).unwrap_or(message).replace('\t', "  ")
        }
        DataFusionError::External(cause) => cause.to_string(),
        DataFusionError::SQL(cause, _) => match &**cause {
            ParserError::ParserError(message) | ParserError::TokenizerError(message) => format!("syntax: {message}"),
            ParserError::RecursionLimitExceeded => "the statement is nested too deeply; flatten it with WITH".into(),
        },
        DataFusionError::ResourcesExhausted(detail) => {
            let detail = detail.rsplit("Error: ").next().unwrap_or_default();
            format!("out of memory: raise --memory-limit, or filter and aggregate the rows sooner. {detail}")
        }
        DataFusionError::SchemaError(cause, _) => cause.to_string(),
        DataFusionError::Collection(errors) => errors.first().map(error_message).unwrap_or_default(),
        DataFusionError::NotImplemented(what) => unsupported(what),
        DataFusionError::Configuration(message) => message.clone(),
        DataFusionError::ArrowError(cause, _) => cause.to_string(),
        other => other.strip_backtrace(),
    }
}

/// DataFusion buries what a function says about its arguments' types in a paragraph of its own.
fn own_words_on_types(message: &str) -> Option<&str> {
    if message.contains("'array_slice") && message.contains("ArraySignature") {
        return Some("a slice takes a list; for text, write substr(text, start, length)");
    }
    let (_, own) = message.split_once("user-defined coercion failed with: Error during planning: ")?;
    own.split(". No function matches").next()
}

/// DataFusion names what it lacks, and often goes on with a dump of its own structures.
fn unsupported(what: &str) -> String {
    if ["OuterReferenceColumn", "ScalarSubquery", "InSubquery", "Exists"].iter().any(|name| what.contains(name)) {
        return "a subquery of this shape is not supported here; write it as a join".into();
    }
    // A dump starts as `Name(` or as `Name {`, and its name is worth keeping.
    let starts_dump = |(at, mark): &(usize, &str)| {
        let word = what[..*at].trim_end_matches(if *mark == "{" { ' ' } else { '(' }).rsplit(' ').next();
        word.is_some_and(|word| word.starts_with(char::is_uppercase) && word.contains(char::is_lowercase))
    };
    let end = what.match_indices(['(', '{']).find(starts_dump).map_or(what.len(), |(at, _)| at);
    format!("not supported: {}", what[..end].trim_start_matches("Unsupported ").trim_end())
}
