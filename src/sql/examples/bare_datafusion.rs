//! `SELECT 1` in DataFusion alone: what benches/accuracy.rs sets perfql's start-up against.

#[tokio::main]
async fn main() -> datafusion::common::Result<()> {
    datafusion::prelude::SessionContext::new().sql("SELECT 1").await?.show().await
}
