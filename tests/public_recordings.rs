//! Recordings from many machines and versions of perf, against the totals that perf gives for them.

use serde_json::json;

use crate::support::{Sandbox, Value, in_repository, skip_on_this_machine};

fn public(name: &str) -> Option<String> {
    shared(&format!("perf-data/{name}"))
}

pub fn shared(path: &str) -> Option<String> {
    let path = in_repository("../shared").join(path);
    if !path.exists() {
        skip_on_this_machine("the public recordings are not here");
    }
    path.exists().then(|| path.to_string_lossy().into_owned())
}

#[test]
fn every_total_is_perfs() {
    for folder in ["perf-data", "perf-data-more"].into_iter().filter_map(shared) {
        check_totals(&folder);
    }
}

fn check_totals(folder: &str) {
    let expected = format!("{folder}/expected.json");
    let expected: Value = serde_json::from_slice(&std::fs::read(expected).unwrap()).unwrap();
    let files = format!("{folder}/*.data");
    let top = |name| {
        format!(
            "SELECT recording, coalesce({name}, '[unknown]') AS {name}, count(*) AS n FROM s GROUP BY ALL ORDER BY 3 DESC, 2"
        )
    };
    let ran = Sandbox::new().run(&format!(
        "CREATE TABLE s AS FROM '{files}';
         SELECT recording, count(*) AS samples, count(DISTINCT pid) AS pids, count(DISTINCT tid) AS tids,
                sum(array_length(branch_stack)) AS branch_entries FROM s GROUP BY ALL;
         SELECT recording, sum(lost) AS lost FROM recording('{files}') GROUP BY ALL;
         SELECT recording, event, count(*) AS n, sum(period) AS period FROM s GROUP BY ALL;
         SELECT recording, event AS listed, samples AS n, period FROM recording('{files}') WHERE samples > 0; {}; {}",
        top("dso"),
        top("comm")
    ));
    assert!(!ran.stderr.contains("truncated") && !ran.stderr.contains("damaged"), "{}", ran.stderr);
    let all = ran.rows();
    for (file, expected) in expected.as_object().unwrap() {
        let rows = || all.iter().filter(|row| row["recording"].as_str().unwrap().ends_with(&format!("/{file}")));
        let with = |column| rows().filter(move |row: &&Value| row.get::<&str>(column).is_some());
        let events = |column| -> Value {
            let entry = |row: &Value| {
                (row[column].as_str().unwrap().to_owned(), json!({"samples": row["n"], "period": row["period"]}))
            };
            with(column).map(entry).collect()
        };
        for (key, value) in expected.as_object().unwrap() {
            let first = |column| {
                with(column).take(value.as_array().unwrap().len()).map(|row| json!([row[column], row["n"]])).collect()
            };
            let found = match key.as_str() {
                "events" => events("event"),
                "top_dsos" => first("dso"),
                "top_comms" => first("comm"),
                total => with(total).next().unwrap()[total].clone(),
            };
            assert_eq!(&found, value, "{key} of {file}");
        }
        assert_eq!(events("listed"), expected["events"], "{file}");
    }
}

#[test]
fn another_machines_addresses_get_no_local_names() {
    let Some(folder) = public("") else { return };
    // Only BPF programs carry their names in the recording.
    let sql = format!(
        "SELECT count(*) AS n FROM '{folder}/*.data' WHERE symbol <> dso AND (build_id IS NULL OR dso LIKE '[%')"
    );
    assert_eq!(Sandbox::new().run(&sql).says("more binaries have no names").rows()[0]["n"], 0);
}

#[test]
fn unlike_events_are_not_silently_added() {
    let Some(file) = public("armv7-six-events.data") else { return };
    let sandbox = Sandbox::new();
    sandbox.run(&format!("SELECT dso, sum(period) FROM '{file}' GROUP BY ALL")).says("6 different events");
    assert_eq!(
        sandbox.run(&format!("SELECT dso, sum(period) FROM '{file}' WHERE event = 'cycles' GROUP BY ALL")).stderr,
        ""
    );
    assert_eq!(
        sandbox.value(&format!("SELECT sum(self) FROM functions('{file}') WHERE event = 'cache-misses'")),
        900_554
    );
}

#[test]
fn optional_fields_are_those_that_perf_script_prints() {
    let (Some(weights), Some(branches)) = (public("mem-loads-weight.data"), public("intel-lbr-cycles.data")) else {
        return;
    };
    if !crate::support::has_program("perf") {
        return;
    }
    let sandbox = Sandbox::new();
    let lines =
        |sql: String| sandbox.rows(&sql).iter().map(|row| row["v"].as_str().unwrap().to_owned()).collect::<Vec<_>>();
    let printed = sandbox.sh(&format!("perf script -f -i {weights} -F addr,weight"));
    let printed: Vec<_> = printed.lines().map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ")).collect();
    assert_eq!(
        lines(format!("SELECT to_hex(data_address) || ' ' || weight AS v FROM '{weights}' ORDER BY time")),
        printed
    );

    let printed = sandbox.sh(&format!("perf script -f -i {branches} -F brstack"));
    let entries = printed.split_whitespace().map(|entry| entry.split('/').collect::<Vec<_>>());
    let mut printed: Vec<_> = entries.map(|entry| [entry[0], entry[1], entry[2], entry[5]].join(" ")).collect();
    printed.sort();
    let outcome = "CASE b.mispredicted WHEN true THEN 'M' WHEN false THEN 'P' ELSE '-' END";
    let entry = format!("concat_ws(' ', hex(b.from_ip), hex(b.to_ip), {outcome}, coalesce(b.cycles, 0))");
    assert_eq!(
        lines(format!("SELECT {entry} AS v FROM (SELECT unnest(branch_stack) AS b FROM '{branches}') ORDER BY 1")),
        printed
    );
}
