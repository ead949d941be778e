//! The fuzzers' checks, on their seeds with seeded damage.

mod checks;

use std::panic::catch_unwind;
use std::path::Path;
use std::process::Command;

use crate::support::has_program;

const EXTREMES: [&[u8]; 8] =
    [&[0; 8], &[0xff; 8], &[0, 0, 0, 0x80], b"99999999999999999999", b"-", b"..", b"/", "é".as_bytes()];

fn seeds(parser: &str) -> Vec<Vec<u8>> {
    let (script, folder) = (Path::new(env!("CARGO_MANIFEST_DIR")).join("fuzz/seed"), tempfile::tempdir().unwrap());
    assert!(Command::new(script).arg(parser).arg(folder.path()).status().unwrap().success());
    let files = perfql_linux::sysfs::entries(folder.path());
    files.iter().map(|(_, path)| std::fs::read(path).unwrap()).collect()
}

/// Most of the damage leaves the length as it is, or an ELF file would never get past its header.
fn damage(input: &mut Vec<u8>, seeds: &[Vec<u8>], random: &mut fastrand::Rng) {
    let (other, at) = (random.choice(seeds).unwrap(), random.usize(..=input.len()));
    let new = match random.u8(..3) {
        0 => vec![random.u8(..)],
        1 => random.choice(EXTREMES).unwrap().to_vec(),
        _ => other.iter().skip(random.usize(..=other.len())).take(random.usize(..12)).copied().collect(),
    };
    let replaced = if random.u8(..6) == 0 { random.usize(..4) } else { new.len() };
    input.splice(at..input.len().min(at + replaced), new);
}

fn withstands(parser: &str, check: fn(&[u8]) -> bool, rounds: usize) {
    let (seeds, mut random, mut accepted) = (seeds(parser), fastrand::Rng::with_seed(10), 0);
    for seed in seeds.iter().cycle().take(rounds) {
        let mut input = seed.clone();
        (0..random.usize(..3 + seed.len() / 500)).for_each(|_| damage(&mut input, &seeds, &mut random));
        let outcome = catch_unwind(|| check(&input));
        accepted += usize::from(outcome.unwrap_or_else(|_| panic!("the input was b\"{}\"", input.escape_ascii())));
    }
    assert!((rounds / 10..rounds).contains(&accepted), "{accepted} of {rounds} inputs were accepted");
}

#[test]
fn commands() {
    withstands("commands", checks::commands, 5000);
}

#[test]
fn events() {
    withstands("events", checks::events, 200);
}

#[test]
fn what_only_looks_like_a_tracepoint_is_unknown() {
    assert!(checks::events(b"sched:sched_switch"));
    for name in ["::", "sched::", ".:.", "sched:..", ":sched"] {
        assert!(!checks::events(name.as_bytes()), "{name}");
    }
}

#[test]
fn imports() {
    withstands("imports", checks::imports, 2000);
}

#[test]
fn a_section_that_claims_more_than_the_file_holds_is_read_no_further() {
    let mut program = seeds("labels").into_iter().find(|file| file[16] == 2).unwrap();
    let table = u64::from_le_bytes(program[0x28..0x30].try_into().unwrap()) as usize;
    let is_constants = |header: &&mut [u8]| header[4..9] == [1, 0, 0, 0, 2];
    program[table..].chunks_mut(64).find(is_constants).unwrap()[0x26] = 1;
    assert!(checks::labels(&program));
}

#[test]
fn labels() {
    withstands("labels", checks::labels, 1000);
}

#[test]
#[cfg(target_arch = "x86_64")]
fn lifter() {
    withstands("lifter", checks::lifter, 1000);
}

#[test]
fn profiles() {
    withstands("profiles", checks::profiles, 3000);
}

#[test]
fn runtime_tables() {
    if has_program("go") && has_program("xz") {
        withstands("runtime_tables", checks::runtime_tables, 400);
    }
}

#[test]
fn targets() {
    withstands("targets", checks::targets, 2000);
}

/// Real recordings differ from run to run, so the seeded test of perf.data is in its own crate, on synthetic ones.
#[test]
fn perf_data() {
    assert!(checks::perf_data(b"PERFILE2\x10\0\0\0\0\0\0\0") && !checks::perf_data(b"PERFILE2"));
}
