//! Paths, scripts and CSV files as people really have them.

use serde_json::json;

use crate::support::{PERFQL, Sandbox, Value, has_program};

fn csv(contents: impl AsRef<[u8]>) -> (Value, String) {
    let sandbox = Sandbox::new();
    sandbox.write("x.csv", contents);
    let ran = sandbox.run("FROM 'x.csv'");
    (ran.rows().into(), ran.stderr)
}

#[test]
fn a_spreadsheets_csv_reads_rightly() {
    let utf16: Vec<u8> =
        "\u{feff}name\tcost\r\né\t1,5\r\nb\t-20\r\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
    for (contents, notice) in [
        ("name,cost\né,1.5\nb,-20".as_bytes(), ""),
        ("\u{feff}name,cost\r\n\r\né,1.5\r\n\r\nb,-20\r\n\r\n".as_bytes(), ""),
        ("name;cost\né;1,5\n;\nb;-20\n;\n".as_bytes(), ""),
        ("name, cost\né, 1.5\n  \nb, -20\n".as_bytes(), ""),
        ("sep=;\nname;cost\né;1,500\nb;-2,0E1\n".as_bytes(), ""),
        ("Costs, by name\n\nname;cost\né;1,5\nb;-20\n".as_bytes(), "Costs, by name"),
        ("Costs,\n,\nname,cost\né,1.5\nb,-20\n".as_bytes(), "skipped"),
        ("Costs, by name, in 2024\nname,cost\né,1.5\nb,-20\n".as_bytes(), "skipped"),
        (&utf16, ""),
    ] {
        let (rows, notices) = csv(contents);
        let contents = String::from_utf8_lossy(contents);
        assert_eq!(rows, json!([{"name": "é", "cost": 1.5}, {"name": "b", "cost": -20.0}]), "{contents}");
        assert!(notices.contains(notice) && notices.is_empty() == notice.is_empty(), "{contents}: {notices}");
    }
    assert_eq!(csv("cost\n1,5\n2,25\n").0, json!([{"cost": 1.5}, {"cost": 2.25}]));
    assert_eq!(csv("a;b\n1.234,5;1.000\n").0, json!([{"a": 1234.5, "b": 1000}]));
    assert_eq!(csv(",a,a\n0,1,2\n").0, json!([{"column1": 0, "a": 1, "a:3": 2}]));
    assert_eq!(csv("name\nf<[u8; 4]>\ng\nh\n").0, json!([{"name": "f<[u8; 4]>"}, {"name": "g"}, {"name": "h"}]));
}

#[test]
fn a_doubtful_csv_is_not_guessed_at() {
    for (contents, value) in [("a,b\nx,\"1,2\"\n", "1,2"), ("a\tb\nx\t1,234\n", "1,234")] {
        let (rows, notices) = csv(contents);
        assert!(rows[0]["b"] == value && notices.contains("'b' stays text"), "{rows} {notices}");
    }
    let sandbox = Sandbox::new();
    for (contents, message) in [
        (&b"name,cost\na,1,5\nb,2,5\n"[..], "line 2 has 3 fields, and the header has 2"),
        (b"a,b\r\n1,2\r\n3,4\r\n\r\ntotal\r\n", "line 5 has 1 fields"),
        (b"a,b\ncaf\xe9,1\n", "line 2 is not UTF-8"),
        (b"a,b\n1,\"x\ny\"\n2,\"z\n3,w\n", "line 4 opens a quote that is never closed"),
        (b"\n\n", "no columns"),
    ] {
        sandbox.write("x.csv", contents);
        sandbox.fails("FROM 'x.csv'", &["x.csv", message]);
    }
    sandbox.sh("printf 'a;b\n1;0,5\n' > 1.csv; printf 'a,b\n2,3\n' > 2.csv; printf 'b,a\n4,5\n' > 3.csv");
    assert_eq!(sandbox.number("SELECT sum(b) FROM '[12].csv'"), 3.5);
    sandbox.fails("FROM '[23].csv'", &["3.csv has the columns b, a"]);
}

