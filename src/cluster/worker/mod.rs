//! `perfql worker`: serves the files under one folder, and only reads.

mod service;
mod task;

use std::net::{Ipv4Addr, SocketAddr, ToSocketAddrs};
use std::path::PathBuf;
use std::sync::Arc;

use datafusion::common::Result;
use datafusion::execution::disk_manager::{DiskManagerBuilder, DiskManagerMode};
use datafusion::execution::object_store::ObjectStoreUrl;
use datafusion::execution::runtime_env::{RuntimeEnv, RuntimeEnvBuilder};
use perfql_base::access::Access;
use perfql_sql::error_message;
use service::Service;
use task::RunningTasks;
use tokio::runtime::Builder;
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Identity, Server, ServerTlsConfig};

use crate::protocol::{DEFAULT_PORT, PATIENCE, root_cause};
use crate::{ClusterOptions, secrets};

const STACK_SIZE: usize = 32 << 20;

#[derive(clap::Args, Debug)]
pub struct WorkerOptions {
    /// The folder whose recordings and saved runs are served
    #[arg(long, value_name = "FOLDER")]
    root: PathBuf,

    /// HOST:PORT, or a port on loopback. Any address but loopback needs a token
    #[arg(long, value_name = "ADDRESS", default_value_t = format!("127.0.0.1:{DEFAULT_PORT}"))]
    listen: String,

    /// A folder, or file, in which binaries and symbols may be read, such as /usr. Give it once for each
    #[arg(long, value_name = "FOLDER")]
    symbols: Vec<PathBuf>,

    /// Speaks TLS, with this certificate
    #[arg(long, value_name = "FILE.pem", requires = "tls_key")]
    tls_cert: Option<PathBuf>,

    /// The certificate's private key
    #[arg(long, value_name = "FILE.pem", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
}

impl WorkerOptions {
    fn address(&self) -> Result<SocketAddr, String> {
        let on_loopback = self.listen.parse().map(|port: u16| (Ipv4Addr::LOCALHOST, port).into());
        let resolved = || self.listen.to_socket_addrs().ok()?.next();
        on_loopback.ok().or_else(resolved).ok_or_else(|| format!("cannot listen on '{}'; write HOST:PORT", self.listen))
    }

    fn server(&self) -> Result<Server, String> {
        // The pings free the tasks of a coordinator that has vanished.
        let server = Server::builder().http2_keepalive_interval(Some(PATIENCE));
        let Some((certificate, key)) = self.tls_cert.as_ref().zip(self.tls_key.as_ref()) else { return Ok(server) };
        let identity = Identity::from_pem(secrets::read(certificate)?, secrets::read(key)?);
        let server = server.tls_config(ServerTlsConfig::new().identity(identity).timeout(PATIENCE));
        server.map_err(|error| format!("cannot use --tls-cert and --tls-key: {}", root_cause(&error)))
    }
}

/// Serves until the process is ended. It returns only if it cannot.
pub fn serve(options: &WorkerOptions, cluster: &ClusterOptions, memory_limit: Option<usize>) -> Result<(), String> {
    let (address, token, server) = (options.address()?, cluster.token.header()?, options.server()?);
    let is_exposed = !address.ip().to_canonical().is_loopback();
    if is_exposed && token.is_none() {
        return Err(format!(
            "{address} is not loopback, so it needs a token; give one by --token-file or PERFQL_TOKEN"
        ));
    }
    let access = Access::confined(&options.root, &options.symbols).map_err(|error| error.to_string())?;
    let environment = environment(memory_limit).map_err(|error| error_message(&error))?;
    let no_thread = |error| format!("cannot start a thread: {error}");
    let cores = Builder::new_multi_thread().enable_all().thread_stack_size(STACK_SIZE).build().map_err(no_thread)?;
    let tasks = RunningTasks::new(access.clone());
    let engine = datafusion_distributed::Worker::from_session_builder(tasks.clone()).with_runtime_env(environment);
    let service = Service { token, access, tasks, engine, cores: cores.handle().clone() };

    Builder::new_current_thread().enable_all().build().map_err(no_thread)?.block_on(async {
        let listener = TcpIncoming::bind(address).and_then(|listener| Ok((listener.local_addr()?, listener)));
        let (address, listener) = listener.map_err(|error| format!("cannot listen on {address}: {error}"))?;
        eprintln!("serving {} on {address}", options.root.display());
        if is_exposed && options.tls_cert.is_none() {
            eprintln!("notice: the token and the rows travel in the clear; --tls-cert and --tls-key encrypt them");
        }
        let service = tower::service_fn(move |request| service.clone().answer(request));
        server.serve_with_incoming(service, listener.with_nodelay(Some(true))).await.map_err(|error| root_cause(&error))
    })
}

/// DataFusion's own readers, writers and spills get no file system.
fn environment(memory_limit: Option<usize>) -> Result<Arc<RuntimeEnv>> {
    let no_disk = DiskManagerBuilder::default().with_mode(DiskManagerMode::Disabled);
    let mut builder = RuntimeEnvBuilder::new().with_disk_manager_builder(no_disk);
    if let Some(limit) = memory_limit {
        builder = builder.with_memory_limit(limit, 1.0);
    }
    let environment = builder.build_arc()?;
    environment.object_store_registry.deregister_store(ObjectStoreUrl::local_filesystem().as_ref())?;
    Ok(environment)
}
