//! The docs say what the program does.

use crate::support::{Sandbox, in_repository};

#[test]
fn the_reference_page_is_current() {
    let page = std::fs::read_to_string(in_repository("docs/reference.md")).unwrap();
    let current = Sandbox::new().perfql(&["reference"]).stdout;
    assert!(page == current, "update it with: cargo run -- reference > docs/reference.md");
}