#[test]
fn a_stray_cell_does_not_turn_numbers_into_text_unnoticed() {
    let sandbox = Sandbox::new();
    let with = |cell: &str| sandbox.write("x.csv", format!("name,cost\na,900\nb,{cell}\nc,12000\n"));
    let totals = "SELECT max(cost) AS most, sum(cost) AS total, count(cost) AS n FROM 'x.csv'";
    with("N/A");
    let ran = sandbox.run(totals);
    assert_eq!(ran.says("'N/A' on line 3 of x.csv").rows(), [json!({"most": 12000, "total": 12900, "n": 2})]);
    with("\"1,250.5\"");
    assert_eq!(sandbox.row(totals), json!({"most": 12000.0, "total": 14150.5, "n": 3}));

    for (cell, shown) in [
        ("timeout", "'timeout' on line 3 of x.csv is not a number"),
        ("1 250", "could be one number or a list"),
        ("\"1,250\"", "'1,250' on line 3"),
    ] {
        with(cell);
        assert_eq!(sandbox.run("SELECT count(cost) AS n FROM 'x.csv'").says(shown).rows(), [json!({"n": 3})]);
        for query in [
            "SELECT max(cost) FROM 'x.csv'",
            "FROM (SELECT cost AS c FROM 'x.csv') ORDER BY c",
            "FROM 'x.csv' WHERE cost > '1000'",
            "SELECT max(nullif(cost, 'timeout')) FROM 'x.csv'",
            "CREATE TABLE t AS FROM 'x.csv'; SELECT max(cost) FROM t",
            "SELECT arg_max(name, cost) FROM 'x.csv'",
            "SELECT rank() OVER (ORDER BY cost) FROM 'x.csv'",
        ] {
            sandbox.fails(query, &["cannot order by value", shown]);
        }
        assert_eq!(
            sandbox.number("SELECT max(cost) FROM (SELECT TRY_CAST(cost AS DOUBLE) AS cost FROM 'x.csv')"),
            12000.0
        );
        assert_eq!(sandbox.rows("FROM 'x.csv' ORDER BY cost || ''").len(), 3);
    }
    sandbox.write("x.csv", "cost\n900\n12000\nOOM\nOOM\nOOM\n");
    sandbox.fails("SELECT max(cost) FROM 'x.csv' WHERE cost <> 'OOM'", &["'OOM' on line 4"]);
    let (rows, notices) = csv("seconds\tcpus\n1.250\t0,1\n");
    assert!(rows == json!([{"seconds": "1.250", "cpus": "0,1"}]) && notices.contains("the point of '1.250'"), "{rows}");
    assert_eq!(csv("seconds\tcpus\n0.5\t0,1\n").0, json!([{"seconds": 0.5, "cpus": "0,1"}]));
    assert_eq!(csv("name\nn/a\n-\n"), (json!([{"name": "n/a"}, {"name": "-"}]), String::new()));
}

#[test]
fn quoted_numbers_are_numbers_or_are_not_ordered_as_text() {
    let sandbox = Sandbox::new();
    for rows in ["a,\"900\"\nb,12000", "\"a\",\"900\"\n\"b\",\"12000\""] {
        sandbox.write("x.csv", format!("name,cost\n{rows}"));
        assert_eq!(sandbox.number("SELECT max(cost) FROM 'x.csv'"), 12000.0, "{rows}");
    }
    sandbox.write("x.csv", "name,cost\na,\"900\"\nb,\"12000\"");
    sandbox.fails("SELECT max(cost) FROM 'x.csv'", &["its numbers are in quotes, as '900' on line 2"]);
    assert_eq!(sandbox.number("SELECT max(cost::DOUBLE) FROM 'x.csv'"), 12000.0);
    assert_eq!(sandbox.row("COPY (SELECT '3.10' AS v) TO 'v.csv'; FROM 'v.csv'"), json!({"v": "3.10"}));
}

