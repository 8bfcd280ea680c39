//! The gRPC service.

mod aggregates;
mod host;
mod transfer;

use std::pin::Pin;
use std::sync::Arc;

use cgperf_proto::profiler_service_server::ProfilerService;
use cgperf_proto::{self as api};

use tokio_stream::{Stream, StreamExt};
use tonic::{Request, Response, Status, Streaming};

use crate::auth::Caller;
use crate::config::Role;
use crate::error::{Cause, Error, INTERNAL_ERROR, blocking};
use crate::query;
use crate::session::{SampleStream, Session};
use crate::sessions::{Registry, StartRequest};
use crate::sinks::stream::table_parts;

type Reply<T> = Result<Response<T>, Status>;

pub struct Profiler(pub Arc<Registry>);

type Parts<T> = Pin<Box<dyn Stream<Item = Result<T, Status>> + Send>>;

/// Stops a session when the call that owns it is dropped.
struct Tether(Arc<Session>);

impl Drop for Tether {
    fn drop(&mut self) {
        let session = self.0.clone();
        tokio::task::spawn_blocking(move || session.stop("its client went away"));
    }
}

fn open<T>(request: Request<T>) -> Result<(Caller, T), Error> {
    let (_, mut extensions, message) = request.into_parts();
    Ok((extensions.remove().ok_or_else(|| Cause::Internal.at("", INTERNAL_ERROR))?, message))
}

/// Keeps `held` for as long as the stream lasts.
fn holding<T>(
    held: impl Send + 'static,
    stream: impl Stream<Item = Result<T, Status>> + Send + 'static,
) -> Parts<T> {
    Box::pin(stream.map(move |message| (&held, message).1))
}

fn to_control(
    registry: &Registry,
    caller: &Caller,
    name: &str,
    verb: &str,
) -> Result<Arc<Session>, Error> {
    let session = registry.get(caller, name)?;
    caller.check_control(&session.published().session)?;
    tracing::info!(session = session.name, by = caller.name, "asked to {verb}");
    Ok(session)
}

impl Profiler {
    async fn reply<In: Send + 'static, Out: Send + 'static>(
        &self,
        request: Request<In>,
        work: impl FnOnce(&Arc<Registry>, &Caller, In) -> Result<Out, Error> + Send + 'static,
    ) -> Reply<Out> {
        let (registry, (caller, message)) = (self.0.clone(), open(request)?);
        Ok(Response::new(blocking(move || work(&registry, &caller, message)).await?))
    }
}

#[tonic::async_trait]
impl ProfilerService for Profiler {
    async fn get_host_info(
        &self,
        request: Request<api::GetHostInfoRequest>,
    ) -> Reply<api::GetHostInfoResponse> {
        self.reply(request, |registry, _, _| Ok(host::info(registry))).await
    }

    async fn list_events(
        &self,
        request: Request<api::ListEventsRequest>,
    ) -> Reply<api::ListEventsResponse> {
        self.reply(request, |registry, _, asked| {
            Ok(api::ListEventsResponse {
                events: host::events(&registry.host.refreshed(), &asked.pattern),
            })
        })
        .await
    }

    async fn list_cgroups(
        &self,
        request: Request<api::ListCgroupsRequest>,
    ) -> Reply<api::ListCgroupsResponse> {
        self.reply(request, |registry, caller, asked| {
            Ok(api::ListCgroupsResponse {
                cgroups: host::cgroups(registry, caller, &asked.cgroup)?,
            })
        })
        .await
    }

    async fn plan_session(
        &self,
        request: Request<api::PlanSessionRequest>,
    ) -> Reply<api::PlanSessionResponse> {
        self.reply(request, |registry, caller, asked| {
            Ok(api::PlanSessionResponse {
                plan: Some(registry.plan(caller, &asked.spec.unwrap_or_default())?.describe()),
            })
        })
        .await
    }

    async fn start_session(
        &self,
        request: Request<api::StartSessionRequest>,
    ) -> Reply<api::StartSessionResponse> {
        self.reply(request, |registry, caller, api::StartSessionRequest { name, spec }| {
            let started = registry.start(
                caller,
                StartRequest { name, spec: spec.unwrap_or_default(), ..StartRequest::default() },
            )?;
            Ok(api::StartSessionResponse {
                session: Some(started.session.published().session.clone()),
            })
        })
        .await
    }

    async fn stop_session(
        &self,
        request: Request<api::StopSessionRequest>,
    ) -> Reply<api::StopSessionResponse> {
        self.reply(request, |registry, caller, asked| {
            let session =
                Some(to_control(registry, caller, &asked.name, "stop")?.stop("it was stopped"));
            registry.save_roster();
            Ok(api::StopSessionResponse { session })
        })
        .await
    }

    async fn get_session(
        &self,
        request: Request<api::GetSessionRequest>,
    ) -> Reply<api::GetSessionResponse> {
        self.reply(request, |registry, caller, asked| {
            Ok(api::GetSessionResponse {
                session: Some(registry.get(caller, &asked.name)?.refresh()),
            })
        })
        .await
    }

