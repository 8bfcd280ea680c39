//! What each listener serves.

use std::error::Error as StdError;
use std::sync::Arc;

use axum::Router;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use axum::routing::get;
use cgperf_proto::profiler_service_server::ProfilerServiceServer;
use tonic_health::server::HealthReporter;

use super::Daemon;
use crate::error::{Cause, blocking};
use crate::grpc::Profiler;
use crate::http::{grafana, metrics, page};

async fn show_metrics(State(daemon): State<Arc<Daemon>>) -> impl IntoResponse {
    let render = move || {
        let subjects = metrics::Subjects {
            queries: &daemon.queries,
            gate: &daemon.gate,
            pushers: &daemon.pushers,
            is_config_current: daemon.is_config_current.load(std::sync::atomic::Ordering::Relaxed),
        };
        metrics::render(&subjects).map_err(|error| Cause::Internal.at("", error))
    };
    let text = blocking(render).await;
    text.map(|text| ([(header::CONTENT_TYPE, prometheus::TEXT_FORMAT)], text))
}

async fn show_readiness(State(daemon): State<Arc<Daemon>>) -> (StatusCode, &'static str) {
    if daemon.sessions.is_closing() {
        (StatusCode::SERVICE_UNAVAILABLE, "shutting down\n")
    } else if daemon.sessions.all().iter().any(|session| session.stall().is_some()) {
        // Anyone may ask, so it names none.
        (StatusCode::SERVICE_UNAVAILABLE, "a session makes no progress; see `perfctl list`\n")
    } else {
        (StatusCode::OK, "ready\n")
    }
}

pub fn http(daemon: &Arc<Daemon>) -> Router {
    let open = Router::new()
        .route("/metrics", get(show_metrics))
        .route("/healthz", get("ok\n"))
        .route("/readyz", get(show_readiness));
    open.with_state(daemon.clone())
        .merge(page::routes().merge(grafana::routes()).with_state(daemon.queries.clone()))
}

pub async fn grpc(daemon: &Daemon) -> Result<(Router, HealthReporter), Box<dyn StdError>> {
    let (health, health_service) = tonic_health::server::health_reporter();
    health.set_serving::<ProfilerServiceServer<Profiler>>().await;
    let reflection = || {
        let sets = [
            cgperf_proto::DESCRIPTORS,
            tonic_health::pb::FILE_DESCRIPTOR_SET,
            tonic_types::pb::FILE_DESCRIPTOR_SET,
        ];
        sets.into_iter().fold(tonic_reflection::server::Builder::configure(), |builder, set| {
            builder.register_encoded_file_descriptor_set(set)
        })
    };
    let profiler = ProfilerServiceServer::new(Profiler::new(&daemon.queries));
    let routes = tonic::service::Routes::new(health_service)
        .add_service(reflection().build_v1()?)
        .add_service(reflection().build_v1alpha()?)
        .add_service(
            profiler
                .max_decoding_message_size(daemon.sessions.config().limits.message_size.0 as usize),
        );
    Ok((routes.prepare().into_axum_router(), health))
}
