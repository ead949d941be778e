//! Chains of dependent multiplies, whose known latency turns time into cycles.

use perfql_linux::topology::Model;

/// The length of the chain of multiplies that gives the core's clock rate.
pub const REFERENCE_MULTIPLIES: u32 = 2048;
/// The length of the chain that stands in for the target when the cost of timing is measured. An empty function would
/// be the wrong baseline, since its call and return overlap with any real work.
pub const BASELINE_MULTIPLIES: u32 = 10;

/// The latency of a 32-bit `imul`: 3 cycles on every Intel core and every Zen, and 4 on AMD's Bulldozer family.
pub fn multiply_cycles() -> f64 {
    const BULLDOZER: u32 = 0x15;
    let model = Model::get();
    if model.vendor.as_deref() == Some("AuthenticAMD") && model.family == Some(BULLDOZER) { 4.0 } else { 3.0 }
}
