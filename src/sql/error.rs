//! Errors between the layers, and as users read them.

use datafusion::common::DataFusionError;
use sqlparser::parser::ParserError;

/// Carries a lower layer's error through DataFusion.
pub fn external(error: impl Into<perfql_base::Error>) -> DataFusionError {
    DataFusionError::External(Box::new(error.into()))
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
        other => other.strip_backtrace(),
    }
}

/// DataFusion buries what a function says about its arguments' types in a paragraph of its own.
fn own_words_on_types(message: &str) -> Option<&str> {
    let (_, own) = message.split_once("user-defined coercion failed with: Error during planning: ")?;
    own.split(". No function matches").next()
}
