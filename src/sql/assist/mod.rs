//! Help for someone who is typing: colours, completions, and errors that point at their cause.

mod candidates;
mod explain;
mod lexemes;
mod position;

pub use candidates::{Completions, complete, paths_from, tables};
pub use explain::{Explained, did_you_mean, explain, explain_failure};
pub use lexemes::{Kind, Lexeme, lexemes};