    async fn wait_session(
        &self,
        request: Request<api::WaitSessionRequest>,
    ) -> Reply<api::WaitSessionResponse> {
        let (caller, asked) = open(request)?;
        let (session, _slot) = (self.0.get(&caller, &asked.name)?, self.0.admit_stream()?);
        let tether = || {
            to_control(&self.0, &caller, &asked.name, "stop with its client")
                .inspect(|session| session.tether())
                .map(Tether)
        };
        let _tether = asked.stop_on_hangup.then(tether).transpose()?;
        Ok(Response::new(api::WaitSessionResponse { session: Some(session.ended().await) }))
    }

    async fn list_sessions(
        &self,
        request: Request<api::ListSessionsRequest>,
    ) -> Reply<api::ListSessionsResponse> {
        self.reply(request, |registry, caller, _| {
            let sessions = registry
                .visible_to(caller)
                .iter()
                .map(|session| session.published().session.clone())
                .collect();
            let stored = registry.history.contents().into_iter().filter(|_| !caller.is_confined());
            let histories = stored
                .map(|(name, (start, bytes))| api::StoredHistory {
                    name,
                    start_unix_ns: start.nanoseconds(),
                    bytes,
                })
                .collect();
            Ok(api::ListSessionsResponse { sessions, histories })
        })
        .await
    }

    async fn delete_session(
        &self,
        request: Request<api::DeleteSessionRequest>,
    ) -> Reply<api::DeleteSessionResponse> {
        self.reply(request, |registry, caller, asked| {
            registry.remove(to_control(registry, caller, &asked.name, "remove")?);
            Ok(api::DeleteSessionResponse {})
        })
        .await
    }

    type StreamSamplesStream = SampleStream;

    async fn stream_samples(
        &self,
        request: Request<api::StreamSamplesRequest>,
    ) -> Reply<SampleStream> {
        self.reply(
            request,
            |registry, caller, api::StreamSamplesRequest { name, filter, start }| {
                let slot = registry.admit_stream()?;
                let (stream, tether) = match start {
                    Some(spec) => {
                        let started = registry.start(
                            caller,
                            StartRequest { name, spec, stream: Some(filter), resumed: None },
                        )?;
                        (
                            started.stream.unwrap_or_else(|| Box::pin(tokio_stream::empty())),
                            started.is_new.then(|| Tether(started.session)),
                        )
                    }
                    None => {
                        if !registry.get(caller, &name)?.published().is_running() {
                            caller.require(
                                Role::Admin,
                                "name",
                                "replaying a session that has ended",
                            )?;
                        }
                        (registry.stream(caller, &name, &filter)?, None)
                    }
                };
                let caller = caller.clone();
                let mask = move |mut message: Result<_, Status>| {
                    message.iter_mut().for_each(|message| caller.mask_samples(message));
                    message
                };
                Ok(holding((slot, tether), stream.map(mask)))
            },
        )
        .await
    }

    type StreamAggregatesStream = Parts<api::StreamAggregatesResponse>;

    async fn stream_aggregates(
        &self,
        request: Request<api::StreamAggregatesRequest>,
    ) -> Reply<Self::StreamAggregatesStream> {
        self.reply(request, |registry, caller, asked| {
            Ok(holding(registry.admit_stream()?, aggregates::follow(registry, caller, &asked)?))
        })
        .await
    }

    type QueryStream = Parts<api::QueryResponse>;

    async fn query(&self, request: Request<api::QueryRequest>) -> Reply<Self::QueryStream> {
        let ((caller, asked), slot) = (open(request)?, self.0.admit_stream()?);
        let (table, status) =
            query::run(&self.0, move |registry| query::answer(registry, &caller, asked)).await?;
        let parts = table_parts(table, status)
            .map(|(table, session)| Ok(api::QueryResponse { table: Some(table), session }));
        Ok(Response::new(holding(slot, tokio_stream::iter(parts))))
    }

    async fn import_recording(
        &self,
        request: Request<Streaming<api::ImportRecordingRequest>>,
    ) -> Reply<api::ImportRecordingResponse> {
        let ((caller, parts), _slot) = (open(request)?, self.0.admit_stream()?);
        // A recording has the daemon read whichever of the host's files it names.
        caller.check_cgroup(&cgperf_kernel::cgroup::CgroupPath::root(), "")?;
        Ok(Response::new(api::ImportRecordingResponse {
            session: Some(transfer::import(self.0.clone(), caller, parts).await?),
        }))
    }

    type ExportRecordingStream = Parts<api::ExportRecordingResponse>;

    async fn export_recording(
        &self,
        request: Request<api::ExportRecordingRequest>,
    ) -> Reply<Self::ExportRecordingStream> {
        let (caller, asked) = open(request)?;
        Ok(Response::new(holding(
            self.0.admit_stream()?,
            transfer::export(self.0.get(&caller, &asked.name)?).await?,
        )))
    }
}
