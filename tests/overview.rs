//! The `overview` report, and its page in a real browser.

use std::collections::BTreeMap;

use serde_json::json;

use crate::support::browser::title_after;
use crate::support::recording::with_programs;
use crate::support::{Sandbox, Value, has_program, in_repository, number};

fn with_browser() -> Option<Sandbox> {
    has_program("chromium").then(with_programs).flatten()
}

fn page_of(sandbox: &Sandbox, arguments: &[&str]) -> String {
    let ran = sandbox.perfql(&[&["--format", "html"], arguments].concat());
    assert_eq!(ran.status, Some(0), "{}", ran.stderr);
    ran.stdout
}

/// What fixtures/click_through.js sees.
fn click_through(sandbox: &Sandbox, page: &str, steps: &[&str]) -> Value {
    let script = std::fs::read_to_string(in_repository("tests/fixtures/click_through.js")).unwrap();
    let title = title_after(sandbox, page, &format!("{script}clickThrough({});", json!(steps)));
    serde_json::from_str(&title).unwrap_or_else(|_| panic!("the page did not become ready: {title}"))
}

/// The costs in one column of a pane, by the text in another.
fn shown(pane: &Value, name: usize, cost: usize) -> BTreeMap<String, i64> {
    let rows = pane["rows"].as_array().unwrap().iter();
    let costs = rows.map(|row| (row[name].as_str().unwrap().to_owned(), row[cost].as_i64().unwrap()));
    costs.filter(|(_, cost)| *cost > 0).collect()
}

/// The same by the pane's own SQL.
fn queried(sandbox: &Sandbox, pane: &Value, name: &str, cost: &str) -> BTreeMap<String, i64> {
    let text = |value: &Value| match value {
        Value::String(text) => text.clone(),
        address if name == "address" => format!("{:x}", address.as_u64().unwrap()),
        other => other.to_string(),
    };
    let rows = sandbox.rows(pane["sql"].as_str().unwrap());
    rows.iter().map(|row| (text(&row[name]), row[cost].as_i64().unwrap_or(0))).filter(|(_, cost)| *cost > 0).collect()
}

#[test]
fn it_tells_running_from_waiting_and_names_the_hot_function_and_line() {
    let Some(sandbox) = with_programs() else { return };
    sandbox.sh("cc -O1 -g -fomit-frame-pointer $FIXTURES/spin.c -o spin");
    let script = "sleep 0.3; exec ./spin both 0.5";
    let rows = sandbox.perfql(&["report", "overview", "--format", "jsonl", "--", "sh", "-c", script]).rows();
    let first_with = |column: &str| rows.iter().find(|row| row.get(column).is_some()).unwrap();
    assert_eq!(rows[0]["command"], format!("sh -c '{script}'"));
    assert_eq!(rows[0]["host"], sandbox.sh("uname -n").trim());
    let in_state = |state: &str| number(&rows.iter().find(|row| row["state"] == state).unwrap()["cost"]);
    assert!(in_state("running") > 0.45e9 && in_state("blocked") >= 0.3e9, "{rows:#?}");
    assert_eq!(first_with("self")["symbol"], "hot");
    let line = sandbox.sh("grep -n LINE:churn $FIXTURES/spin.c | cut -d: -f1");
    assert_eq!(first_with("location")["location"], format!("spin.c:{}", line.trim()));
    assert!(rows.iter().any(|row| row["thread"] == "sleep" && number(&row["waited_ns"]) > 0.29e9), "{rows:#?}");
}

#[test]
fn time_whose_records_were_lost_is_not_taken_for_running() {
    let sandbox = Sandbox::new();
    let sql = sandbox.perfql(&["report", "overview", "--sql"]).stdout;
    let from_functions_on = &sql[sql.find("CREATE OR REPLACE VIEW on_cpu").unwrap()..];
    let samples = "CREATE TABLE sampled AS SELECT *, 10 AS period, 'f' AS symbol, 'a.c' AS source_file, 1 AS line,
        'app' AS comm, [{symbol: 'f', address: 1, inlined: false}] AS frames
        FROM (VALUES ('wall-clock', 'running'), ('wall-clock', NULL), ('faults', NULL)) AS t(event, state);";
    let rows = sandbox.perfql(&["--format=jsonl", "--set=rows=5", "-c", samples, "-c", from_functions_on]).rows();
    let costs = Vec::from_iter(rows[..2].iter().map(|row| json!([row["event"], row["self"]])));
    assert_eq!(costs, [json!(["faults", 10]), json!(["wall-clock", 10])]);
}

