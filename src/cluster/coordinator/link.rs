//! The connection to one worker. Every error that comes through it names the worker.

use std::fmt::Display;

use datafusion::common::DataFusionError;
use datafusion::common::Result;
use datafusion_distributed::grpc::BoxCloneSyncChannel;
use http::uri::PathAndQuery;
use http::{HeaderMap, HeaderValue};
use perfql_base::failure;
use perfql_sql::cluster::external;
use perfql_sql::error_message;
use tonic::transport::{Certificate, ClientTlsConfig, Endpoint};
use tonic::{Code, Status};
use tower::ServiceExt;
use url::Url;

use crate::protocol::{self, DEFAULT_PORT, PATIENCE, PING_INTERVAL, VERSION_HEADER, root_cause};

#[derive(Clone, Debug)]
pub struct Link {
    /// As the user wrote it.
    pub name: String,
    pub url: Url,
    pub channel: BoxCloneSyncChannel,
}

impl Link {
    /// It connects at the first call, on the runtime that is current now, and again after a failure.
    pub fn new(name: &str, token: Option<HeaderValue>, authority: Option<Certificate>) -> Result<Self, String> {
        let bad = |cause: &dyn Display| format!("'{name}' is not a worker's address ({cause}); write HOST:PORT");
        let scheme = if authority.is_some() { "https" } else { "http" };
        let address = match name.split_once("://") {
            Some((own, address)) if own == scheme => address,
            Some(("https", _)) => return Err(format!("{name} needs --tls-ca, with the certificate to trust")),
            Some(_) => return Err(bad(&format!("its scheme is not {scheme}"))),
            None => name,
        };
        let address: http::uri::Authority = address.trim_end_matches('/').parse().map_err(|error| bad(&error))?;
        let port = if address.as_str() == address.host() { Some(DEFAULT_PORT) } else { address.port_u16() };
        let url = format!("{scheme}://{}:{}", address.host(), port.ok_or_else(|| bad(&"bad port"))?);
        let mut endpoint = Endpoint::from_shared(url.clone())
            .map_err(|error| bad(&root_cause(&error)))?
            .connect_timeout(PATIENCE)
            .http2_keep_alive_interval(PING_INTERVAL)
            .keep_alive_timeout(PATIENCE)
            // Streams that a join leaves waiting must not use up the window of the one that it reads.
            .initial_connection_window_size(i32::MAX as u32);
        if let Some(authority) = authority {
            let host = address.host().trim_matches(['[', ']']);
            let tls = ClientTlsConfig::new().ca_certificate(authority).domain_name(host).timeout(PATIENCE);
            endpoint = endpoint.tls_config(tls).map_err(|error| format!("--tls-ca: {}", root_cause(&error)))?;
        }
        let mut headers = HeaderMap::new();
        headers.insert(VERSION_HEADER, protocol::version().parse().map_err(|error| bad(&error))?);
        headers.extend(token.map(|token| (http::header::AUTHORIZATION, token)));
        let channel = endpoint.connect_lazy().map_request(move |mut request: http::Request<_>| {
            request.headers_mut().extend(headers.clone());
            request
        });
        let url = url.parse().map_err(|error| bad(&error))?;
        Ok(Self { name: name.into(), url, channel: BoxCloneSyncChannel::new(channel) })
    }

    pub async fn call<Reply: prost::Message + Default + 'static>(
        &self,
        method: &'static str,
        request: impl prost::Message + 'static,
    ) -> Result<Reply> {
        let mut client = tonic::client::Grpc::new(self.channel.clone()).max_decoding_message_size(usize::MAX);
        client.ready().await.map_err(|error| self.refused(&Status::from_error(error.into())))?;
        let (path, codec) = (PathAndQuery::from_static(method), tonic_prost::ProstCodec::default());
        let reply = client.unary(tonic::Request::new(request), path, codec).await;
        reply.map(tonic::Response::into_inner).map_err(|status| self.refused(&status))
    }

    pub fn failed(&self, cause: impl Display) -> DataFusionError {
        external(failure!("worker {}: {cause}", self.name))
    }

    /// For an error of the engine's calls.
    pub fn named(&self, error: DataFusionError) -> DataFusionError {
        if let DataFusionError::External(cause) = error.find_root()
            && let Some(status) = cause.downcast_ref()
        {
            return self.refused(status);
        }
        self.failed(error_message(&error))
    }

    fn refused(&self, status: &Status) -> DataFusionError {
        match status.code() {
            Code::Unauthenticated | Code::FailedPrecondition | Code::InvalidArgument => self.failed(status.message()),
            Code::Unimplemented => self.failed("what listens there is not a perfql worker of this version"),
            _ => self.failed(format_args!(
                "it is down or does not answer ({}). Check that it runs, and that both sides or neither use TLS",
                std::error::Error::source(status).map_or_else(|| status.message().into(), root_cause)
            )),
        }
    }
}
