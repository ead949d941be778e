//! Whatever perfql writes appears whole, or its place stays as it was.

use std::os::unix::fs::PermissionsExt;
use std::process::Stdio;
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::support::python::has_python_modules;
use crate::support::{PERFQL, Sandbox};

/// It gives many batches before it fails.
const FAILS_LATE: &str = "SELECT value, value % 3 AS k, assert(value < 300000, 'too far') AS ok FROM range(400000)";
const FILES: [&str; 8] = [
    "'r.csv'",
    "'r.tsv'",
    "'r.json'",
    "'r.parquet'",
    "'r.arrow'",
    "'r.svg'",
    "'r.csv' OPTIONS (delimiter ';')",
    "'r.parquet' OPTIONS (compression snappy, max_row_group_size 1000)",
];
const FOLDERS: [&str; 4] = [
    "'d/' STORED AS CSV",
    "'d' PARTITIONED BY (k)",
    "'d' STORED AS JSON PARTITIONED BY (k)",
    "'d' STORED AS PARQUET PARTITIONED BY (k) OPTIONS (compression snappy)",
];

/// Every file and folder, with a checksum of each file.
fn contents(sandbox: &Sandbox) -> String {
    sandbox.sh("find . -type f -exec cksum {} + -o -print | sort")
}

#[test]
fn a_copy_that_fails_changes_nothing() {
    let sandbox = Sandbox::new();
    for round in ["no older files", "older files"] {
        let before = contents(&sandbox);
        for target in FILES.iter().chain(&FOLDERS) {
            sandbox.fails(&format!("COPY ({FAILS_LATE}) TO {target}"), &["too far"]);
            assert_eq!(contents(&sandbox), before, "{target} with {round}");
        }
        sandbox.sh("for kind in csv tsv json parquet arrow svg; do echo old > r.$kind; done; mkdir -p d/k=0");
    }
}

#[test]
fn a_file_keeps_its_mode_and_its_links_and_a_pipe_is_written_through() {
    let sandbox = Sandbox::new();
    for name in ["r.csv", "r.json", "r.parquet", "r.arrow", "r.svg"] {
        let copy = |target: &str| format!("COPY (SELECT 'a' AS name, 7 AS cost) TO '{target}'");
        sandbox.sh(&format!("echo old > {name}; chmod 600 {name}; ln -s {name} link-{name}; mkfifo pipe-{name}"));
        sandbox.rows(&copy(&format!("link-{name}")));
        assert_eq!(sandbox.path(name).metadata().unwrap().permissions().mode() & 0o777, 0o600, "{name}");
        sandbox.write("copy.sql", copy(&format!("pipe-{name}")));
        sandbox
            .sh(&format!("{PERFQL} copy.sql & cmp {name} pipe-{name}; wait $!; test -p pipe-{name} -a -L link-{name}"));
    }
    sandbox.write("mixed.sql", "SELECT 1 AS a; COPY (SELECT 2 AS b) TO '/dev/stdout' STORED AS CSV; SELECT 3 AS c");
    assert_eq!(sandbox.sh(&format!("{PERFQL} --format csv mixed.sql > all; cat all")), "a\n1\nb\n2\nc\n3\n");
}

#[test]
fn a_place_that_cannot_be_written_is_refused_before_anything_runs() {
    let sandbox = Sandbox::new();
    sandbox.sh("touch file; mkdir folder.svg");
    let run = "counting('touch ran', events => 'duration_time')";
    for (sql, cause) in [
        (format!("COPY (FROM {run}) TO '/dev/full' STORED AS PARQUET"), "No space left"),
        (format!("COPY (FROM {run}) TO 'file/x.csv'"), "file is not a folder"),
        (format!("COPY (FROM {run}) TO 'file/x.svg'"), "file is not a folder"),
        (format!("COPY (FROM {run}) TO '/proc/x.json'"), "cannot write /proc/x.json"),
        (format!("COPY (FROM {run}) TO 'file' PARTITIONED BY (run)"), "file is not a folder"),
        (format!("COPY (FROM {run}) TO 'x.csv' OPTIONS (delimitre ';')"), "delimitre"),
        (format!("COPY (FROM {run}) TO 's3://bucket/x.csv'"), "writes only to this machine"),
        (format!("FROM {run} a, counting('true', save => 'file/runs') b"), "file is not a folder"),
        (format!("FROM {run} a, sampling('true', save => 'folder.svg') b"), "it is a folder"),
        (format!(".output file/x\nFROM {run}"), "file is not a folder"),
    ] {
        sandbox.fails(&sql, &[cause]);
        assert!(!sandbox.path("ran").exists(), "{sql}");
    }
}

