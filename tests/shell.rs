//! Dot-commands, the last result, errors and the formats for people, through pipes.

use serde_json::json;

use crate::support::{PERFQL, Sandbox, has_program};

const HOSTILE: &str =
    "SELECT '<script>alert(1)</script> & \"q\" | *b* `c`' || chr(10) || '[x](y)' AS \"<b>\", 1 / 3 AS n";

fn output(sandbox: &Sandbox, format: &str, sql: &str) -> String {
    let ran = sandbox.perfql(&["--format", format, "-c", sql]);
    assert_eq!(ran.status, Some(0), "{}", ran.stderr);
    ran.stdout
}

#[test]
fn the_last_result_is_not_measured_again() {
    let sandbox = Sandbox::new();
    let script = "SELECT a.exit_code, b.exit_code FROM counting('sh -c \"echo >> runs\"') a, (SELECT 9 AS exit_code) b;\n\
                  SELECT nope;\n.schema _\nCREATE TABLE t AS SELECT 1;\nSELECT \"exit_code:2\" + 1 AS n FROM _;\nFROM _";
    let ran = sandbox.perfql_with_input(&["--format", "csv"], script.as_bytes());
    assert!(ran.stdout.ends_with("n\n10\nn\n10\n"), "{ran:?}");
    assert_eq!(sandbox.sh("wc -l < runs").trim(), "1");
    sandbox.fails("FROM _", &["no last result"]);
    sandbox.fails("SELECT 1; INSERT INTO _ VALUES (2)", &["can only be read"]);
    let own = sandbox.rows(
        "SELECT 1 AS a; CREATE TABLE _ AS SELECT a + 1 AS a FROM range(1), (SELECT 5 AS a); SELECT 0 AS a; FROM _",
    );
    assert_eq!(own[2], json!({"a": 6}));
}

#[test]
fn a_result_too_large_to_keep_is_not_mistaken_for_an_earlier_one() {
    let sql = "SELECT 1 AS value;\n.output /dev/null\nFROM range(1000000);\n.output\nSELECT count(*) FROM _";
    let ran = Sandbox::new().perfql(&["--memory-limit", "1M", "--format", "csv", "-c", sql]);
    assert!(ran.status == Some(1) && ran.stderr.contains("too large to keep"), "{ran:?}");
}

#[test]
fn errors_point_at_their_place_and_suggest_a_name() {
    let sandbox = Sandbox::new();
    for (sql, marked, advice) in [
        ("SELECT 'é', modle FROM cpus()", "modle", "did you mean model?"),
        ("SELECT avg(branch-misses) FROM counting('ls')", "branch-misses", "its column is branch_misses"),
        ("SELECT \"task-clock\" FROM counting('ls')", "\"task-clock\"", "its column is task_clock"),
        ("SELECT cycles:u FROM counting('ls', events => 'cycles:u')", "cycles:u", "its column is cycles_u"),
        ("SELECT cache_misses FROM counting('ls')", "cache_misses", "add 'cache-misses' to events"),
        ("SELECT 1\nFORM cpus()", "FORM", "did you mean FROM?"),
        ("SELECT geomaen(1)", "geomaen", "geomean"),
        ("FROM cpu()", "cpu", "did you mean cpus?"),
        ("FROM counting('ls', rusn => 2)", "rusn", "did you mean runs?"),
        ("FROM counting('ls', per => 'core')", "'core'", "'thread', 'cpu'"),
        ("CREATE TABLE timings AS SELECT 1; FROM timing", "timing", "did you mean timings?"),
        ("SELECT running.task_clok FROM counting('ls')", "task_clok", "did you mean task_clock?"),
        ("FROM counting('./missing-program')", "counting", "does not exist"),
        ("SELECT cpu, count(*) FROM cpus()", "cpu", "GROUP BY ALL"),
    ] {
        let stderr = sandbox.run(sql).stderr;
        let [marks, line] = [0, 1].map(|back| stderr.lines().nth_back(back).unwrap_or_default());
        let under: String = line.chars().zip(marks.chars()).filter(|(_, mark)| *mark == '^').map(|(c, _)| c).collect();
        assert!(under == marked && stderr.contains(advice), "{stderr}");
    }
}

#[test]
fn output_goes_to_a_file_and_back_unless_writing_is_forbidden() {
    let sandbox = Sandbox::new();
    let script = ".output 'my rows.csv'\nSELECT 1 / 3 AS a;\n.output\n.timer on\nSELECT 2 AS b";
    let refused = sandbox.perfql(&["--no-run", "-c", script]);
    assert!(refused.status == Some(1) && !sandbox.path("my rows.csv").exists(), "{refused:?}");
    let ran = sandbox.perfql(&["--format", "csv", "-c", script]);
    assert!(ran.stdout == "b\n2\n" && ran.stderr.starts_with("time: "), "{ran:?}");
    assert_eq!(sandbox.sh("cat 'my rows.csv'"), "a\n0.3333333333333333\n");
    sandbox.fails(".output /dev/full\nSELECT 1", &["No space"]);
}

