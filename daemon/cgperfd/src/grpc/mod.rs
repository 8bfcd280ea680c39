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

use crate::auth::{Caller, Permission};
use crate::error::{Cause, Error, INTERNAL_ERROR, blocking};
use crate::query::{self, Queries};
use crate::session::Session;
use crate::sessions::{Sessions, StartRequest};
use crate::sinks::stream::{SampleStream, table_parts};
use crate::source::bind_filter;

type Reply<T> = Result<Response<T>, Status>;

pub struct Profiler {
    sessions: Arc<Sessions>,
    queries: Arc<Queries>,
    /// Tells this run of the daemon from others.
    instance: String,
}

type Parts<T> = Pin<Box<dyn Stream<Item = Result<T, Status>> + Send>>;

/// Stops a session when the call that owns it is dropped.
struct Tether(std::sync::Weak<Session>);

impl Drop for Tether {
    fn drop(&mut self) {
        if let Some(session) = self.0.upgrade() {
            session.begin_to_stop("its client went away");
        }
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
    sessions: &Sessions,
    caller: &Caller,
    name: &str,
    verb: &str,
) -> Result<Arc<Session>, Error> {
    let session = sessions.get(caller, name)?;
    caller.check_control(&session.published().session)?;
    tracing::info!(session = session.name, by = caller.name, "asked to {verb}");
    Ok(session)
}

fn stream_existing(
    sessions: &Sessions,
    caller: &Caller,
    name: &str,
    filter: &str,
) -> Result<SampleStream, Error> {
    let session = sessions.get(caller, name)?;
    let is_running = session.published().is_running();
    if !is_running {
        caller.require(Permission::ReplaySessions, "name")?;
    }
    caller.check_filter(filter, "filter")?;
    session.stream(bind_filter(filter, "filter", is_running)?, &sessions.env)
}

impl Profiler {
    pub fn new(queries: &Arc<Queries>) -> Self {
        let instance = format!("{:016x}", fastrand::u64(..));
        Self { sessions: queries.sessions.clone(), queries: queries.clone(), instance }
    }

    async fn reply<In: Send + 'static, Out: Send + 'static>(
        &self,
        request: Request<In>,
        work: impl FnOnce(&Arc<Sessions>, &Caller, In) -> Result<Out, Error> + Send + 'static,
    ) -> Reply<Out> {
        let (sessions, (caller, message)) = (self.sessions.clone(), open(request)?);
        Ok(Response::new(blocking(move || work(&sessions, &caller, message)).await?))
    }
}

#[tonic::async_trait]
impl ProfilerService for Profiler {
    async fn get_host_info(
        &self,
        request: Request<api::GetHostInfoRequest>,
    ) -> Reply<api::GetHostInfoResponse> {
        let instance = self.instance.clone();
        self.reply(request, |sessions, _, _| Ok(host::info(sessions, instance))).await
    }

    async fn list_events(
        &self,
        request: Request<api::ListEventsRequest>,
    ) -> Reply<api::ListEventsResponse> {
        self.reply(request, |sessions, _, asked| {
            Ok(api::ListEventsResponse {
                events: host::events(&sessions.env.host.refreshed(), &asked.pattern),
            })
        })
        .await
    }

    async fn list_cgroups(
        &self,
        request: Request<api::ListCgroupsRequest>,
    ) -> Reply<api::ListCgroupsResponse> {
        self.reply(request, |sessions, caller, asked| {
            Ok(api::ListCgroupsResponse {
                cgroups: host::cgroups(sessions, caller, &asked.cgroup)?,
            })
        })
        .await
    }

    async fn plan_session(
        &self,
        request: Request<api::PlanSessionRequest>,
    ) -> Reply<api::PlanSessionResponse> {
        self.reply(request, |sessions, caller, asked| {
            Ok(api::PlanSessionResponse {
                plan: Some(sessions.plan(caller, &asked.spec.unwrap_or_default())?.describe()),
            })
        })
        .await
    }

    async fn start_session(
        &self,
        request: Request<api::StartSessionRequest>,
    ) -> Reply<api::StartSessionResponse> {
        self.reply(request, |sessions, caller, api::StartSessionRequest { name, spec }| {
            let started = sessions.start(
                caller,
                StartRequest { name, spec: spec.unwrap_or_default(), ..StartRequest::default() },
            )?;
            Ok(api::StartSessionResponse { session: Some(started.session.status()) })
        })
        .await
    }

    async fn stop_session(
        &self,
        request: Request<api::StopSessionRequest>,
    ) -> Reply<api::StopSessionResponse> {
        self.reply(request, |sessions, caller, asked| {
            let session = to_control(sessions, caller, &asked.name, "stop")?;
            Ok(api::StopSessionResponse { session: Some(sessions.stop(&session)?) })
        })
        .await
    }

    async fn get_session(
        &self,
        request: Request<api::GetSessionRequest>,
    ) -> Reply<api::GetSessionResponse> {
        self.reply(request, |sessions, caller, asked| {
            Ok(api::GetSessionResponse {
                session: Some(sessions.get(caller, &asked.name)?.refresh()),
            })
        })
        .await
    }

    async fn wait_session(
        &self,
        request: Request<api::WaitSessionRequest>,
    ) -> Reply<api::WaitSessionResponse> {
        let (caller, asked) = open(request)?;
        let (session, _slot) =
            (self.sessions.get(&caller, &asked.name)?, self.queries.admit_stream()?);
        let tether = || {
            to_control(&self.sessions, &caller, &asked.name, "stop with its client")
                .inspect(|session| session.tether())
                .map(|session| Tether(Arc::downgrade(&session)))
        };
        let _tether = asked.stop_on_hangup.then(tether).transpose()?;
        Ok(Response::new(api::WaitSessionResponse { session: Some(session.ended().await) }))
    }

