//! The built-in reports, and users' own.

use crate::support::Sandbox;

#[test]
fn a_users_file_is_a_report_too() {
    let sandbox = Sandbox::new();
    sandbox.write(
        "mine.sql",
        "-- Mine.\n-- $size  how large\n-- $note = ''  anything\n\nSELECT $size AS size, $note AS note;\n.nope",
    );
    let ran = sandbox.perfql(&["report", "mine.sql", "--format", "csv", "--set", "size=2", "--set", "ntoe=x"]);
    assert_eq!((ran.status, ran.stdout.as_str()), (Some(1), "size,note\n2,\n"));
    assert!(ran.stderr.contains("did you mean note?") && ran.stderr.contains("mine.sql:6: unknown command"), "{ran:?}");
    sandbox.fails(".read mine.sql", &["needs --set size=VALUE: how large"]);
    assert!(sandbox.run(".read mine.sql size='a b'").stdout.contains("a b"));
    assert!(sandbox.perfql(&["report", "stat", "--sql"]).stdout.contains("FROM counting($command"));
}

#[cfg(target_arch = "x86_64")]
#[test]
fn diagnose_names_what_a_function_was_built_to_be_bound_by() {
    let sandbox = Sandbox::new();
    sandbox.sh("cc -O2 $FIXTURES/bound.c -o bound");
    for (function, cause) in
        [("branchy", "branch"), ("chasing", "data cache"), ("short_chain", "dependency"), ("long_chain", "dependency")]
    {
        let target = format!("target=bound:{function}");
        let rows = sandbox.perfql(&["report", "diagnose", "--format", "jsonl", "--set", &target]).rows();
        let (baseline, first) = (&rows[0], &rows[1]);
        assert!(first["rank"] == 1 && first["axis"] == cause, "{function}: {rows:#?}");
        assert!(first["uncertainty"].as_f64() > Some(0.0) && baseline["ipc"].as_f64() > Some(0.0), "{rows:#?}");
        let top_down = rows.iter().find(|row| row["axis"] == "top-down").unwrap();
        assert_eq!(top_down["finding"].as_str().unwrap().starts_with("not measured"), baseline["topdown"].is_null());
    }
}
