//! Gives the linker those options for a smaller and quicker executable that work on this system.

use std::env;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

/// The first keeps one copy of identical functions, of which generic code has many. Only lld, gold and mold have it.
/// The second packs the relocations, which the loader then reads in a fraction of the time. It needs glibc 2.36.
const OPTIONS: [&str; 2] = ["-Wl,--icf=all", "-Wl,-z,pack-relative-relocs"];

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    // A program for another machine cannot be tried here. Folded functions would confuse a debugger.
    if env::var("HOST") != env::var("TARGET") || env::var("PROFILE").as_deref() != Ok("release") {
        return;
    }
    let folder = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    for option in OPTIONS.into_iter().filter(|option| works(option, &folder)) {
        println!("cargo::rustc-link-arg-bins={option}");
    }
}

/// Whether an empty program links with the option, and then runs.
fn works(option: &str, folder: &Path) -> bool {
    let (source, program) = (folder.join("empty.rs"), folder.join("empty"));
    let mut rustc = Command::new(env::var_os("RUSTC").expect("cargo sets RUSTC"));
    rustc.arg(&source).arg("-o").arg(&program).arg(format!("-Clink-arg={option}"));
    rustc.args(env::var("RUSTC_LINKER").map(|linker| format!("-Clinker={linker}")));
    rustc.args(env::var("CARGO_ENCODED_RUSTFLAGS").unwrap_or_default().split('\x1f').filter(|flag| !flag.is_empty()));
    let succeeds = |command: &mut Command| command.stderr(Stdio::null()).status().is_ok_and(|status| status.success());
    std::fs::write(&source, "fn main() {}").is_ok() && succeeds(&mut rustc) && succeeds(&mut Command::new(program))
}
