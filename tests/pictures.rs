//! `COPY` to pictures, profile files and CSV, read back by programs that are not ours.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::{ArrayRef, Float64Array, Int64Array, ListBuilder, RecordBatch, StringArray, StringBuilder};
use perfql::datafusion::prelude::SessionContext;
use perfql_pictures::{Options, html_fragment, suits_a_chart, terminal};

use crate::support::browser::title_after;
use crate::support::recording::with_perf;
use crate::support::{Sandbox, Value, has_program, skip};

/// Of 1,000 cycles, 600 are in or under `parse`, which also calls itself.
const STACKS: &str = "CREATE TABLE s AS FROM (VALUES
    ('cycles', ['read', 'parse', 'main'], 300, 1000000, 7, 'app'), ('cycles', ['parse', 'parse', 'main'], 200, 2000000, 7, 'app'),
    ('cycles', ['read', 'parse', 'main'], 100, 3000000, 7, 'app'), ('cycles', ['sum<[u8; 4]>', 'main'], 400, 4000000, 7, 'app'),
    ('faults', [NULL, 'main'], 5, 5000000, 7, 'app')) AS t(event, stack, period, time, pid, comm);";
const HOSTILE: &str = "</script><img src=x onerror=\"document.title='run'\"><!-- & ]]> \n\x1b[2J\u{202e}";
const HOSTILE_SHOWN: &str = "</script><img src=x onerror=\"document.title='run'\"><!-- & ]]> \\n\\u{1b}[2J\\u{202e}";

fn read(sandbox: &Sandbox, name: &str) -> String {
    std::fs::read_to_string(sandbox.path(name)).unwrap()
}

/// The elements of an SVG with this tag, as Python's XML parser finds them: their attributes, and all their `text`.
fn elements(sandbox: &Sandbox, file: &str, tag: &str) -> Vec<Value> {
    let script = "import json, sys, xml.etree.ElementTree as tree
found = tree.parse(sys.argv[1]).iterfind('.//{*}' + sys.argv[2])
print(json.dumps([dict(e.attrib, text=''.join(e.itertext())) for e in found]))";
    let output = sandbox.command("python3").args(["-c", script, file, tag]).output().unwrap();
    serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{}", String::from_utf8_lossy(&output.stderr)))
}

fn texts(sandbox: &Sandbox, file: &str, tag: &str) -> Vec<String> {
    let all = elements(sandbox, file, tag).into_iter().map(|element| element["text"].as_str().unwrap().to_owned());
    all.filter(|text| !text.is_empty()).collect()
}

fn number(element: &Value, attribute: &str) -> f64 {
    element[attribute].as_str().unwrap().parse().unwrap()
}

fn batch<const N: usize>(columns: [(&str, ArrayRef); N]) -> RecordBatch {
    RecordBatch::try_from_iter(columns).unwrap()
}

fn names(names: &[&str]) -> ArrayRef {
    Arc::new(StringArray::from(names.to_vec()))
}

fn numbers(numbers: &[f64]) -> ArrayRef {
    Arc::new(Float64Array::from(numbers.to_vec()))
}

fn options(pairs: &[(&str, &str)]) -> Options {
    let mut options = Options::default();
    pairs.iter().for_each(|(key, value)| options.set(key, value).unwrap());
    options
}

fn stacks(stacks: &[&[&str]]) -> ArrayRef {
    let mut lists = ListBuilder::new(StringBuilder::new());
    stacks.iter().for_each(|stack| lists.append_value(stack.iter().map(Some)));
    Arc::new(lists.finish())
}

#[test]
fn a_flame_graph_keeps_events_apart_even_where_the_query_drops_them() {
    if !has_program("python3") {
        return;
    }
    let sandbox = Sandbox::new();
    for rows in [
        "s",
        "(SELECT stack, period FROM s WHERE pid = 7 ORDER BY time LIMIT 9)",
        "(SELECT stack, sum(period) FROM (SELECT stack, period FROM s) t GROUP BY stack)",
        "(SELECT stack, period FROM s WHERE period > 200 UNION ALL SELECT stack, period FROM s WHERE period <= 200)",
    ] {
        sandbox.rows(&format!("{STACKS} COPY {rows} TO 'flame.svg'"));
        let frames = elements(&sandbox, "flame.svg", "rect");
        let frame =
            |tip: &str| frames.iter().find(|frame| frame["text"] == tip).unwrap_or_else(|| panic!("{rows}: {tip}"));
        let (all, parse, read) =
            (frame("all (1000, 100.00%)"), frame("parse (600, 60.00%)"), frame("read (400, 40.00%)"));
        frame("[unknown] (5, 100.00%)");
        assert!((number(parse, "width") / number(all, "width") - 0.6).abs() < 0.002);
        assert!(number(read, "y") < number(parse, "y") && number(parse, "y") < number(all, "y"));
    }
}

