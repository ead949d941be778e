//! perfql inside a caller's DataFusion context.

use std::sync::{Arc, Mutex};

use arrow::array::AsArray;
use arrow::datatypes::Float64Type;
use perfql::datafusion::prelude::SessionContext;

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
