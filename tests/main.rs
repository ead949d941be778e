//! The integration tests. Most drive the built `perfql` binary, as a user does.

#![cfg_attr(not(target_arch = "x86_64"), allow(unused, reason = "some helpers serve only the x86-64 tests"))]

#[cfg(target_arch = "x86_64")]
mod analyze;
#[cfg(target_arch = "x86_64")]
mod benchmark;
mod bounds;
mod changed_functions;
mod changing_files;
#[cfg(feature = "cluster")]
mod cluster;
mod command_line;
mod counting;
mod differential;
mod docs;
mod embedding;
mod events;
mod fleet;
mod glance;
mod importers;
mod inventory;
mod labels;
mod limits;
mod lockstep;
#[cfg(target_arch = "x86_64")]
mod made_up_pmu;
mod meant_inputs;
mod names;
mod one_command;
mod ordinary_input;
mod other_profilers;
mod outputs;
mod overview;
mod parsers;
#[cfg(target_arch = "x86_64")]
mod paths;
mod pictures;
mod pmu;
#[cfg(target_arch = "x86_64")]
mod profile;
mod public_recordings;
mod recordings;
mod reports;
mod round_trips;
mod sampling;
mod saved_runs;
mod shell;
mod shortcuts;
#[cfg(target_arch = "x86_64")]
mod soak;
mod sql_files;
#[cfg(target_arch = "x86_64")]
mod suites;
mod support;
mod symbolization;
mod terminal;
mod top;
mod tracepoints;
mod upstream;
mod wall_clock;