#[test]
fn an_output_may_not_destroy_an_input_or_another_output() {
    let sandbox = Sandbox::new();
    sandbox.sh("cp /bin/cat app; echo 'a,b\n1,2' > in.csv; ln in.csv hard; ln -s app soft");
    sandbox.rows("COPY (FROM 'in.csv') TO 'in.parquet'");
    let before = contents(&sandbox);
    for (sql, problem) in [
        ("FROM counting('./app', stdout => 'app')", "app is both stdout and the program"),
        ("FROM profile('./app', stderr => 'soft')", "soft is both stderr and the program"),
        ("FROM benchmark('app:main', stdout => './app')", "is both stdout and the target"),
        ("FROM counting('./app', stdin => 'in.csv', stdout => 'hard')", "hard is both stdout and stdin"),
        ("FROM sampling('./app in.csv', stdout => 'in.csv')", "both stdout and an argument of the program"),
        ("FROM counting('sh -c \"./app <in.csv\"', stdout => 'in.csv')", "both stdout and an argument of the program"),
        ("FROM counting('./app', stdin => 'in.csv') a, counting('true', stdout => 'in.csv') b", "stdout and stdin"),
        ("FROM 'in.csv', counting('true', stdout => 'in.csv')", "both stdout and an input"),
        ("FROM '*.parquet', counting('true', stdout => 'in.parquet')", "both stdout and an input"),
        ("FROM 'in.parquet', counting('true', stdout => 'in.parquet')", "both stdout and an input"),
        ("FROM counting('true', stdout => 'o') a, counting('true', stdout => './o') b", "given twice as stdout"),
        ("FROM diff(sampling('true', save => 'p'), sampling('true', save => 'p'))", "p is given twice as save"),
        ("COPY (FROM sampling('true', save => 'x.csv')) TO 'x.csv'", "the target of COPY and save"),
        ("COPY (FROM counting('true', stdout => 'x.csv')) TO 'x.csv'", "stdout and the target of COPY"),
        (".output in.csv\nCOPY (SELECT 1) TO 'in.csv'", "already being written"),
    ] {
        if cfg!(target_arch = "x86_64") || !sql.contains("profile") {
            sandbox.fails(sql, &[problem]);
        }
        assert_eq!(contents(&sandbox), before, "{sql}");
    }
    // What is replaced whole may be read first, and one call is one writer however often it is read.
    sandbox.rows("COPY (SELECT a + 1 AS a FROM 'in.csv') TO 'in.csv'");
    let twice =
        "WITH c AS (FROM counting('sh -c \"echo 1; echo 2 >&2\"', stdout => 'o', stderr => './o')) FROM c a, c b";
    sandbox.rows(twice);
    assert_eq!(sandbox.sh("cat in.csv o"), "a\n2\n1\n2\n");
}

#[test]
fn the_output_command_replaces_a_file_only_after_success() {
    let sandbox = Sandbox::new();
    let run = |statements: &str| sandbox.perfql(&["--format", "csv", "-c", &format!(".output r.csv\n{statements}")]);
    assert_eq!(run(FAILS_LATE).status, Some(1));
    assert!(!sandbox.path("r.csv").exists());
    assert_eq!(run(&format!("SELECT 1 AS a; {FAILS_LATE}")).status, Some(1));
    assert_eq!(sandbox.sh("cat r.csv"), "a\n1\n");
    assert!(run(&format!("SELECT 2 AS a; {FAILS_LATE}")).stderr.contains("r.csv is left as it was"));
    assert_eq!(sandbox.sh("cat r.csv"), "a\n1\n");
    assert_eq!(run("SELECT a + 2 AS a FROM 'r.csv';\n.output\nFROM 'r.csv'").stdout, "a\n3\n");
}

#[test]
fn nothing_stays_after_sigterm() {
    let endless = "SELECT value, value % 3 AS k FROM range(100000000000)";
    for (sql, is_under_way) in [
        (format!("COPY ({endless}) TO 'x.parquet'"), "ls -l /proc/$PID/fd | grep \"$PWD.*deleted\""),
        (format!(".output x.csv\n{endless}"), "ls -l /proc/$PID/fd | grep \"$PWD.*deleted\""),
        (format!("COPY ({endless}) TO 'd' STORED AS CSV PARTITIONED BY (k)"), "find . -name '*.csv'"),
        (format!("{endless} ORDER BY k, value DESC"), "find . -type f"),
    ] {
        let sandbox = Sandbox::new();
        let mut command = sandbox.command(PERFQL);
        command.env("TMPDIR", sandbox.path("")).args(["--format", "csv", "--memory-limit", "30M", "-c", &sql]);
        let mut child = command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
        while sandbox.sh(&format!("PID={}; {is_under_way} || true", child.id())).is_empty() {
            assert!(child.try_wait().unwrap().is_none(), "{sql}");
            std::thread::sleep(Duration::from_millis(20));
        }
        kill(Pid::from_raw(child.id() as i32), Signal::SIGTERM).unwrap();
        let ended = child.wait_with_output().unwrap();
        assert_eq!(String::from_utf8_lossy(&ended.stderr), "", "{sql}");
        assert_eq!(ended.status.code(), Some(128 + Signal::SIGTERM as i32), "{sql}");
        assert_eq!(contents(&sandbox), ".\n", "{sql}");
    }
}