#[test]
fn folded_stacks_agree_with_perf_and_are_read_by_flamegraph_pl() {
    let sandbox = Sandbox::new();
    sandbox
        .fails(&format!("{STACKS} COPY (SELECT stack, period FROM s) TO 'x.folded'"), &["one event", "cycles, faults"]);
    sandbox.fails(&format!("{STACKS} COPY s TO 'x.folded' OPTIONS (event 'misses')"), &["There are: cycles, faults"]);
    sandbox.rows(&format!("{STACKS} COPY s TO 'x.txt' STORED AS folded OPTIONS (event cycles, series comm)"));
    assert_eq!(
        read(&sandbox, "x.txt"),
        "app;main;parse;parse 200\napp;main;parse;read 400\napp;main;sum<[u8: 4]> 400\n"
    );
    let reader = "/usr/share/perl5/Devel/NYTProf/flamegraph.pl";
    match std::path::Path::new(reader).exists() {
        true => assert!(sandbox.sh(&format!("perl {reader} x.txt")).contains("parse (600 samples, 60.00%)")),
        false => skip("flamegraph.pl is not installed"),
    }

    let Some(sandbox) = with_perf() else { return };
    sandbox.record("-g", "./spin both 0.2");
    sandbox.rows("COPY (FROM 'perf.data') TO 'x.folded'");
    let weight = |line: &str| line.rsplit_once(' ').unwrap().1.parse::<u64>().unwrap();
    let ours: u64 = read(&sandbox, "x.folded").lines().filter(|line| line.contains(";hot ")).map(weight).sum();
    let script = sandbox.sh("perf script -G -F period,ip,sym");
    let period = |line: &str| line.split_whitespace().next().unwrap().parse::<u64>().unwrap();
    assert_eq!(ours, script.lines().filter(|line| line.ends_with(" hot")).map(period).sum::<u64>());
    assert!(ours > 0);
}

#[test]
fn pprof_reads_each_event_and_the_source_lines() {
    if !has_program("go") {
        return;
    }
    let sandbox = Sandbox::new();
    let top = |flags: &str| -> BTreeMap<String, [String; 2]> {
        let table = sandbox.sh(&format!("HOME=$PWD go tool pprof -top -symbolize=none {flags} x.pprof"));
        let rows = table.lines().skip_while(|line| !line.contains("flat%")).skip(1);
        let cells = rows.map(|line| line.split_whitespace().map(str::to_owned).collect::<Vec<_>>());
        cells.map(|cells| (cells[5..].join(" "), [cells[0].clone(), cells[3].clone()])).collect()
    };
    sandbox.rows(&format!("{STACKS} COPY s TO 'x.pprof'"));
    let cycles = top("");
    assert_eq!(
        [&cycles["parse"], &cycles["main"], &cycles["sum<[u8; 4]>"]],
        [&["200", "600"], &["0", "1000"], &["400", "400"]]
    );
    assert_eq!(top("-sample_index=faults")["[unknown]"], ["5", "5"]);
    sandbox.rows(
        "COPY (SELECT 'cpu-clock:u' AS event, 250000000 AS period,
                      [{file: '/bin/x', symbol: 'f', source_file: 'x.c', line: 12}] AS frames) TO 'x.pprof'",
    );
    assert_eq!(top("-lines")["f x.c:12"], ["250ms", "250ms"]);
}

