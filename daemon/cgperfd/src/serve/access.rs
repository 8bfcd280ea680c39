//! The one place that decides whether a request may be served, on any listener.

use std::future::ready;
use std::pin::Pin;
use std::task::{Context, Poll};

use axum::http::{Request, Response, StatusCode};
use tonic::transport::server::UdsConnectInfo;
use tower::{Layer, Service};

/// They show no profile.
const OPEN_ROUTES: [&str; 3] = ["/metrics", "/healthz", "/readyz"];

/// The socket's mode has already vetted its peers. Being on loopback vouches for no one.
fn is_allowed<B>(request: &Request<B>) -> bool {
    request.extensions().get::<UdsConnectInfo>().is_some()
        || OPEN_ROUTES.contains(&request.uri().path())
}

#[derive(Clone, Copy)]
pub struct Authorize;

#[derive(Clone)]
pub struct Authorized<S>(S);

impl<S> Layer<S> for Authorize {
    type Service = Authorized<S>;

    fn layer(&self, inner: S) -> Authorized<S> {
        Authorized(inner)
    }
}

impl<S, In, Out> Service<Request<In>> for Authorized<S>
where
    S: Service<
            Request<In>,
            Response = Response<Out>,
            Error: Send + 'static,
            Future: Send + 'static,
        >,
    Out: Default + Send + 'static,
{
    type Response = Response<Out>;
    type Error = S::Error;
    type Future = Pin<Box<dyn Future<Output = Result<Response<Out>, S::Error>> + Send>>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.0.poll_ready(context)
    }

    fn call(&mut self, request: Request<In>) -> Self::Future {
        if is_allowed(&request) {
            return Box::pin(self.0.call(request));
        }
        // gRPC clients read this status as PERMISSION_DENIED.
        let mut denial = Response::new(Out::default());
        *denial.status_mut() = StatusCode::FORBIDDEN;
        Box::pin(ready(Ok(denial)))
    }
}
