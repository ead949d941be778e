//! Files that are cut or rewritten while a query reads them.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use crate::support::PERFQL;
use crate::support::recording::with_programs;

/// The query's rows wait in a pipe while `change` runs, so that most of the recording is read after it.
fn fails_after(change: &str, file: &str) {
    let Some(sandbox) = with_programs() else { return };
    sandbox.sh("cc -O1 -g $FIXTURES/touch.c -o large; truncate -s 20M large");
    sandbox.rows(
        "SELECT count(*) FROM sampling('./large 60000 2', events => 'page-faults', period => 1, save => 'x.data')",
    );
    let sql = "SET datafusion.execution.target_partitions = 1; SELECT symbol, line, file FROM 'x.data'";
    let mut command = sandbox.command(PERFQL);
    let mut perfql =
        command.args(["--format", "csv", "-c", sql]).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let mut rows = BufReader::new(perfql.stdout.take().unwrap()).lines();
    assert!(rows.any(|row| row.unwrap().ends_with("/large")));
    sandbox.sh(change);
    rows.count();
    let ended = perfql.wait_with_output().unwrap();
    let message = String::from_utf8_lossy(&ended.stderr);
    assert!(message.contains(&format!("{file}: it changed while it was being read")), "{message}");
    assert_eq!(ended.status.code(), Some(1));
}

#[test]
fn a_large_binary_that_is_cut_is_an_error() {
    fails_after("truncate -s 100 large", "large");
}

#[test]
fn a_recording_that_is_rewritten_in_place_is_an_error() {
    fails_after("dd if=/dev/zero of=x.data bs=1M seek=3 count=1 conv=notrunc", "x.data");
}