#[test]
fn the_firefox_profiler_reads_threads_and_weights() {
    if !has_program("profiler-cli") {
        return;
    }
    let sandbox = Sandbox::new();
    sandbox.rows(&format!("{STACKS} COPY s TO 'x.json.gz'"));
    let output = sandbox.sh("export HOME=$PWD PROFILER_CLI_SESSION_DIR=$PWD/sessions PROFILER_CLI_NO_SYMBOLICATE=1
         trap 'profiler-cli stop --all >&2' EXIT
         # On a busy machine `load` stops waiting, but the profile is still loaded.
         profiler-cli load --session s x.json.gz >&2 || true
         for _ in $(seq 60); do profiler-cli profile info --session s > info && break; sleep 0.5; done
         profiler-cli thread functions --session s --json");
    let info = read(&sandbox, "info");
    assert!(info.contains("app (cycles)") && info.contains("app (faults)"), "{info}");
    let output: Value = serde_json::from_str(&output).unwrap();
    let functions = output["functions"].as_array().unwrap();
    let parse = functions.iter().find(|function| function["name"] == "parse").unwrap();
    assert_eq!([&parse["selfSamples"], &parse["totalSamples"]], [2, 6], "{parse}");
}

#[test]
fn in_a_browser_each_flame_graph_zooms_and_searches_and_names_stay_text() {
    if !has_program("chromium") {
        return;
    }
    let sandbox = Sandbox::new();
    sandbox.rows(&format!("{STACKS} COPY s TO 'flame.html'"));
    let other = batch([("stack", stacks(&[&[HOSTILE]]))]);
    let titled = options(&[("title", HOSTILE)]);
    let bars = html_fragment(&batch([(HOSTILE, numbers(&[1.0])), ("name", names(&[HOSTILE]))]), &titled).unwrap();
    let page = read(&sandbox, "flame.html") + &html_fragment(&other, &titled).unwrap() + &bars;
    let script = format!(
        "const [cycles, faults, other] = document.querySelectorAll('.graph');
         const frame = (name) => [...cycles.querySelectorAll('.frame')].find((frame) => frame.textContent == name);
         const share = (name) => (frame(name).offsetWidth / frame('all').offsetWidth).toFixed(2);
         const search = (value) => {{
             Object.assign(cycles.querySelector('input'), {{value}}).dispatchEvent(new Event('input'));
             return cycles.querySelector('output').textContent + ' in ' + cycles.querySelectorAll('.match').length;
         }};
         const seen = [document.title, share('read'), search('PARSE'), search('/^(read|sum)/')];
         frame('parse').click();
         seen.push(share('read'));
         cycles.querySelector('button').click();
         seen.push(share('read'), faults.querySelectorAll('.frame').length, document.images.length);
         seen.push(other.querySelector('.frames').lastChild.textContent == {});
         document.title = seen.join('|');",
        Value::from(HOSTILE_SHOWN).to_string().replace('<', "\\u003c")
    );
    let seen = title_after(&sandbox, &page, &script);
    assert_eq!(seen, "perfql|0.40|Matched 60.00% in 2|Matched 80.00% in 2|0.67|0.40|3|0|true");
}

#[test]
fn measurements_are_drawn_per_operation_with_a_series_for_each_setting() {
    if !has_program("python3") {
        return;
    }
    let sandbox = Sandbox::new();
    // A quarter of the hot rows cost 10 cycles and the rest 20. All the cold ones cost 30.
    sandbox.rows(
        "COPY (SELECT 'f' AS name, {dcache: CASE WHEN value < 8 THEN 'hot' ELSE 'cold' END, cpu: 1} AS config,
                      value + 1 AS operations, value AS sample,
                      (value + 1) * CASE WHEN value < 2 THEN 10 WHEN value < 8 THEN 20 WHEN value < 11 THEN 30 END AS cycles
               FROM range(12)) TO 'x.svg'",
    );
    let labels = elements(&sandbox, "x.svg", "text");
    let label =
        |text: &str| labels.iter().find(|label| label["text"] == text).unwrap_or_else(|| panic!("{text}: {labels:?}"));
    for text in [
        "cycles per operation",
        "dcache=hot",
        "dcache=cold",
        "Not shown: 1 of 12 values, which are NULL or out of range.",
    ] {
        label(text);
    }
    let (none, all) = (number(label("0%"), "y") - 4.0, number(label("100%"), "y") - 4.0);
    let (ten, twenty, quarter) = (number(label("10"), "x"), number(label("20"), "x"), none + (all - none) / 4.0);
    let lines = elements(&sandbox, "x.svg", "polyline");
    let drawn =
        lines[lines.len() - 2]["points"].as_str().unwrap().split([' ', ',']).map(|part| part.parse::<f64>().unwrap());
    let expected = [ten, none, ten, quarter, twenty, quarter, twenty, all];
    assert_eq!(drawn.zip(expected).filter(|(drawn, expected)| (drawn - expected).abs() < 0.2).count(), 8);
}

