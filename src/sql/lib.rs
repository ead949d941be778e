//! Internal to perfql: its SQL functions and dialect, on DataFusion.

mod arguments;
pub mod assist;
mod binding;
mod calls;
pub mod cluster;
mod copy;
mod declaration;
mod error;
mod file_uses;
mod functions;
mod host;
mod paths;
mod provider;
mod reference;
mod registry;
mod session;
mod sources;
mod totals;
mod units;

pub use arguments::parse_duration;
pub use datafusion;
pub use error::{error_message, own_error};
pub use host::Host;
pub use perfql_base::units::Units;
pub use perfql_base::{Observer, expand_home};
pub use perfql_dialect::{MAX_STATEMENT_BYTES, Parameters, Piece, check_length, split_statements, starts_query};
pub use perfql_samples::names::debuginfod::allow as allow_debuginfod;
pub use reference::{describe_function, function_summaries, reference_page};
pub use session::{Planned, plan, register};
pub use totals::EventTotals;