#[test]
fn copy_writes_as_the_csv_format_does_but_for_empty_text_and_heeds_options() {
    let sandbox = Sandbox::new();
    let rows =
        "SELECT * FROM (VALUES ('-O2', {a: 1, b: ['x,y']}, -0.5), ('', NULL, 1e20), (NULL, NULL, NULL)) t(name, s, v)";
    let expected = "name,s.a,s.b,v\n'-O2,1,\"[\"\"x,y\"\"]\",-0.5\n\"\",,,1e20\n\"\",,,\n";
    assert_eq!(sandbox.perfql(&["--format", "csv", "-c", rows]).stdout, expected.replace("\"\",,,1e20", ",,,1e20"));
    sandbox.rows(&format!(
        "COPY ({rows}) TO 'plain.csv'; COPY ({rows} LIMIT 0) TO 'none.csv';
         COPY ({rows} LIMIT 2) TO 'other.csv' OPTIONS (delimiter '|', has_header false, null_value 'NA', guard_formulas false)"
    ));
    assert_eq!(sandbox.sh("cat plain.csv"), expected);
    assert_eq!(sandbox.sh("cat none.csv other.csv"), "name,s.a,s.b,v\n-O2|1|\"[\"\"x,y\"\"]\"|-0.5\n\"\"|NA|NA|1e20\n");
}

#[test]
fn pandas_polars_and_duckdb_open_every_parquet_file() {
    if !has_python_modules(&["pandas", "polars", "duckdb", "pyarrow"]) {
        return;
    }
    let sandbox = Sandbox::new();
    sandbox.sh("cc -O1 -g $FIXTURES/spin.c -o spin");
    let odd = "SELECT NULL AS nothing, [] AS no_items, INTERVAL '1 day' AS span, now() - now() AS took, X'01' AS bytes,
                      0xffffffff81000040 AS high, 0xffffffff81000040 - 1 AS wide, to_timestamp_seconds(5) AS moment,
                      MAP {'k': ['v'::VARCHAR]} AS map, [{s: ['a'::VARCHAR]}] AS deep, a.value, b.value,
                      arrow_cast('x', 'Dictionary(Int32, Utf8)') AS coded FROM range(2) a, range(2) b";
    let mut queries = vec![
        odd,
        "FROM sampling('./spin both 0.1', call_graph => 'fp')",
        "FROM counting('true', events => 'duration_time', save => 'saved')",
        "FROM cpus()",
        "FROM symbols('spin') LIMIT 0",
    ];
    if cfg!(target_arch = "x86_64") {
        queries.extend([
            "FROM benchmark('imul rax, rax', samples => 4, runs => 1, save => 'saved')",
            "FROM profile('./spin both 0.01', functions => 'main', save => 'saved')",
            "FROM analyze('spin:main')",
            "FROM paths('spin:hot', max_paths => 2)",
        ]);
    }
    for (number, query) in queries.iter().enumerate() {
        sandbox.rows(&format!("COPY ({query}) TO '{number}.parquet'"));
    }
    sandbox.rows("COPY (FROM '1.parquet') TO 'parts' PARTITIONED BY (event)");
    sandbox.write(
        "read.py",
        "import glob, duckdb, pandas, polars
for path in sorted(glob.glob('**/*.parquet', recursive=True)):
    print(path, len(pandas.read_parquet(path)), len(polars.read_parquet(path)), len(duckdb.read_parquet(path).arrow().read_all()))",
    );
    let lines = sandbox.sh("python3 read.py");
    assert!(lines.lines().count() >= queries.len() + 2, "{lines}");
    for line in lines.lines() {
        let (path, counts) = line.split_once(' ').unwrap();
        let rows = sandbox.number(&format!("SELECT count(*) FROM '{path}'"));
        assert_eq!(counts, format!("{rows} {rows} {rows}"), "{path}");
    }
}