#[test]
fn a_slice_of_text_names_substr() {
    Sandbox::new().fails("SELECT t[1:3] FROM (SELECT 'text' AS t)", &["a slice takes a list; for text, write substr"]);
}

#[test]
fn a_view_of_a_pattern_sees_the_files_that_come_later() {
    for (pattern, format) in
        [("d/*/*.csv", "csv"), ("d/*/*.json", "json"), ("d/**/*.parquet", "parquet"), ("d", "parquet")]
    {
        let rows = Sandbox::new().rows(&format!(
            "COPY (SELECT 1 AS a) TO 'd/x/1.{format}'; CREATE VIEW v AS SELECT sum(a) AS a FROM '{pattern}'; FROM v;
             COPY (SELECT 20 AS a) TO 'd/y/2.{format}'; FROM v; SELECT sum(a) AS a FROM '{pattern}'"
        ));
        assert_eq!(rows, [json!({"a": 1}), json!({"a": 21}), json!({"a": 21})], "{pattern}");
    }
}

#[test]
fn a_view_of_a_csv_file_does_not_read_a_new_file_by_the_old_columns() {
    let sandbox = Sandbox::new();
    for (contents, message) in [("b,a\n1,2\n", "its header has changed"), ("a,b\n1,2.5\n", "line 2 has changed")] {
        sandbox.write("x.csv", "a,b\n1,2\n");
        sandbox.write("new", contents);
        sandbox.fails("CREATE VIEW v AS FROM 'x.csv'; FROM counting('cp new x.csv'); FROM v", &[message]);
    }
}

#[cfg(target_arch = "x86_64")]
#[test]
fn awkward_paths_work_everywhere_from_a_windows_script_in_another_locale() {
    let sandbox = Sandbox::new();
    sandbox.sh("mkdir 'd é:x'; cc -O2 -g $LIB/../examples/fizz_buzz.c -o 'd é:x/a b:c'; printf 'a,b\n1,2.5\n' > 'd é:x/t:1.csv'");
    if has_program("localedef") {
        sandbox.sh("localedef -i de_DE -f UTF-8 ./de_DE.UTF-8; test $(LOCPATH=$PWD LC_ALL=de_DE.UTF-8 locale decimal_point) = ,");
    }
    let script = "\u{feff}-- $count = 5  how many
        select count(*) > 5 AS Ok from ANALYZE('DIR/a b:c:fizz_buzz', CPU_MODEL => 'ZNVER3');
        Select count(*) = $count As ok From Benchmark('DIR/a b:c:fizz_buzz', MODE => 'Latency', Events => 'CYCLES',
            CONFIG => {DCACHE: 'HOT'}, DATA => {RDI: 3}, samples => $count, save => 'DIR/runs');
        select count(*) >= $count as ok from runs('DIR/runs');
        select exit_code = 0 as ok from counting('DIR/a b:c', args => ['1'], stdout => 'DIR/out', TIMEOUT => '9.5S');
        copy (from 'DIR/t:1.csv') to 'DIR/u [1].parquet'; copy (from 'DIR/u [1].parquet') to 'DIR/u.csv';
        copy (from 'DIR/runs') to 'DIR/p é.svg' options (Chart 'ECDF');
        select b = 2.5 as ok from 'DIR/u.csv' -- no semicolon";
    for folder in ["d é:x", "~/d é:x"] {
        sandbox.write("d é:x/s:1.sql", script.replace("DIR", folder).replace('\n', "\r\n"));
        let output =
            sandbox.sh(&format!("HOME=$PWD LOCPATH=$PWD LC_ALL=de_DE.UTF-8 {PERFQL} --format JSONL 'd é:x/s:1.sql'"));
        assert_eq!(output, "{\"ok\":true}\n".repeat(5));
    }
    assert_eq!(sandbox.sh("cat 'd é:x/u.csv'; test -s 'd é:x/p é.svg' -a ! -e '~'"), "a,b\n1,2.5\n");
}