#[test]
fn boxes_have_sqls_quartiles_and_bars_their_units() {
    if !has_program("python3") {
        return;
    }
    let sandbox = Sandbox::new();
    let row = sandbox.row(
        "CREATE TABLE t AS SELECT 'a' AS name, value * value AS v FROM range(10); COPY t TO 'box.svg' OPTIONS (CHART Box);
         COPY (VALUES ('x', 1500000), ('y', 500)) TO 'bar.svg' OPTIONS (y_unit ns);
         SELECT percentile_cont(v::DOUBLE, 0.25) AS low, p50(v) AS median, percentile_cont(v::DOUBLE, 0.75) AS high FROM t",
    );
    let tip = format!("a: median {}, quartiles {} and {}, 10 rows", row["median"], row["low"], row["high"]);
    assert_eq!(texts(&sandbox, "box.svg", "title"), [tip]);
    assert_eq!(texts(&sandbox, "bar.svg", "title"), ["x: 1.5 ms", "y: 500 ns"]);
}

#[test]
fn a_list_names_bars_however_its_column_is_spelled() {
    let sandbox = Sandbox::new();
    sandbox.rows("COPY (SELECT [1, 2] AS \"Input Sizes\", 3 AS cost) TO 'x.svg' OPTIONS (x 'Input Sizes')");
    assert!(read(&sandbox, "x.svg").contains("<title>[1, 2]: 3</title>"));
}

#[test]
fn a_png_decodes_and_shows_its_text_and_bars() {
    let sandbox = Sandbox::new();
    if !has_program("pngtopnm") {
        return;
    }
    sandbox.rows("COPY (VALUES ('long', 4), ('short', 1)) TO 'x.png' OPTIONS (width 400)");
    let plain = sandbox.sh("pngtopnm -plain x.png");
    let values: Vec<usize> = plain.split_whitespace().skip(1).map(|value| value.parse().unwrap()).collect();
    assert_eq!(values[0], 800);
    let is_blue = |pixel: &&[usize]| pixel[0] < 60 && pixel[2] > 160;
    let mut lengths: Vec<usize> = values[3..].chunks(2400).map(|line| line.chunks(3).filter(is_blue).count()).collect();
    lengths.retain(|length| *length > 0);
    let ratio = lengths[5] as f64 / lengths[lengths.len() - 5] as f64;
    assert!((ratio - 4.0).abs() < 0.1, "{ratio}");
    assert!(values[3..].chunks(3).filter(|pixel| pixel.iter().all(|part| *part < 60)).count() > 500, "no text");
}

#[test]
fn names_stay_text_in_svg_and_in_a_terminal() {
    let sandbox = Sandbox::new();
    let rows = batch([
        ("stack", stacks(&[&[HOSTILE, "main"], &["日本語の名前"], &[]])),
        ("name", names(&[HOSTILE, "日本語の名前", ""])),
        (HOSTILE, numbers(&[5.0, 2.0, 3.0])),
    ]);
    for chart in Options::CHARTS {
        let options = options(&[("chart", chart), ("title", HOSTILE), ("width", "2000")]);
        for width in [20, 33, 200] {
            let text = terminal(&rows, &options, width, 20, false).unwrap();
            assert!(!text.contains(['\x1b', '\u{202e}']), "{text}");
            assert!(text.lines().all(|line| unicode_width::UnicodeWidthStr::width(line) <= width), "{text}");
        }
        assert!(!terminal(&rows, &options, 200, 20, true).unwrap().contains("\x1b[2J"));
        let mut picture =
            perfql_pictures::Picture::new(perfql_pictures::Format::Svg, rows.schema_ref(), &options).unwrap();
        picture.add(&rows).unwrap();
        sandbox.write("x.svg", picture.finish(false).unwrap());
        if has_program("python3") {
            assert!(texts(&sandbox, "x.svg", "text").iter().any(|text| text == HOSTILE_SHOWN), "{chart}");
        }
    }
}

