//! The connection to the daemon, and the calls that several commands make.

use std::io;
use std::path::Path;

use cgperf_profile::Table;
use cgperf_proto::profiler_service_client::ProfilerServiceClient;
use cgperf_proto::{self as api, SessionSpec};
use hyper_util::rt::TokioIo;
use tokio::net::UnixStream;
use tonic::Code;
use tonic::transport::{Channel, Endpoint};

use crate::failure::Failure;
use crate::wire;

#[derive(Clone)]
pub struct Daemon(Channel);

impl Daemon {
    pub async fn try_connect(socket: &Path) -> io::Result<Self> {
        let mut stream = Some(UnixStream::connect(socket).await?);
        // Only once: a daemon that has restarted has none of our sessions.
        let connect = tower::service_fn(move |_| {
            std::future::ready(
                stream.take().map(TokioIo::new).ok_or(io::Error::from(io::ErrorKind::NotConnected)),
            )
        });
        let endpoint = Endpoint::from_static("http://localhost")
            .initial_stream_window_size(2 << 20)
            .initial_connection_window_size(4 << 20);
        endpoint.connect_with_connector(connect).await.map(Self).map_err(io::Error::other)
    }

    pub fn unreachable(socket: &Path, error: &io::Error) -> Failure {
        let socket = socket.display();
        match error.kind() {
            io::ErrorKind::PermissionDenied => Failure::new(
                Code::PermissionDenied,
                format!(
                    "you may not open the daemon's socket {socket}; use sudo, or join the socket's group"
                ),
            ),
            _ => Failure::new(
                Code::Unavailable,
                format!(
                    "no daemon is running at {socket} ({error}); start cgperfd, or give its socket with --addr"
                ),
            ),
        }
    }

    pub async fn connect(socket: &Path) -> Result<Self, Failure> {
        Self::try_connect(socket).await.map_err(|error| Self::unreachable(socket, &error))
    }

    pub fn rpc(&self) -> ProfilerServiceClient<Channel> {
        ProfilerServiceClient::new(self.0.clone()).max_decoding_message_size(usize::MAX)
    }

    pub async fn plan(&self, spec: SessionSpec) -> Result<api::Plan, Failure> {
        Ok(self
            .rpc()
            .plan_session(api::PlanSessionRequest { spec: Some(spec) })
            .await?
            .into_inner()
            .plan
            .unwrap_or_default())
    }

    pub async fn start(&self, name: &str, spec: SessionSpec) -> Result<api::Session, Failure> {
        let request = api::StartSessionRequest { name: name.into(), spec: Some(spec) };
        Ok(self.rpc().start_session(request).await?.into_inner().session.unwrap_or_default())
    }

    pub async fn get(&self, name: &str) -> Result<api::Session, Failure> {
        Ok(self
            .rpc()
            .get_session(api::GetSessionRequest { name: name.into() })
            .await?
            .into_inner()
            .session
            .unwrap_or_default())
    }

    pub async fn stop(&self, name: &str) -> Result<api::Session, Failure> {
        Ok(self
            .rpc()
            .stop_session(api::StopSessionRequest { name: name.into() })
            .await?
            .into_inner()
            .session
            .unwrap_or_default())
    }

    pub async fn wait(&self, name: &str, stop_on_hangup: bool) -> Result<api::Session, Failure> {
        let request = api::WaitSessionRequest { name: name.into(), stop_on_hangup };
        Ok(self.rpc().wait_session(request).await?.into_inner().session.unwrap_or_default())
    }

    pub async fn remove(&self, name: &str) -> Result<(), Failure> {
        Ok(self
            .rpc()
            .delete_session(api::DeleteSessionRequest { name: name.into() })
            .await
            .map(drop)?)
    }

    pub async fn query(
        &self,
        name: &str,
        by: &[String],
        callers: bool,
    ) -> Result<(Table, api::Session), Failure> {
        let mut parts = self
            .rpc()
            .query(api::QueryRequest { name: name.into(), by: by.to_vec(), callers })
            .await?
            .into_inner();
        let mut table = Table::default();
        while let Some(part) = parts.message().await? {
            wire::append(&mut table, part.table.unwrap_or_default());
            if let Some(session) = part.session {
                return Ok((table, session));
            }
        }
        Err(Failure::new(
            Code::Unavailable,
            "the daemon's answer was cut short; check that cgperfd is still running",
        ))
    }

    pub async fn intervals(
        &self,
        request: api::StreamAggregatesRequest,
    ) -> Result<Intervals, Failure> {
        Ok(Intervals {
            parts: self.rpc().stream_aggregates(request).await?.into_inner(),
            table: Table::default(),
        })
    }
}

pub struct Intervals {
    parts: tonic::Streaming<api::StreamAggregatesResponse>,
    table: Table,
}

impl Intervals {
    /// Loses nothing if it is cancelled.
    pub async fn next(&mut self) -> Result<Option<(Table, api::Session)>, Failure> {
        while let Some(part) = self.parts.message().await? {
            wire::append(&mut self.table, part.table.unwrap_or_default());
            if let Some(session) = part.session {
                return Ok(Some((std::mem::take(&mut self.table), session)));
            }
        }
        Ok(None)
    }
}
