//! The connection to one daemon.

use std::io;
use std::path::Path;
use std::time::Duration;

use cgperf_profile::Table;
use cgperf_proto as api;
use cgperf_proto::profiler_service_client::ProfilerServiceClient;
use hyper_util::rt::TokioIo;
use tokio::net::UnixStream;
use tonic::metadata::{Ascii, MetadataValue};
use tonic::service::Interceptor;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::{Channel, Endpoint};
use tonic::{Code, Request, Status};

use super::addresses::{Address, ClientConfig};
use crate::failure::{Failure, root_cause};
use crate::wire;

const CONNECT_TIME: Duration = Duration::from_secs(4);
const PING_INTERVAL: Duration = Duration::from_secs(2);
const PING_TIMEOUT: Duration = Duration::from_secs(4);

#[derive(Clone)]
pub struct Token(Option<MetadataValue<Ascii>>);

impl Interceptor for Token {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        self.0
            .iter()
            .for_each(|value| _ = request.metadata_mut().insert("authorization", value.clone()));
        Ok(request)
    }
}

#[derive(Clone)]
pub struct Daemon {
    /// The value of the key `host`.
    pub name: String,
    pub is_remote: bool,
    channel: Channel,
    token: Token,
}

fn with_windows(endpoint: Endpoint) -> Endpoint {
    endpoint.initial_stream_window_size(2 << 20).initial_connection_window_size(4 << 20)
}

impl Daemon {
    pub async fn on_socket(socket: &Path) -> io::Result<Self> {
        let mut stream = Some(UnixStream::connect(socket).await?);
        let connect = tower::service_fn(move |_| {
            std::future::ready(
                stream.take().map(TokioIo::new).ok_or(io::Error::from(io::ErrorKind::NotConnected)),
            )
        });
        let channel = with_windows(Endpoint::from_static("http://localhost"))
            .connect_with_connector(connect)
            .await
            .map_err(io::Error::other)?;
        Ok(Self {
            name: format!("unix:{}", socket.display()),
            is_remote: false,
            channel,
            token: Token(None),
        })
    }

    pub fn unreachable(socket: &Path, error: &io::Error) -> Failure {
        let socket = socket.display();
        match error.kind() {
            io::ErrorKind::PermissionDenied => Failure::new(
                Code::PermissionDenied,
                format!(
                    "you may not open the daemon's socket {socket}; use sudo, or join the \
                     socket's group"
                ),
            ),
            _ => Failure::new(
                Code::Unavailable,
                format!(
                    "no daemon is running at {socket} ({error}); start cgperfd, or give its \
                     socket with --addr"
                ),
            ),
        }
    }

    pub async fn connect(
        name: &str,
        address: &Address,
        config: &ClientConfig,
    ) -> Result<Self, Failure> {
        let (address, server_name) = match address {
            Address::Socket(path) => {
                return Self::on_socket(path)
                    .await
                    .map_err(|error| Self::unreachable(path, &error));
            }
            Address::Network(address, server_name) => (address, server_name),
        };
        let failed = |error: tonic::transport::Error| {
            let cause = root_cause(&error);
            let remedy = match () {
                () if cause.contains("ertificate") => {
                    "check --ca, and that the host's certificate is current; if it has another \
                     name, give that with --server-name"
                }
                () if cause.contains("corrupt message") => {
                    "that port has no TLS, so give the one of --listen, usually 7470"
                }
                () => "check that cgperfd runs there with --listen",
            };
            Failure::new(Code::Unavailable, format!("cannot connect to {name} ({cause}); {remedy}"))
        };
        let tls = config.tls(server_name)?.timeout(CONNECT_TIME);
        let unusable = |error| {
            Failure::new(
                Code::InvalidArgument,
                format!(
                    "your credentials cannot be used ({}); check that --ca, --cert and --key are \
                     PEM files, and that the last two go together",
                    root_cause(&error)
                ),
            )
        };
        let endpoint = with_windows(
            Endpoint::from_shared(format!("https://{address}"))
                .map_err(failed)?
                .tls_config(tls)
                .map_err(unusable)?,
        );
        let endpoint = endpoint
            .connect_timeout(CONNECT_TIME)
            .http2_keep_alive_interval(PING_INTERVAL)
            .keep_alive_timeout(PING_TIMEOUT);
        Ok(Self {
            name: name.to_owned(),
            is_remote: true,
            token: Token(config.authorization()?),
            channel: endpoint.connect().await.map_err(failed)?,
        })
    }

    pub fn rpc(&self) -> ProfilerServiceClient<InterceptedService<Channel, Token>> {
        ProfilerServiceClient::with_interceptor(self.channel.clone(), self.token.clone())
            .max_decoding_message_size(usize::MAX)
    }

    pub async fn info(&self) -> Result<api::GetHostInfoResponse, Failure> {
        Ok(self.rpc().get_host_info(api::GetHostInfoRequest {}).await?.into_inner())
    }

    pub async fn plan(&self, spec: &api::SessionSpec) -> Result<api::Plan, Failure> {
        Ok(self
            .rpc()
            .plan_session(api::PlanSessionRequest { spec: Some(spec.clone()) })
            .await?
            .into_inner()
            .plan
            .unwrap_or_default())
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

    pub async fn query(
        &self,
        request: api::QueryRequest,
    ) -> Result<(Table, api::Session), Failure> {
        let is_of_task = request.process.or(request.thread).is_some();
        let (mut parts, mut table) =
            (self.rpc().query(request).await?.into_inner(), Table::default());
        while let Some(part) = parts.message().await? {
            wire::append(&mut table, part.table.unwrap_or_default());
            if let Some(session) = part.session {
                // An older daemon passes over the field, and answers for everything.
                if is_of_task && crate::render::session::task_of(&session).is_none() {
                    return Err(Failure::old_daemon());
                }
                return Ok((table, session));
            }
        }
        Err(Failure::new(
            Code::Unavailable,
            "the daemon's answer was cut short; check that cgperfd is still running",
        ))
    }
}
