//! Errors as users read them.

#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    #[error("cancelled")]
    Cancelled,
    /// The measured program crashed, hung or ended early.
    #[error("{0}")]
    Program(String),
    /// The request is valid, but no number that perfql could give would be right. The message has the remedy.
    #[error("{0}")]
    Refused(String),
    /// Any other failure: its cause, and the remedy where there is one.
    #[error("{0}")]
    Failed(String),
}

impl Error {
    /// Says which function failed.
    pub fn within(self, function: &str) -> Self {
        match self {
            Self::Program(cause) => Self::Program(format!("{function}: {cause}")),
            Self::Refused(cause) => Self::Refused(format!("{function}: {cause}")),
            Self::Failed(cause) => Self::Failed(format!("{function}: {cause}")),
            Self::Cancelled => Self::Cancelled,
        }
    }
}

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// An `Error::Failed` with a formatted message.
#[macro_export]
macro_rules! failure {
    ($($message:tt)*) => { $crate::Error::Failed(format!($($message)*)) };
}

/// Returns an `Error::Failed` with a formatted message.
#[macro_export]
macro_rules! fail {
    ($($message:tt)*) => { return Err($crate::failure!($($message)*).into()) };
}

/// Returns an `Error::Refused` with a formatted message.
#[macro_export]
macro_rules! refuse {
    ($($message:tt)*) => { return Err($crate::Error::Refused(format!($($message)*)).into()) };
}

/// For errors whose own message says enough.
macro_rules! failures_from {
    ($($kind:ty),*) => {$(
        impl From<$kind> for Error {
            fn from(error: $kind) -> Self {
                Self::Failed(error.to_string())
            }
        }
    )*};
}

failures_from!(
    arrow::error::ArrowError,
    iced_x86::IcedError,
    perfql_linux::events::EventError,
    perfql_linux::launch::LaunchError
);

#[cfg(target_arch = "x86_64")]
impl From<perfql_linux::tracee::TraceError> for Error {
    fn from(error: perfql_linux::tracee::TraceError) -> Self {
        if error.is_cancellation() { Self::Cancelled } else { Self::Failed(error.to_string()) }
    }
}
