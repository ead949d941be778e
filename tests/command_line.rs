//! Flags, formats, scripts and exit statuses.

use serde_json::json;

use crate::support::{PERFQL, Sandbox};

const AWKWARD: &str = "SELECT 0xffffffffffffffff AS address, NULL AS nothing, 'a,\"b\"' AS text, 0.1 + 0.2 AS sum, \
                       {x: 1, y: CAST(NULL AS INT)} AS s, [1, 2] AS list";

fn output(format: &str, sql: &str) -> String {
    let ran = Sandbox::new().perfql(&["--format", format, "-c", sql]);
    assert_eq!((ran.status, ran.stderr.as_str()), (Some(0), ""));
    ran.stdout
}

#[test]
fn json_is_exact_and_nests() {
    let row = r#"{"address":18446744073709551615,"nothing":null,"text":"a,\"b\"","sum":0.30000000000000004,"s":{"x":1,"y":null},"list":[1,2]}"#;
    assert_eq!(output("jsonl", AWKWARD), format!("{row}\n"));
    assert_eq!(output("json", AWKWARD), format!("[{row}]\n"));
    assert_eq!(output("json", "SELECT 1 WHERE false"), "[]\n");
    assert_eq!(
        output("jsonl", "SELECT 1 / 2, 1 / 2, 'NaN'::double AS nan"),
        "{\"1 / 2\":0.5,\"1 / 2:2\":0.5,\"nan\":null}\n"
    );
}

#[test]
fn csv_has_dotted_columns() {
    let expected = "address,nothing,text,sum,s.x,s.y,list\n18446744073709551615,,\"a,\"\"b\"\"\",0.30000000000000004,1,,\"[1,2]\"\n";
    assert_eq!(output("csv", AWKWARD), expected);
    assert_eq!(output("csv", "SELECT 1 AS a WHERE false"), "a\n");
}

#[test]
fn tables_show_hex_addresses_and_hide_empty_fields() {
    let table = output("table", AWKWARD);
    assert!(table.contains("0xffffffffffffffff") && table.contains("s.x") && table.contains("nothing"), "{table}");
    assert!(!table.contains("s.y"), "{table}");
    assert!(!output("table", "SELECT chr(27) || '[2J' AS name").contains('\x1b'));
}

#[test]
fn statements_without_a_result_print_nothing() {
    for format in ["table", "csv", "json", "jsonl"] {
        assert_eq!(output(format, "CREATE TABLE t AS SELECT 1 AS a; INSERT INTO t VALUES (2); COPY t TO 't.csv'"), "");
    }
}

#[test]
fn exit_statuses_tell_failure_from_misuse() {
    let sandbox = Sandbox::new();
    for misuse in
        [&["--format", "xml"][..], &["--set", "x"], &["missing.sql"], &["report", "nope"], &["--memory-limit", "much"]]
    {
        assert_eq!(sandbox.perfql(misuse).status, Some(2), "{misuse:?}");
    }
    let ran = sandbox.run("SELECT 1 AS a; SELEC 2; SELECT 3");
    assert_eq!((ran.status, ran.stdout.as_str()), (Some(1), "{\"a\":1}\n"));
    assert!(sandbox.run("SELECT p50('a')").stderr.starts_with("error: p50 takes a number\n"));
    sandbox.fails("SELECT 'unclosed", &["Unterminated"]);
}

#[test]
fn piped_input_carries_on_after_a_failure() {
    let ran = Sandbox::new().perfql_with_input(&[], b".mode csv\nSELECT nope;\nSELECT ';' AS a -- ;\n;\nSELECT 2 AS b");
    assert_eq!((ran.status, ran.stdout.as_str()), (Some(1), "a\n;\nb\n2\n"));
}

#[test]
fn a_file_may_come_from_windows_and_a_failure_names_its_line() {
    let sandbox = Sandbox::new();
    sandbox.write("q.sql", "\u{feff}-- é\r\n-- $n = 4  how many\r\nselect $n as n;\r\n\r\nSELECT\r\n nope; SELECT 2");
    let ran = sandbox.perfql(&["--format", "CSV", "q.sql"]);
    assert_eq!((ran.status, ran.stdout.as_str()), (Some(1), "n\n4\n"));
    assert!(ran.stderr.contains("q.sql:6:"), "{}", ran.stderr);
}

