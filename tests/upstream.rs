//! The faults of DataFusion that src/dialect works around, each shown on a context without perfql.
//!
//! When an upgrade mends one, this fails and names the code that can go.

use arrow::util::display::{ArrayFormatter, FormatOptions};
use perfql::datafusion::common::Result;
use perfql::datafusion::prelude::SessionContext;

const TABLES: [&str; 3] = [
    "CREATE TABLE z(k INT, x INT) AS VALUES (1, 10), (2, 20)",
    "CREATE TABLE a(k INT, y INT) AS VALUES (2, 5), (3, 6)",
    "CREATE TABLE s AS SELECT {c: 1} AS st, ['f', 'g'] AS stack, 0 AS id",
];

/// Where the workaround is, a statement, and its right rows.
const FAULTS: [(&str, &str, &str); 24] = [
    ("resolve/joins.rs", "SELECT k FROM z RIGHT JOIN a USING (k) WHERE y = 6", "3"),
    ("resolve/joins.rs", "SELECT * FROM z LEFT JOIN a USING (k) WHERE x = 10", "1 10 NULL"),
    ("resolve/mod.rs", "SELECT * FROM (VALUES (2, 1), (1, 1)) EXCEPT SELECT 0, 0 ORDER BY ALL DESC LIMIT 1", "2 1"),
    ("resolve/select.rs", "SELECT st.* FROM s", "1"),
    ("resolve/aliases.rs", "SELECT 100 - x AS x FROM z ORDER BY abs(x) LIMIT 1", "90"),
    ("shorthands.rs", "SELECT 'all', count(*) FROM z WHERE x > 99 GROUP BY ALL", "all 0"),
    ("resolve/unions.rs", "SELECT max(u.b) FROM (SELECT {a: 1, c: 2} AS u UNION ALL SELECT {a: 1, b: 3})", "3"),
    ("resolve/unnest.rs", "SELECT count(f) FROM s, unnest(stack) t(f)", "2"),
    ("set_operations.rs", "SELECT count(*) FROM (VALUES (1), (1) EXCEPT ALL VALUES (1))", "1"),
    ("set_operations.rs", "SELECT count(*) FROM (VALUES (1), (1) INTERSECT ALL VALUES (1))", "1"),
    ("grammar.rs", "SELECT 'f' || 107 % 50", "f7"),
    ("grammar.rs", "SELECT 1 IS DISTINCT FROM 1 OR true", "true"),
    ("tokens.rs", "SELECT {t:1, c:2}", "{t: 1, c: 2}"),
    ("column_names.rs", "SELECT count(*) FROM (SELECT y, k FROM a UNION ALL SELECT k + 1, y FROM a)", "4"),
    ("empty_windows.rs", "SELECT max(n) FROM (SELECT row_number() OVER (ORDER BY random()) AS n FROM range(3))", "3"),
    ("integers.rs", "SELECT 7 // 2", "3"),
    ("integers.rs", "SELECT 18446744071578845248 & -4096", "18446744071578845184"),
    ("overflow.rs", "SELECT 9223372036854775807 + k > 0 FROM z WHERE k = 1", "an error"),
    ("overflow.rs", "SELECT sum(9223372036854775807 - k) FROM z", "an error"),
    ("shorthands.rs", "SELECT stack[2:] FROM s", "[g]"),
    ("shorthands.rs", "SELECT stack[array_position(stack, 'f') + 1] FROM s", "g"),
    ("array_has.rs", "SELECT array_has([18446744073709551615], -1)", "false"),
    ("struct_casts.rs", "SELECT MAP {'k': {a: 1, c: 2}} UNION ALL SELECT MAP {'k': {a: 1, b: 3}}", "an error"),
    ("unsupported.rs", "SELECT count(*) FROM z TABLESAMPLE (0 PERCENT)", "an error"),
];

async fn text_of(frame: Result<perfql::datafusion::dataframe::DataFrame>) -> String {
    let Ok(batches) = async { frame?.collect().await }.await else { return "an error".into() };
    let (options, mut values) = (FormatOptions::new().with_null("NULL"), Vec::new());
    for batch in &batches {
        for row in 0..batch.num_rows() {
            let value = |column| ArrayFormatter::try_new(column, &options).unwrap().value(row).to_string();
            values.extend(batch.columns().iter().map(|column| value(column)));
        }
    }
    values.join(" ")
}

#[tokio::test]
async fn each_workaround_is_still_needed() {
    let (bare, ours) = (SessionContext::new(), SessionContext::new());
    perfql::register(&ours).unwrap();
    for table in TABLES {
        bare.sql(table).await.unwrap();
        ours.sql(table).await.unwrap();
    }
    let mut news = Vec::new();
    for (file, statement, right) in FAULTS {
        assert_eq!(text_of(perfql::sql(&ours, statement).await).await, right, "{statement}");
        if text_of(bare.sql(statement).await).await == right {
            news.push(format!("DataFusion now gets this right, so look at src/dialect/{file}: {statement}"));
        }
    }
    assert!(news.is_empty(), "{}", news.join("\n"));
}
