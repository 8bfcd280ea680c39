//! The daemon's listeners, from binding them to shutting down.

mod access;
mod metrics;
mod socket;

use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use cgperf_kernel::Host;
use cgperf_proto::profiler_service_server::ProfilerServiceServer;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::oneshot;
use tokio::task::spawn_blocking;
use tokio_stream::StreamExt;
use tokio_stream::wrappers::UnixListenerStream;

use access::Authorize;
pub use socket::group_id;

use crate::api::Profiler;
use crate::config::Config;
use crate::session::Registry;

/// A part of an upload fits in one HTTP/2 frame.
const MAX_FRAME_BYTES: u32 = 128 << 10;
/// How long readers get to take their last messages.
const FAREWELL_TIME: Duration = Duration::from_secs(3);
/// Out of descriptors, `accept` fails at once and for as long as a client waits.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

async fn show_metrics(State(registry): State<Arc<Registry>>) -> Response {
    match spawn_blocking(move || metrics::render(&registry)).await {
        Ok(Ok(text)) => ([(header::CONTENT_TYPE, prometheus::TEXT_FORMAT)], text).into_response(),
        _ => StatusCode::INTERNAL_SERVER_ERROR.into_response(),
    }
}

async fn show_readiness(State(registry): State<Arc<Registry>>) -> (StatusCode, &'static str) {
    if registry.is_closing() {
        (StatusCode::SERVICE_UNAVAILABLE, "shutting down\n")
    } else {
        (StatusCode::OK, "ready\n")
    }
}

async fn serve(
    registry: Arc<Registry>,
    grpc: std::os::unix::net::UnixListener,
    http: Option<std::net::TcpListener>,
) -> Result<(), Box<dyn Error>> {
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    registry.run_declared().await;
    if let Some(listener) = http {
        let routes = axum::Router::new()
            .route("/metrics", get(show_metrics))
            .route("/healthz", get("ok\n"))
            .route("/readyz", get(show_readiness));
        tracing::info!("serving http://{}", listener.local_addr()?);
        let routes = routes.layer(Authorize).with_state(registry.clone());
        tokio::spawn(
            axum::serve(tokio::net::TcpListener::from_std(listener)?, routes).into_future(),
        );
    }
    let (health, health_service) = tonic_health::server::health_reporter();
    health.set_serving::<ProfilerServiceServer<Profiler>>().await;
    let reflection = || {
        let builder = tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(cgperf_proto::DESCRIPTORS);
        builder
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
            .register_encoded_file_descriptor_set(tonic_types::pb::FILE_DESCRIPTOR_SET)
    };
    let connections =
        UnixListenerStream::new(tokio::net::UnixListener::from_std(grpc)?).then(async |accepted| {
            if accepted.is_err() {
                tokio::time::sleep(ACCEPT_PAUSE).await;
            }
            accepted
        });
    let (farewell, closing) = oneshot::channel::<()>();
    let server = tonic::transport::Server::builder()
        .max_frame_size(MAX_FRAME_BYTES)
        .layer(Authorize)
        .add_service(health_service)
        .add_service(reflection().build_v1()?)
        .add_service(reflection().build_v1alpha()?)
        .add_service(ProfilerServiceServer::new(Profiler(registry.clone())))
        .serve_with_incoming_shutdown(connections.filter(Result::is_ok), async {
            drop(closing.await)
        });
    let mut server = tokio::spawn(server);
    tracing::info!("serving unix:{}", registry.config.listeners.socket.display());
    tokio::select! {
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
        ended = &mut server => return Ok(ended??),
    }
    health.set_not_serving::<ProfilerServiceServer<Profiler>>().await;
    spawn_blocking(move || registry.close()).await?;
    drop(farewell);
    let _ = tokio::time::timeout(FAREWELL_TIME, server).await;
    Ok(())
}

/// Serves until SIGTERM or SIGINT. Call it before any other thread is started.
pub fn run(config: Config, host: Host) -> Result<(), Box<dyn Error>> {
    let listeners = &config.listeners;
    let (grpc, _socket_file) = socket::bind(&listeners.socket, listeners.socket_group.as_deref())?;
    let bind_http = |address| {
        let listener = std::net::TcpListener::bind(address)
            .and_then(|listener| listener.set_nonblocking(true).map(|()| listener));
        listener.map_err(|error| format!("cannot serve HTTP on {address}: {error}; choose another address with --http, or `--http off`"))
    };
    let http = listeners.http.0.map(bind_http).transpose()?;
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(2)
        .thread_name("cgperf-work")
        .enable_all()
        .build()?;
    let outcome = runtime.block_on(serve(Registry::new(config, host), grpc, http));
    runtime.shutdown_background();
    outcome
}