#[test]
fn a_terminal_shows_bars_and_flames_to_scale() {
    let bars = batch([("name", names(&["a", "b"])), ("cost", numbers(&[100.0, 50.0]))]);
    let text = terminal(&bars, &Options::default(), 60, 20, false).unwrap();
    let lengths: Vec<usize> = text.lines().take(2).map(|line| line.matches('█').count()).collect();
    assert_eq!(lengths, [51, 25], "{text}");
    let rows =
        batch([("stack", stacks(&[&["f", "main"], &["main"]])), ("period", Arc::new(Int64Array::from(vec![3, 1])))]);
    let text = terminal(&rows, &Options::default(), 20, 20, false).unwrap();
    assert_eq!(text, "period: 4\n[f 75.0%      ]\n[main 100.0%       ]\n");
    assert!(suits_a_chart(&bars) && suits_a_chart(&rows) && !suits_a_chart(&bars.slice(0, 1)));
    assert!(!suits_a_chart(&batch([("event", names(&["cycles", "faults"])), ("count", numbers(&[9e9, 3.0]))])));
}

#[test]
fn odd_numbers_give_a_picture_or_an_error() {
    let odd = [
        0.0,
        -0.0,
        1.0,
        -1.0,
        3.0,
        0.1,
        1e-310,
        1e-99,
        1e18,
        1e18 + 256.0,
        -1e99,
        1e99,
        f64::MAX,
        f64::NAN,
        f64::INFINITY,
    ];
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..1000 {
        let count = random.usize(0..5);
        let mut column = || numbers(&(0..count).map(|_| odd[random.usize(..odd.len())]).collect::<Vec<_>>());
        let rows = batch([("x", column()), ("y", column()), ("name", names(&["a", "a", "b", ""][..count]))]);
        let mut pick = |values: &[&'static str]| values[random.usize(..values.len())];
        let chosen = [
            ("chart", pick(&Options::CHARTS[..6])),
            ("log", pick(&["x", "y", "both", "none"])),
            pick(&["bins=1", "bins=7", "x=name", "series=name", "y=x,y", "x_unit=bytes", "y_unit=share"])
                .split_once('=')
                .unwrap(),
        ];
        let draw = || (terminal(&rows, &options(&chosen), 40, 10, false), html_fragment(&rows, &options(&chosen)));
        let (_, svg) = std::panic::catch_unwind(std::panic::AssertUnwindSafe(draw))
            .unwrap_or_else(|_| panic!("{chosen:?} {rows:?}"));
        let is_broken = |svg: String| ["\"NaN", ",NaN", "NaN,", "\"inf"].iter().any(|part| svg.contains(part));
        assert!(!svg.is_ok_and(is_broken), "{chosen:?} {rows:?}");
    }
}

#[test]
fn a_chart_takes_20_series_and_draws_100_bars_or_boxes() {
    let sandbox = Sandbox::new();
    let copy = |names: usize, chart: &str| {
        format!("COPY (SELECT 'n' || value AS name, 1 AS v FROM range({names})) TO 'x.svg' OPTIONS (chart {chart})")
    };
    // Each series of the legend has a tip, as has each bar and box.
    let tips_and_note = |names, chart| {
        sandbox.rows(&copy(names, chart));
        let svg = read(&sandbox, "x.svg");
        (svg.matches("<title>").count(), svg.contains(&format!("Only the first 100 of {names} are shown")))
    };
    assert_eq!(tips_and_note(20, "ecdf"), (20, false));
    sandbox.fails(&copy(21, "ecdf"), &["21 series", "only 20", "chart 'box'"]);
    for chart in ["bar", "box"] {
        assert_eq!([tips_and_note(100, chart), tips_and_note(101, chart)], [(100, false), (100, true)], "{chart}");
    }
}

#[test]
fn a_flame_graph_is_cut_at_256_frames_except_in_html_and_a_huge_png_is_refused() {
    let sandbox = Sandbox::new();
    let drawn = |depth: usize, file: &str| {
        sandbox
            .rows(&format!("COPY (SELECT array_prepend('leaf', array_repeat('f', {depth} - 1)) AS stack) TO '{file}'"));
        let text = read(&sandbox, file);
        (text.contains("leaf"), text.contains(&format!("Only the outermost 256 of {depth} frames")))
    };
    assert_eq!([drawn(256, "x.svg"), drawn(257, "x.svg")], [(true, false), (false, true)]);
    assert_eq!(drawn(257, "x.html"), (true, false));
    assert!(read(&sandbox, "x.html").contains(",257,1.0]"), "no span at that depth");
    // Two graphs of 256 frames make about 141 million pixels.
    let two = "SELECT 'e' || value AS event, array_repeat('f', 256) AS stack FROM range(2)";
    sandbox.fails(&format!("COPY ({two}) TO 'x.png' OPTIONS (width 4000)"), &["128 million", ".svg or .html"]);
    assert!(!sandbox.path("x.png").exists());
}

#[test]
fn a_failed_copy_measures_nothing_and_leaves_the_old_file() {
    let sandbox = Sandbox::new();
    sandbox.write("x.svg", "old");
    let copy = |options: &str| format!("COPY (FROM counting('touch ran')) TO 'x.svg' OPTIONS ({options})");
    sandbox.fails(&copy("chart pie"), &["cannot write x.svg", "ecdf, histogram"]);
    sandbox.fails(&copy("colour red"), &["no option 'colour'", "series"]);
    sandbox.fails(&copy("y cylces"), &["no column 'cylces'", "duration_time"]);
    sandbox.fails(&copy("chart flame"), &["need a column 'stack'"]);
    sandbox.fails("COPY (SELECT 1 AS a) TO 'x.jpg'", &["x.jpg", "svg, png"]);
    sandbox.fails("COPY (SELECT 1 AS a WHERE false) TO 'x.svg'", &["no rows"]);
    sandbox.fails("COPY (SELECT value FROM range(99999) WHERE assert(value < 90000, 'late')) TO 'x.svg'", &["late"]);
    assert!(!sandbox.rows(&format!("EXPLAIN {}", copy("chart bar"))).is_empty());
    for statement in [copy("chart bar"), "EXPLAIN ANALYZE COPY (SELECT 1) TO 'x.svg'".into()] {
        assert_eq!(sandbox.perfql(&["--no-run", "-c", &statement]).says("--no-run").status, Some(1));
    }
    assert_eq!((sandbox.sh("ls -A"), read(&sandbox, "x.svg")), ("x.svg\n".into(), "old".into()));
    sandbox.rows("COPY (SELECT 1 AS a) TO 'x.svg'; COPY (SELECT 1 AS a) TO 'new folder/é: [1].SVG'");
    assert_eq!(read(&sandbox, "x.svg"), read(&sandbox, "new folder/é: [1].SVG"));
}

#[test]
fn csv_guards_text_but_never_numbers() {
    let sandbox = Sandbox::new();
    let rows = "(SELECT '=1+1' AS \"@a\", -1 AS b, {c: '-x', d: -0.5} AS s, ['+y'] AS l, 'q,\"r' AS t, chr(9) AS u)";
    sandbox.rows(&format!("COPY {rows} TO 'a:b.csv'; COPY {rows} TO 'raw.tsv' OPTIONS (guard_formulas FALSE)"));
    assert_eq!(
        read(&sandbox, "a:b.csv"),
        "'@a,b,s.c,s.d,l,t,u\n'=1+1,-1,'-x,-0.5,\"[\"\"+y\"\"]\",\"q,\"\"r\",\"'\t\"\n"
    );
    assert!(read(&sandbox, "raw.tsv").starts_with("@a\tb\ts.c\ts.d\tl\tt\tu\n=1+1\t-1\t-x\t"));
    sandbox.rows(
        "SET datafusion.execution.batch_size = 50;
         COPY (SELECT '-' || value AS v FROM range(30000) ORDER BY value DESC) TO 'sorted.csv'",
    );
    assert!(read(&sandbox, "sorted.csv").lines().skip(1).eq((0..30000).rev().map(|value| format!("'-{value}"))));
}

#[tokio::test]
async fn an_embedding_program_writes_when_it_runs_the_frame() {
    let sandbox = Sandbox::new();
    let copy = format!("COPY (SELECT ['f'] AS stack) TO '{}'", sandbox.path("x.folded").display());
    let (context, guarded) = (SessionContext::new(), SessionContext::new());
    perfql::register(&context).unwrap();
    perfql::register_with(&guarded, perfql::Options::default().no_run(true)).unwrap();
    assert!(perfql::sql(&guarded, &copy).await.unwrap_err().to_string().contains("--no-run"));
    let frame = perfql::sql(&context, &copy).await.unwrap();
    assert!(!sandbox.path("x.folded").exists());
    frame.collect().await.unwrap();
    assert_eq!(read(&sandbox, "x.folded"), "f 1\n");
}
