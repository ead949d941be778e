//! Peers that are Python packages.

use std::process::{Command, Stdio};

use super::skip;

/// Whether Python has these modules. If it does not, the test says that it skipped.
pub fn has_python_modules(names: &[&str]) -> bool {
    let import = format!("import {}", names.join(", "));
    let status = Command::new("python3").args(["-c", &import]).stderr(Stdio::null()).status();
    let found = status.is_ok_and(|status| status.success());
    if !found {
        skip(&format!("Python lacks one of {}", names.join(", ")));
    }
    found
}
