//! The gRPC service.

mod aggregates;
mod host;
mod transfer;

use std::pin::Pin;
use std::sync::Arc;

use cgperf_proto::profiler_service_server::ProfilerService;
use cgperf_proto::{self as api};
use tokio_stream::wrappers::ReceiverStream;
use tokio_stream::{Stream, StreamExt};
use tonic::{Request, Response, Status, Streaming};

use crate::digest::parse_keys;
use crate::refusal::{Cause, Refusal};
use crate::session::{Registry, SampleStream, Session, StartRequest};
use crate::stream::table_parts;

type Reply<T> = Result<Response<T>, Status>;

pub struct Profiler(pub Arc<Registry>);

/// Sessions take locks, read files and wait for the kernel, none of which a runtime thread may.
async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Refusal> + Send + 'static,
) -> Result<T, Status> {
    let failed = |_| {
        Cause::Internal
            .at("", "the daemon met an internal error; please report it with the daemon's log")
    };
    Ok(tokio::task::spawn_blocking(work).await.map_err(failed)??)
}

/// Stops a session when the call that owns it is dropped.
struct Tether(Arc<Session>);

impl Drop for Tether {
    fn drop(&mut self) {
        let session = self.0.clone();
        tokio::task::spawn_blocking(move || session.stop("its client went away"));
    }
}

impl Profiler {
    async fn reply<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Arc<Registry>) -> Result<T, Refusal> + Send + 'static,
    ) -> Reply<T> {
        let registry = self.0.clone();
        blocking(move || work(&registry)).await.map(Response::new)
    }
}

#[tonic::async_trait]
impl ProfilerService for Profiler {
    async fn get_host_info(
        &self,
        _: Request<api::GetHostInfoRequest>,
    ) -> Reply<api::GetHostInfoResponse> {
        self.reply(|registry| Ok(host::info(registry))).await
    }

    async fn list_events(
        &self,
        request: Request<api::ListEventsRequest>,
    ) -> Reply<api::ListEventsResponse> {
        let pattern = request.into_inner().pattern;
        self.reply(move |registry| {
            Ok(api::ListEventsResponse {
                events: host::events(&registry.host.refreshed(), &pattern),
            })
        })
        .await
    }

    async fn list_cgroups(
        &self,
        request: Request<api::ListCgroupsRequest>,
    ) -> Reply<api::ListCgroupsResponse> {
        let top = request.into_inner().cgroup;
        self.reply(move |_| Ok(api::ListCgroupsResponse { cgroups: host::cgroups(&top)? })).await
    }

    async fn plan_session(
        &self,
        request: Request<api::PlanSessionRequest>,
    ) -> Reply<api::PlanSessionResponse> {
        let spec = request.into_inner().spec.unwrap_or_default();
        self.reply(move |registry| {
            Ok(api::PlanSessionResponse { plan: Some(registry.plan(&spec)?.describe()) })
        })
        .await
    }

    async fn start_session(
        &self,
        request: Request<api::StartSessionRequest>,
    ) -> Reply<api::StartSessionResponse> {
        let api::StartSessionRequest { name, spec } = request.into_inner();
        let request =
            StartRequest { name, spec: spec.unwrap_or_default(), ..StartRequest::default() };
        self.reply(|registry| {
            Ok(api::StartSessionResponse {
                session: Some(registry.start(request)?.session.published().session.clone()),
            })
        })
        .await
    }

    async fn stop_session(
        &self,
        request: Request<api::StopSessionRequest>,
    ) -> Reply<api::StopSessionResponse> {
        let session = self.0.get(&request.get_ref().name)?;
        self.reply(move |_| {
            Ok(api::StopSessionResponse { session: Some(session.stop("it was stopped")) })
        })
        .await
    }

    async fn get_session(
        &self,
        request: Request<api::GetSessionRequest>,
    ) -> Reply<api::GetSessionResponse> {
        let session = self.0.get(&request.get_ref().name)?;
        self.reply(move |_| Ok(api::GetSessionResponse { session: Some(session.refresh()) })).await
    }

    async fn wait_session(
        &self,
        request: Request<api::WaitSessionRequest>,
    ) -> Reply<api::WaitSessionResponse> {
        let session = self.0.get(&request.get_ref().name)?;
        let _tether = request.get_ref().stop_on_hangup.then(|| Tether(session.clone()));
        Ok(Response::new(api::WaitSessionResponse { session: Some(session.ended().await) }))
    }

    async fn list_sessions(
        &self,
        _: Request<api::ListSessionsRequest>,
    ) -> Reply<api::ListSessionsResponse> {
        let sessions =
            self.0.all().iter().map(|session| session.published().session.clone()).collect();
        Ok(Response::new(api::ListSessionsResponse { sessions }))
    }

    async fn delete_session(
        &self,
        request: Request<api::DeleteSessionRequest>,
    ) -> Reply<api::DeleteSessionResponse> {
        let session = self.0.get(&request.get_ref().name)?;
        self.reply(|registry| {
            registry.remove(session);
            Ok(api::DeleteSessionResponse {})
        })
        .await
    }

    type StreamSamplesStream = SampleStream;

    async fn stream_samples(
        &self,
        request: Request<api::StreamSamplesRequest>,
    ) -> Reply<SampleStream> {
        let api::StreamSamplesRequest { name, filter, start } = request.into_inner();
        self.reply(move |registry| {
            let Some(spec) = start else { return registry.stream(&name, &filter) };
            let started = registry.start(StartRequest {
                name,
                spec,
                declared: false,
                stream: Some(filter),
            })?;
            let tether = started.is_new.then(|| Tether(started.session));
            let stream = started.stream.unwrap_or_else(|| Box::pin(tokio_stream::empty()));
            Ok(Box::pin(stream.map(move |message| {
                let _held_until_dropped = &tether;
                message
            })) as SampleStream)
        })
        .await
    }

    type StreamAggregatesStream = aggregates::Intervals;

    async fn stream_aggregates(
        &self,
        request: Request<api::StreamAggregatesRequest>,
    ) -> Reply<aggregates::Intervals> {
        Ok(Response::new(aggregates::follow(
            self.0.get(&request.get_ref().name)?,
            request.get_ref(),
        )?))
    }

    type QueryStream = Pin<Box<dyn Stream<Item = Result<api::QueryResponse, Status>> + Send>>;

    async fn query(&self, request: Request<api::QueryRequest>) -> Reply<Self::QueryStream> {
        let api::QueryRequest { name, by, callers } = request.into_inner();
        let session = self.0.get(&name)?;
        let keys = parse_keys(&by, &session.published().session.keys)?;
        let (table, status) = blocking(move || Ok(session.query(&keys, None, callers))).await?;
        let parts = table_parts(table, status)
            .map(|(table, session)| Ok(api::QueryResponse { table: Some(table), session }));
        Ok(Response::new(Box::pin(tokio_stream::iter(parts))))
    }

    async fn import_recording(
        &self,
        request: Request<Streaming<api::ImportRecordingRequest>>,
    ) -> Reply<api::ImportRecordingResponse> {
        let session = transfer::import(self.0.clone(), request.into_inner()).await?;
        Ok(Response::new(api::ImportRecordingResponse { session: Some(session) }))
    }

    type ExportRecordingStream = ReceiverStream<Result<api::ExportRecordingResponse, Status>>;

    async fn export_recording(
        &self,
        request: Request<api::ExportRecordingRequest>,
    ) -> Reply<Self::ExportRecordingStream> {
        transfer::export(&self.0, &request.get_ref().name).await.map(Response::new)
    }
}
