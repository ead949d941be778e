//! perfql inside a caller's program: as a session, or in its DataFusion context.

use std::sync::{Arc, Mutex};

use arrow::array::AsArray;
use arrow::datatypes::Float64Type;
use perfql::datafusion::prelude::SessionContext;
use perfql::{Error, ErrorKind, Options, Parameters, Session, Unit};

use crate::support::Sandbox;

#[tokio::test]
async fn the_callers_tables_join_with_sources_through_either_entry() {
    let context = SessionContext::new();
    context.sql("CREATE TABLE mine AS VALUES ('task-clock', 7)").await.unwrap();
    perfql::register(&context).unwrap();
    let query = "SELECT column2 / 2 FROM mine JOIN events() e ON e.name = column1";
    for frame in [context.sql(query).await, perfql::sql(&context, query).await] {
        let batches = frame.unwrap().collect().await.unwrap();
        assert_eq!(batches[0].column(0).as_primitive::<Float64Type>().values(), &[3.5]);
    }
}

#[tokio::test]
async fn notices_reach_the_callers_handler() {
    let sandbox = Sandbox::new();
    sandbox.sh("echo 'int main(void) { return 0; }' | cc -s -x c - -o stripped");
    let notices = Arc::new(Mutex::new(Vec::new()));
    let kept = Arc::clone(&notices);
    let context = SessionContext::new();
    let options = perfql::Options::default().on_notice(move |notice| kept.lock().unwrap().push(notice.to_owned()));
    perfql::register_with(&context, options).unwrap();
    let query = format!("SELECT * FROM symbols(file => '{}')", sandbox.path("stripped").display());
    context.sql(&query).await.unwrap().collect().await.unwrap();
    assert!(matches!(&notices.lock().unwrap()[..], [notice] if notice.contains("stripped")));
}

#[tokio::test]
async fn an_unregistered_context_is_told_so() {
    let error = perfql::sql(&SessionContext::new(), "SELECT 1").await.unwrap_err();
    assert!(error.to_string().contains("not registered"), "{error}");
}

/// The first value of a statement's result, as text.
async fn first_value(session: &mut Session, statement: &str) -> Result<Option<String>, Error> {
    let parameters = Parameters::from([("version".into(), "3.10".into())]);
    let Some(rows) = session.run(statement, &parameters).await? else { return Ok(None) };
    Ok(Some(arrow::util::display::array_value_to_string(rows.collect().await?[0].column(0), 0).unwrap()))
}

#[tokio::test]
async fn a_session_keeps_tables_binds_parameters_and_knows_units() {
    let (sandbox, mut session) = (Sandbox::new(), Session::new(Options::default()).unwrap());
    let copy = format!("COPY t TO '{}'", sandbox.path("t.csv").display());
    for statement in ["CREATE TABLE t AS SELECT 'python' || $version AS name", &copy] {
        assert_eq!(first_value(&mut session, statement).await.unwrap(), None);
    }
    assert_eq!(sandbox.sh("cat t.csv"), "name\npython3.10\n");
    let none = Parameters::new();
    assert_eq!(session.complete("SELECT na FROM t", 9, &none).await.unwrap().candidates[0], "name");
    let query = "SELECT duration_time AS wall FROM counting('true', events => 'duration_time')";
    assert_eq!(session.run(query, &none).await.unwrap().unwrap().units()["wall"], Unit::Nanoseconds);
}

#[tokio::test]
async fn a_sessions_errors_have_kinds_and_places() {
    let mut session = Session::new(Options::default().memory_limit(1 << 20)).unwrap();
    let mut cases = vec![
        ("SELECT nothing", ErrorKind::Invalid, "there is no column 'nothing'"),
        ("SELECT 1 +", ErrorKind::Invalid, "syntax"),
        ("FROM 'missing.csv'", ErrorKind::Failed, "does not exist"),
        ("SELECT array_agg(value) FROM range(9000000)", ErrorKind::OutOfMemory, "out of memory"),
    ];
    if cfg!(target_arch = "x86_64") {
        cases.push(("FROM benchmark('ud2')", ErrorKind::Program, "SIGILL"));
    }
    for (statement, kind, message) in cases {
        let error = first_value(&mut session, statement).await.unwrap_err();
        assert!(error.kind() == kind && error.to_string().contains(message), "{statement}: {error:?}");
    }
    assert_eq!(first_value(&mut session, "SELECT nothing").await.unwrap_err().place(), Some(7..14));

    let mut session = Session::new(Options::default().no_run(true)).unwrap();
    let error = first_value(&mut session, "FROM counting('true')").await.unwrap_err();
    assert!(error.kind() == ErrorKind::Refused && error.to_string().contains("--no-run forbids"), "{error:?}");
}

#[tokio::test]
async fn progress_reaches_the_callers_handler() {
    let steps = Arc::new(Mutex::new(Vec::new()));
    let kept = Arc::clone(&steps);
    let options = Options::default().on_progress(move |_, done, total| kept.lock().unwrap().push((done, total)));
    let query = "SELECT count(*) FROM counting('true', runs => 3, events => 'duration_time')";
    assert_eq!(first_value(&mut Session::new(options).unwrap(), query).await.unwrap().unwrap(), "3");
    assert!(steps.lock().unwrap().contains(&(2, 3)), "{steps:?}");
}

#[tokio::test]
async fn a_cancelled_or_dropped_statement_leaves_nothing_and_spares_the_next() {
    let (sandbox, mut session) = (Sandbox::new(), Session::new(Options::default()).unwrap());
    sandbox.write("wait.sh", "cd \"$1\"; echo $$ > new; mv new pid; exec sleep 600");
    let folder = sandbox.path("").display().to_string();
    let copy =
        format!("COPY (FROM counting('sh {folder}/wait.sh {folder}', events => 'duration_time')) TO '{folder}/r.csv'");
    let started = || async {
        while !sandbox.path("pid").exists() {
            tokio::time::sleep(std::time::Duration::from_millis(10)).await;
        }
    };
    let what_is_left = || sandbox.sh("test ! -e /proc/$(cat pid); rm pid; ls -A");

    let handle = session.handle();
    let cancel = async {
        started().await;
        handle.cancel();
    };
    let (outcome, ()) = tokio::join!(first_value(&mut session, &copy), cancel);
    assert_eq!(outcome.unwrap_err().kind(), ErrorKind::Cancelled);
    assert_eq!(what_is_left(), "wait.sh\n");

    tokio::select! {
        outcome = first_value(&mut session, &copy) => panic!("it ended by itself: {outcome:?}"),
        () = started() => {}
    }
    assert_eq!(what_is_left(), "wait.sh\n");

    handle.cancel();
    sandbox.write("x.csv", "a\n7\n");
    assert_eq!(first_value(&mut session, &format!("FROM '{folder}/x.csv'")).await.unwrap().unwrap(), "7");
}
