//! Why a recording cannot be read at all. Damage that leaves records readable is an [`crate::Ending`] instead.

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("it is not a perf.data file: it does not begin with PERFILE2")]
    NotPerfData,
    #[error("it is an empty file, not a perf.data file; check that `perf record` ran")]
    Empty,
    #[error("it was recorded on a big-endian machine, and big-endian perf.data files are not supported")]
    BigEndian,
    #[error("it is in the PERFFILE format of perf before 3.4, which is not supported; record it with a newer perf")]
    Obsolete,
    #[error("it is truncated inside its header, before the first record; copy or record it again")]
    CutHeader,
    #[error("its header is damaged ({0}); copy or record it again")]
    DamagedHeader(&'static str),
    #[error("its compressed records expand far beyond what any real recording does, so it is taken to be damaged")]
    Expansion,
    #[error("it changed while it was being read; run the query again once it is complete")]
    Changed,
    #[error("reading it was cancelled")]
    Cancelled,
    #[error(transparent)]
    Io(std::io::Error),
}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        // Every read is first checked against the size that the file had when it was opened.
        if error.kind() == std::io::ErrorKind::UnexpectedEof { Self::Changed } else { Self::Io(error) }
    }
}
