//! What perfql writes as CSV or JSON, it reads back.

use serde_json::json;

use crate::support::Sandbox;

const FORMATS: [&str; 4] = ["csv", "tsv", "json", "parquet"];

#[test]
fn awkward_values_come_back_as_they_were() {
    let sandbox = Sandbox::new();
    let rows = r#"SELECT * FROM (VALUES
        (1, 0xffffffff81000040, 9007199254740993, '-O2', '3.10', ['f<a, "b">', NULL, ''], [{at: 0xffffffff81000041, name: 'é'}], 1.0, true),
        (2, 0x1139, -1, '', '3.1', [], NULL, 1e-9, NULL),
        (NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL),
        (4, 0, 0, '''=a,"b"
c', '007', NULL, [], -2.5, false),
        (NULL, NULL, NULL, ' ', NULL, NULL, NULL, NULL, NULL)
    ) t(n, address, big, "-name", version, stack, frames, ratio, flag)"#;
    let rows = rows.replace("0x1139", "0x1139::BIGINT UNSIGNED").replace("(4, 0,", "(4, 0::BIGINT UNSIGNED,");
    let expected = sandbox.run(&rows);
    assert_eq!(expected.rows()[0]["address"], 0xffff_ffff_8100_0040_u64);
    for format in FORMATS {
        let ran = sandbox.run(&format!("COPY ({rows}) TO 'x.{format}'; FROM 'x.{format}'"));
        assert_eq!((&ran.stdout, ran.stderr.as_str()), (&expected.stdout, ""), "{format}");
    }
    let ran = sandbox.run(&format!("COPY ({rows}) TO 'a.json' OPTIONS (newline_delimited false); FROM 'a.json'"));
    assert_eq!(ran.stdout, expected.stdout);
    let alone = sandbox.rows("COPY (VALUES ('f'), (NULL), ('g')) TO 'one.csv'; FROM 'one.csv'");
    assert_eq!(alone, [json!({"column1": "f"}), json!({"column1": null}), json!({"column1": "g"})]);
}

#[test]
fn text_that_holds_a_delimiter_comes_back_as_it_was() {
    let sandbox = Sandbox::new();
    for rows in [
        "SELECT 1.125 AS v, '0,1' AS cpus",
        "FROM (VALUES ('main;a'), ('main;b'), ('main;c')) t(path)",
        "FROM (VALUES ('f(int, int)'), ('g(a, b)')) t(symbol)",
        "SELECT 'a;b' AS \"x;y\", 1 AS n",
        "SELECT 1 AS n, 'a;b' AS \"x;y\"",
    ] {
        for format in ["csv", "tsv"] {
            let read_back = sandbox.rows(&format!("COPY ({rows}) TO 'x.{format}'; FROM 'x.{format}'"));
            assert_eq!(read_back, sandbox.rows(rows), "{format}");
        }
    }
}

#[test]
fn addresses_stay_apart_and_join() {
    let sandbox = Sandbox::new();
    let kernel = "CREATE TABLE k AS SELECT (0xffffffff81000000 + value)::BIGINT UNSIGNED AS address FROM range(1370)";
    for format in FORMATS {
        for written in ["address", "address - 0xffffffff81000001 AS offset, address"] {
            let copy = format!("COPY (SELECT {written} FROM k) TO 'k.{format}'");
            let joined = format!("{kernel}; {copy}; SELECT count(*) FROM 'k.{format}' f JOIN k USING (address)");
            assert_eq!(sandbox.number(&joined), 1370.0, "{format}");
        }
    }
    sandbox.sh("cc -O1 $FIXTURES/spin.c -o spin; nm spin | awk 'BEGIN { print \"address\" } / main$/ { print \"0x\" $1 }' > hex.csv");
    assert_eq!(sandbox.row("SELECT name FROM 'hex.csv' JOIN symbols('spin') USING (address)")["name"], "main");
    sandbox.write("signs.csv", "a\n-1\n18446744073709551615\n");
    sandbox.write("signs.json", "{\"a\": -1}\n{\"a\": 18446744073709551615}\n");
    for file in ["signs.csv", "signs.json"] {
        assert_eq!(sandbox.row(&format!("SELECT sum(a)::TEXT AS s FROM '{file}'"))["s"], "18446744073709551614");
    }
}

#[test]
fn series_and_names_stay_apart_in_summary_and_compare() {
    let sandbox = Sandbox::new();
    for names in [["-O2", "-O3"], ["3.1", "3.10"]] {
        let rows = format!(
            "SELECT name, {{dcache: state}} AS config, {{rdi: 5}} AS data, value AS run, 2 AS operations, base * factor + value AS cycles
             FROM (VALUES ('{}', 1), ('{}', 2)) n(name, factor), (VALUES ('hot', 100), ('cold', 900)) c(state, base), range(4)
             ORDER BY factor, base, run",
            names[0], names[1]
        );
        for query in
            ["SELECT name, config, n, mean FROM summary", "SELECT baseline, candidate, config, change FROM compare"]
        {
            let expected = sandbox.rows(&format!("{query}({rows}) ORDER BY ALL"));
            assert_eq!(expected.len(), if query.ends_with("summary") { 4 } else { 2 });
            for format in FORMATS {
                sandbox.rows(&format!("COPY ({rows}) TO 'r.{format}'"));
                for file in [format!("(FROM 'r.{format}')"), format!("'r.{format}'")] {
                    assert_eq!(sandbox.rows(&format!("{query}({file}) ORDER BY ALL")), expected, "{file}");
                }
            }
        }
    }
}

#[test]
fn stacks_give_the_same_functions_and_tree() {
    let sandbox = Sandbox::new();
    sandbox.sh("cc -O1 -g -fno-omit-frame-pointer $FIXTURES/spin.c -o spin");
    sandbox.rows("COPY (FROM sampling('./spin both 0.1', call_graph => 'fp')) TO 'all.parquet'");
    for columns in ["*", "event, period, stack"] {
        for query in ["SELECT symbol, self, total FROM functions", "SELECT depth, symbol, self, total FROM call_tree"] {
            let rows = format!("SELECT {columns} FROM 'all.parquet'");
            let expected = sandbox.rows(&format!("{query}({rows}) ORDER BY ALL"));
            assert!(expected.iter().any(|row| row["symbol"] == "main"));
            for format in ["csv", "json"] {
                let read_back = format!("COPY ({rows}) TO 's.{format}'; {query}('s.{format}') ORDER BY ALL");
                assert_eq!(sandbox.rows(&read_back), expected, "{read_back}");
            }
        }
    }
}

#[test]
fn json_that_is_no_table_is_refused_by_name() {
    let sandbox = Sandbox::new();
    for (contents, message) in [
        ("{\"a\": 1}\n{\"a\": \n", "it is not valid JSON: EOF while parsing a value at line 3"),
        ("{\"a\": 900}\n{\"a\": \"n/a\"}", "'a' has values of several kinds from row 2 on"),
        ("[1, 2]", "a row is a JSON object"),
        ("[{\"a\": 1}]\n[{\"a\": 2}]", "it has several arrays"),
        ("\u{feff}{\"a\": 1}", "byte-order mark"),
        ("[]", "it has no columns"),
    ] {
        sandbox.write("x.json", contents);
        sandbox.fails("FROM 'x.json'", &["cannot read x.json", message]);
    }
}
