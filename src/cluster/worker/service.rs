//! Answers a request: checks its token and version, then hands it to perfql's own calls or to the engine.

use std::convert::Infallible;

use http::{HeaderValue, Request, Response};
use perfql_base::access::Access;
use perfql_sql::error_message;
use subtle::ConstantTimeEq;
use tokio::runtime::Handle;
use tonic::Status;
use tonic::body::Body;
use tower::{ServiceExt, service_fn};

use super::task::RunningTasks;
use crate::protocol::{self, REPORT, SURVEY, SurveyRequest, VERSION_HEADER};

#[derive(Clone)]
pub struct Service {
    pub token: Option<HeaderValue>,
    pub access: Access,
    pub tasks: RunningTasks,
    pub engine: datafusion_distributed::Worker,
    /// Where queries run. The connections' thread stays free to answer pings.
    pub cores: Handle,
}

impl Service {
    pub async fn answer(self, request: Request<Body>) -> Result<Response<Body>, Infallible> {
        if let Err(refusal) = self.admit(&request) {
            return Ok(refusal.into_http());
        }
        let answer = match request.uri().path() {
            REPORT => return Ok(unary(request, move |task: String| Ok(self.tasks.report(&task))).await),
            SURVEY => {
                let survey = move |survey: SurveyRequest| {
                    survey.answer(&self.access).map_err(|error| Status::invalid_argument(error_message(&error)))
                };
                return Ok(unary(request, survey).await);
            }
            _ => self.cores.spawn(self.engine.into_worker_server().oneshot(request)),
        };
        answer.await.unwrap_or_else(|_| Ok(panicked().into_http()))
    }

    fn admit(&self, request: &Request<Body>) -> Result<(), Status> {
        let header = |name: &str| request.headers().get(name).map_or(&[][..], HeaderValue::as_bytes);
        if self.token.as_ref().is_some_and(|token| token.as_bytes().ct_ne(header("authorization")).into()) {
            return Err(Status::unauthenticated(
                "the token is missing or wrong; give it by --token-file or PERFQL_TOKEN",
            ));
        }
        match String::from_utf8_lossy(header(VERSION_HEADER)) {
            theirs if theirs == protocol::version() => Ok(()),
            theirs => Err(Status::failed_precondition(protocol::mismatch(&protocol::version(), &theirs))),
        }
    }
}

fn panicked() -> Status {
    Status::invalid_argument("an internal error; please report it")
}

/// `answer` may block.
async fn unary<Question: prost::Message + Default + 'static, Reply: prost::Message + 'static>(
    request: Request<Body>,
    answer: impl Fn(Question) -> Result<Reply, Status> + Clone + Send + 'static,
) -> Response<Body> {
    let method = service_fn(move |question: tonic::Request<Question>| {
        let answer = answer.clone();
        async move {
            let reply = tokio::task::spawn_blocking(move || answer(question.into_inner())).await;
            reply.map_err(|_| panicked())?.map(tonic::Response::new)
        }
    });
    tonic::server::Grpc::new(tonic_prost::ProstCodec::<Reply, Question>::default()).unary(method, request).await
}
