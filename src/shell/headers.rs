//! The files that define labels, for a user who has only the executable.

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Language {
    /// perf.h, for C and C++
    #[value(aliases = ["c++", "cpp"])]
    C,
    /// perf.rs
    Rust,
    /// perf.zig
    Zig,
}

impl Language {
    pub fn header(self) -> &'static str {
        match self {
            Self::C => include_str!("../../lib/perf/perf.h"),
            Self::Rust => include_str!("../../lib/perf/perf.rs"),
            Self::Zig => include_str!("../../lib/perf/perf.zig"),
        }
    }
}