#[test]
fn parameters_are_values() {
    let settings = ["text=1'; DROP TABLE t; --", "n=-5", "ratio=0.5", "id=007", "limit=1", "at=0x10"];
    let mut args: Vec<&str> = settings.iter().flat_map(|setting| ["--set", setting]).collect();
    args.extend([
        "--format",
        "jsonl",
        "-c",
        "SELECT $text AS t, 1-$n AS n, $ratio AS r, $id AS id, $at AS a, '$n' AS s LIMIT $limit",
    ]);
    let expected = json!({"t": "1'; DROP TABLE t; --", "n": 6, "r": 0.5, "id": "007", "a": 16, "s": "$n"});
    assert_eq!(Sandbox::new().perfql(&args).rows(), [expected]);
}

#[test]
fn a_parameter_keeps_its_text_wherever_text_is_wanted() {
    let sandbox = Sandbox::new();
    sandbox.sh("echo '7,,faults,9,100.00,,' > 3.10");
    for value in ["3.10", "0x10", "1e3", "-0.0", "+5", "1_000", "TRUE", "true", "123456789012345678901234567890"] {
        let query = "SELECT 'python' || $v AS joined, concat($v, '') AS called, $v::TEXT AS cast, name,
                            (SELECT count(*) FROM (VALUES ('3.1'), ('16'), ($v || '')) t(text) WHERE text = $v) AS matches
                     FROM counting('true', name => $v, events => 'duration_time')";
        let ran = sandbox.perfql(&["--format", "jsonl", "--set", &format!("v={value}"), "-c", query]);
        let expected =
            json!({"joined": format!("python{value}"), "called": value, "cast": value, "name": value, "matches": 1});
        assert_eq!(ran.rows(), [expected]);
    }
    let query = "SELECT $v * 10 AS product, 3.1 = $v AS equal, mean FROM summary($v)";
    let ran = sandbox.perfql(&["--format", "jsonl", "--set", "v=3.10", "-c", query]);
    assert_eq!(ran.rows(), [json!({"product": 31.0, "equal": true, "mean": 7.0})]);
}

#[test]
fn quoted_paths_are_tables() {
    let sandbox = Sandbox::new();
    sandbox.write("é [1]: a.csv", "id;name\n1;x\n");
    sandbox.write("b.json", "[{\"id\": 1, \"n\": 2}]");
    sandbox.write("c.jsonl", "{\"id\": 1, \"m\": 3}\n");
    sandbox.rows("COPY (SELECT 1 AS id, 4 AS p) TO 'd.parquet'");
    let joined = "FROM 'é [1]: a.csv' JOIN 'b.json' USING (id) JOIN 'c.jsonl' c ON c.id = b.id JOIN '*.parquet' d ON d.id = c.id";
    assert_eq!(sandbox.row(&format!("SELECT name, n, c.m, p {joined}")), json!({"name": "x", "n": 2, "m": 3, "p": 4}));
    sandbox.fails("FROM 'missing.csv'", &["missing.csv does not exist"]);
    let rewritten =
        "COPY (SELECT 1 AS a) TO 'r.parquet'; FROM 'r.parquet'; COPY (SELECT 2 AS b) TO 'r.parquet'; FROM 'r.parquet'";
    assert_eq!(sandbox.rows(rewritten), [json!({"a": 1}), json!({"b": 2})]);
}

#[test]
fn no_run_refuses_to_write() {
    let sandbox = Sandbox::new();
    let ran = sandbox.perfql(&["--no-run", "-c", "COPY (SELECT 1) TO 'x.csv'"]);
    assert!(ran.status == Some(1) && ran.stderr.contains("--no-run") && !sandbox.path("x.csv").exists(), "{ran:?}");
    let ran = sandbox.perfql(&["--no-run", "-c", "SET DataFusion.runtime.TEMP_directory = 'made'"]);
    assert!(ran.status == Some(1) && !sandbox.path("made").exists(), "{ran:?}");
}

#[test]
fn a_closed_pipe_ends_quietly() {
    let script =
        format!("'{PERFQL}' --format csv -c 'FROM generate_series(1, 10000000000)' 2>errors | head -n 2; cat errors");
    assert_eq!(Sandbox::new().sh(&script), "value\n1\n");
}

#[test]
fn help_and_reports_are_listed() {
    let sandbox = Sandbox::new();
    assert!(sandbox.perfql(&["-c", ".help symbols"]).stdout.contains("source_file"));
    assert!(sandbox.perfql(&["report"]).stdout.contains("machine"));
    assert_eq!(sandbox.perfql(&["report", "machine"]).status, Some(0));
}

#[cfg(not(feature = "cluster"))]
#[test]
fn a_build_without_workers_says_how_to_get_them() {
    for arguments in [&["worker", "--root", "."][..], &["--workers", "127.0.0.1:1", "-c", "SELECT 1"]] {
        assert_eq!(Sandbox::new().perfql(arguments).says("--features cluster").status, Some(2));
    }
}