    async fn list_sessions(
        &self,
        request: Request<api::ListSessionsRequest>,
    ) -> Reply<api::ListSessionsResponse> {
        self.reply(request, |sessions, caller, _| {
            let visible =
                sessions.visible_to(caller).iter().map(|session| session.status()).collect();
            let stored =
                sessions.env.history.contents().into_iter().filter(|_| !caller.is_confined());
            let reach = |it: cgperf_history::Reach| api::Reach {
                step_ns: it.step.as_nanos() as u64,
                start_unix_ns: it.start.nanoseconds(),
            };
            let histories = stored
                .map(|(name, extent)| api::StoredHistory {
                    reach: sessions.env.history.reach(&name).into_iter().map(reach).collect(),
                    name,
                    start_unix_ns: extent.start.nanoseconds(),
                    bytes: extent.bytes,
                })
                .collect();
            Ok(api::ListSessionsResponse { sessions: visible, histories })
        })
        .await
    }

    async fn delete_session(
        &self,
        request: Request<api::DeleteSessionRequest>,
    ) -> Reply<api::DeleteSessionResponse> {
        self.reply(request, |sessions, caller, asked| {
            sessions.remove(to_control(sessions, caller, &asked.name, "remove")?);
            Ok(api::DeleteSessionResponse {})
        })
        .await
    }

    type StreamSamplesStream = Parts<api::StreamSamplesResponse>;

    async fn stream_samples(
        &self,
        request: Request<api::StreamSamplesRequest>,
    ) -> Reply<Self::StreamSamplesStream> {
        let slot = self.queries.admit_stream()?;
        self.reply(
            request,
            |sessions, caller, api::StreamSamplesRequest { name, filter, start }| {
                let (stream, tether) = match start {
                    Some(spec) => {
                        let started = sessions.start(
                            caller,
                            StartRequest { name, spec, stream: Some(filter), restored: None },
                        )?;
                        let tether =
                            started.is_new.then(|| Tether(Arc::downgrade(&started.session)));
                        (
                            started.stream.ok_or_else(|| Cause::Internal.at("", INTERNAL_ERROR))?,
                            tether,
                        )
                    }
                    None => (stream_existing(sessions, caller, &name, &filter)?, None),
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
        let slot = self.queries.admit_stream()?;
        let queries = self.queries.clone();
        self.reply(request, |_, caller, asked| {
            Ok(holding(slot, aggregates::follow(queries, caller, &asked)?))
        })
        .await
    }

    type QueryStream = Parts<api::QueryResponse>;

    async fn query(&self, request: Request<api::QueryRequest>) -> Reply<Self::QueryStream> {
        let ((caller, asked), slot) = (open(request)?, self.queries.admit_stream()?);
        let answer = self.queries.run(move |context| {
            let (table, status) = query::answer(context, &caller, asked)?;
            Ok((context.turn.hand_over(table.bytes()), table, status))
        });
        let (memory, table, status) = answer.await?;
        let parts = table_parts(table, status)
            .map(|(table, session)| Ok(api::QueryResponse { table: Some(table), session }));
        Ok(Response::new(holding((slot, memory), tokio_stream::iter(parts))))
    }

    async fn read_code(
        &self,
        request: Request<api::ReadCodeRequest>,
    ) -> Reply<api::ReadCodeResponse> {
        let (caller, asked) = open(request)?;
        Ok(Response::new(
            self.queries.run(move |context| query::read_code(context, &caller, asked)).await?,
        ))
    }

    type DumpThreadsStream = Parts<api::DumpThreadsResponse>;

    async fn dump_threads(
        &self,
        request: Request<api::DumpThreadsRequest>,
    ) -> Reply<Self::DumpThreadsStream> {
        let slot = self.queries.admit_stream()?;
        self.reply(request, |sessions, caller, asked| {
            let (mut table, session) =
                sessions.dump_threads(caller, &asked.target.unwrap_or_default())?;
            caller.mask_table(&mut table);
            let parts = table_parts(table, session).map(|(table, last)| {
                let notes = last.map(|session| session.notes).unwrap_or_default();
                Ok(api::DumpThreadsResponse { table: Some(table), notes })
            });
            Ok(holding(slot, tokio_stream::iter(parts)))
        })
        .await
    }

    async fn import_recording(
        &self,
        request: Request<Streaming<api::ImportRecordingRequest>>,
    ) -> Reply<api::ImportRecordingResponse> {
        let ((caller, parts), _slot) = (open(request)?, self.queries.admit_stream()?);
        // A recording has the daemon read whichever of the host's files it names.
        caller.check_cgroup(&cgperf_kernel::cgroup::CgroupPath::root(), "")?;
        Ok(Response::new(api::ImportRecordingResponse {
            session: Some(transfer::import(self.sessions.clone(), caller, parts).await?),
        }))
    }

    type ExportRecordingStream = Parts<api::ExportRecordingResponse>;

    async fn export_recording(
        &self,
        request: Request<api::ExportRecordingRequest>,
    ) -> Reply<Self::ExportRecordingStream> {
        let (caller, asked) = open(request)?;
        Ok(Response::new(holding(
            self.queries.admit_stream()?,
            transfer::export(self.sessions.get(&caller, &asked.name)?).await?,
        )))
    }
}