#[test]
fn watch_measures_again_each_time_and_pipes_get_no_progress() {
    let sandbox = Sandbox::new();
    let ran = sandbox.run(".watch 1ms count=3 SELECT exit_code FROM counting('sleep 0.5', events => 'task-clock:u')");
    assert_eq!((ran.rows().len(), ran.stderr.as_str()), (3, ""));
}

#[test]
fn csv_guards_formulas_but_not_numbers() {
    let sandbox = Sandbox::new();
    let sql = "SELECT '=1+1' AS \"@a\", -5 AS b, arrow_cast('+x', 'Dictionary(Int32, Utf8)') AS c";
    assert_eq!(output(&sandbox, "csv", sql), "'@a,b,c\n'=1+1,-5,'+x\n");
    assert_eq!(sandbox.perfql(&["--format", "csv", "--no-formula-guard", "-c", sql]).stdout, "@a,b,c\n=1+1,-5,+x\n");
}

#[test]
fn a_line_holds_one_field() {
    let sql = "SELECT 'a' || chr(10) || 'b = c' AS text, {x: value / 3} AS s FROM range(1, 3)";
    let expected = "text = a\\nb = c\n s.x = 0.3333333333333333\n\ntext = a\\nb = c\n s.x = 0.6666666666666666\n\n";
    assert_eq!(output(&Sandbox::new(), "line", sql), expected);
}

#[test]
fn markdown_renders_as_the_text_that_it_was_given() {
    let sandbox = Sandbox::new();
    sandbox.write("out.md", output(&sandbox, "markdown", &format!("{HOSTILE}; SELECT '__start_' AS a_b")));
    if has_program("cmark-gfm") {
        let html = sandbox.sh("cmark-gfm --unsafe -e table out.md");
        let text = "<td>&lt;script&gt;alert(1)&lt;/script&gt; &amp; &quot;q&quot; | *b* `c`<br>[x](y)</td>";
        assert!([text, "<th>&lt;b&gt;</th>", "<td>__start_</td>"].iter().all(|part| html.contains(part)), "{html}");
        assert_eq!(html.matches("<table>").count(), 2);
    }
}

#[test]
fn a_report_is_one_page_with_its_comments_charts_and_failure() {
    let sandbox = Sandbox::new();
    let report = format!(
        "-- My <title>\n-- $n = 3  how many\n\n-- Some names.\n{HOSTILE};\n\
         -- plot: line x=value y=square\nSELECT value, value * value AS square FROM range($n);\n\
         SELECT 'a' AS name, 1 AS n UNION ALL SELECT 'b', 2;\n.plot bar\nSELECT nope"
    );
    sandbox.write("mine.sql", report);
    let ran = sandbox.perfql(&["report", "mine.sql", "--format", "html"]);
    let page = ran.stdout;
    assert!(ran.status == Some(1) && page.starts_with("<!DOCTYPE html>") && page.ends_with("</html>\n"), "{page}");
    assert_eq!(["<html", "<table", "<svg"].map(|tag| page.matches(tag).count()), [1, 3, 2]);
    for part in ["<h1>My &lt;title&gt;</h1>", "<p>Some names.</p>", "0.3333333333333333", "error: mine.sql:10:"] {
        assert!(page.contains(part), "no {part} in {page}");
    }
    assert!(!page.contains("<script>alert") && !page.contains("src="));
}

#[test]
fn plot_draws_the_last_result_or_a_query() {
    let sandbox = Sandbox::new();
    let drawn = output(&sandbox, "table", ".plot bar title='My bars' SELECT 'first' AS name, 2 AS n");
    assert!(drawn.contains("My bars") && drawn.contains("first") && drawn.contains('█'), "{drawn}");
    assert_eq!(output(&sandbox, "csv", "SELECT 1 AS a;\n.plot"), "a\n1\n");
    assert!(sandbox.perfql(&["-c", ".plot"]).stderr.contains("no result to draw"));
    let holds_4_mib = "counting('dd if=/dev/zero of=/dev/null bs=4M count=1')";
    let unit_of =
        |value| output(&sandbox, "table", &format!(".plot bar SELECT 'a' AS name, {value} FROM {holds_4_mib}"));
    assert!(unit_of("max_rss AS memory").contains("MiB") && !unit_of("max_rss / 1024 AS max_rss").contains('B'));
    sandbox.fails(".plot pie", &["ecdf, histogram"]);
}

#[test]
fn shells_complete_its_arguments_and_man_reads_its_page() {
    let sandbox = Sandbox::new();
    let complete =
        "source ./script; COMP_WORDS=(perfql report diag); COMP_CWORD=2; _perfql perfql diag report; echo $COMPREPLY";
    assert_eq!(sandbox.sh(&format!("'{PERFQL}' completions bash > script; bash -c '{complete}'")), "diagnose\n");
    if has_program("groff") {
        let page = sandbox.sh(&format!("'{PERFQL}' man | groff -man -Tascii -P-cbou -ww 2>&1"));
        assert!(["--memory-limit", ".watch", "hotspots", "NO_COLOR"].iter().all(|part| page.contains(part)), "{page}");
        assert!(!page.contains("warning"), "{page}");
    }
}