#[test]
fn automatic_stacks_need_no_frame_pointers_and_follow_them_past_the_copy() {
    let Some(sandbox) = with_programs() else { return };
    // The second has 60 KiB of stack.
    sandbox.sh("cc -O1 -fomit-frame-pointer $FIXTURES/spin.c -o without
                sed 's/frame.1024./frame[3072]/' $FIXTURES/spin.c | cc -O1 -fno-omit-frame-pointer -xc - -o with");
    for program in ["without", "with"] {
        let samples = format!("sampling('./{program} deep 0.2', call_graph => 'auto') WHERE symbol = 'warm'");
        let stack = sandbox.commonest("stack[1:24]", &samples);
        assert_eq!(stack, json!([&["warm", "both"][..], &["deep"; 21], &["main"]].concat()), "{program}");
    }
}

#[test]
fn a_click_leads_to_callers_source_and_instructions_whose_numbers_their_sql_gives() {
    let Some(sandbox) = with_browser() else { return };
    sandbox.rows("SELECT count(*) FROM sampling('./spin both 0.4', events => 'cpu-clock:u', call_graph => 'dwarf', save => 'x.data')");
    let page = page_of(&sandbox, &["-c", ".browse 'x.data'"]);
    let seen = click_through(&sandbox, &page, &["hot", "recurse", "both", "+", "churn", "hot"]);
    let clicked = seen["clicked"].as_array().unwrap();
    assert_eq!(Vec::from_iter(clicked.iter().map(|it| &it["title"])), ["hot", "recurse", "both", "churn", "hot"]);
    for function in clicked {
        let agree = |pane: &str, (name_at, name), (cost_at, cost)| {
            let (pane, title) = (&function[pane], &function["title"]);
            let (mut ours, mut theirs) = (shown(pane, name_at, cost_at), queried(&sandbox, pane, name, cost));
            // The page shortens long names, and words those that are missing.
            if name == "symbol" {
                ours.retain(|name, _| ["hot", "warm", "churn", "both", "main"].contains(&name.as_str()));
                theirs.retain(|name, _| ours.contains_key(name));
            }
            assert_eq!(ours, theirs, "{title}: {}", pane["sql"]);
        };
        agree("functions", (3, "symbol"), (0, "self"));
        agree("functions", (3, "symbol"), (2, "total"));
        agree("callers", (2, "caller"), (0, "cost"));
        agree("callees", (2, "callee"), (0, "cost"));
        agree("source", (2, "line"), (0, "self"));
        agree("source", (2, "line"), (1, "total"));
        if cfg!(target_arch = "x86_64") {
            agree("instructions", (2, "address"), (0, "self"));
        }
    }
    let [hot, recurse, both, churn, _] = &clicked[..] else { panic!("{seen}") };
    assert_eq!(Vec::from_iter(shown(&hot["callers"], 2, 0).into_keys()), ["recurse"]);
    assert_eq!(Vec::from_iter(shown(&recurse["callers"], 2, 0).into_keys()), ["both"]);
    assert_eq!(Vec::from_iter(shown(&churn["callers"], 2, 0).into_keys()), ["hot", "warm"]);
    assert!(hot["source"]["heatedInView"].to_string().contains("LINE:hot"), "{hot}");
    assert!(churn["source"]["heatedInView"].to_string().contains("LINE:churn"), "{churn}");
    assert!(queried(&sandbox, &hot["graph"], "calls", "total").keys().any(|calls| calls.trim() == "hot"));
    if cfg!(target_arch = "x86_64") {
        // What a function spends in its callees lies on its calls.
        let total = |cost: &BTreeMap<String, i64>| cost.values().sum::<i64>();
        assert_eq!(total(&shown(&both["instructions"], 2, 1)), shown(&both["functions"], 3, 2)["both"]);
        let heated = both["instructions"]["heatedInView"].as_array().unwrap();
        let hottest = heated.iter().max_by_key(|row| row[1].as_i64()).unwrap()[3].as_str().unwrap();
        assert!(hottest.starts_with("call") && hottest.ends_with("recurse"), "{hottest}");
        assert!(number(&hot["instructions"]["folds"]) > 0.0, "{hot}");
    }
}

#[test]
fn the_page_of_a_command_says_what_ran_and_has_its_waits_too() {
    let Some(sandbox) = with_browser() else { return };
    let page = page_of(&sandbox, &["report", "overview", "--", "sh", "-c", "sleep 0.1; exec ./spin both 0.2"]);
    assert!(page.contains("exec ./spin both 0.2") && page.contains(sandbox.sh("uname -r").trim()));
    let running = page.split_once("<td>running</td>").unwrap().1.split("</td>").next().unwrap();
    assert!(running.ends_with(" ms") || running.ends_with(" s"), "{running}");
    let seen = click_through(&sandbox, &page, &["hot"]);
    let views = seen["views"].to_string();
    assert!(views.starts_with("[\"On CPU: ") && views.contains("Off CPU: "), "{views}");
    assert_eq!(seen["clicked"][0]["title"], "hot");
}

/// A table of samples, each with one frame: a name and a binary.
fn made_up(frames: &str) -> String {
    format!(
        "CREATE TABLE s AS SELECT 'cycles' AS event, 1 AS period, [{{symbol: symbol, file: file, inlined: false}}] AS frames
         FROM ({frames}) AS t(symbol, file);\n.browse s"
    )
}

#[test]
fn each_kind_of_code_has_its_colour_and_names_stay_text() {
    let Some(sandbox) = with_browser() else { return };
    let frames = "VALUES ('own', '/bin/app'), ('shared', '/lib/libc.so.6'), ('system', '[kernel.kallsyms]'),
        ('driver', '/lib/modules/x.ko.xz'), ('generated', '/tmp/perf-7.map'), ('</script><img src=x>', '/bin/app')";
    let seen = click_through(&sandbox, &page_of(&sandbox, &["-c", &made_up(frames)]), &[]);
    let mut colors = ["own", "shared", "system", "generated"].map(|name| seen["colors"][name].as_str().unwrap());
    colors.sort_unstable();
    assert!(colors.windows(2).all(|pair| pair[0] != pair[1]), "{seen}");
    assert_eq!(seen["colors"]["driver"], seen["colors"]["system"]);
    assert!(seen["images"] == 0 && seen["colors"]["</script><img src=x>"].is_string(), "{seen}");
}

#[test]
fn a_huge_profile_loses_its_coldest_functions_and_keeps_its_numbers() {
    let Some(sandbox) = with_browser() else { return };
    // Random digits do not compress, so the names alone would take 6 MB.
    let frames =
        "SELECT if(value % 2 = 0, 'hot', concat(random(), random(), random(), random(), random(), random())), 'app'
                  FROM range(200000)";
    let page = page_of(&sandbox, &["-c", &made_up(frames)]);
    assert!(page.len() < 5_000_000, "{}", page.len());
    let seen = click_through(&sandbox, &page, &["hot"]);
    assert_eq!(seen["views"], json!(["cycles: 200k"]));
    assert_eq!(seen["clicked"][0]["functions"]["rows"][0][0], 100_000);
}

#[test]
fn what_cannot_be_browsed_gets_an_error_and_no_samples_a_remark() {
    let sandbox = Sandbox::new();
    for (sql, message) in [
        (".browse", "needs samples"),
        (".browse range(3)", "event"),
        (".browse (SELECT 'cycles' AS event, 1 AS period, 2 AS frames)", "frames must be"),
    ] {
        let ran = sandbox.perfql(&["--format", "html", "-c", sql]);
        assert!(ran.status == Some(1) && ran.stderr.contains(message), "{ran:?}");
    }
    assert!(page_of(&sandbox, &["-c", &made_up("SELECT 'a', 'b' WHERE false")]).contains("There are no samples"));
}
