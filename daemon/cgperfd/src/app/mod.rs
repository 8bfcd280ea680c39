//! The daemon's life, from binding its listeners to shutting down.

mod check;
mod connections;
mod routes;
mod routine;
mod socket;

use std::error::Error;
use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use cgperf_kernel::Host;
use cgperf_proto::profiler_service_server::ProfilerServiceServer;
use sd_notify::NotifyState;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;
use tokio::task::spawn_blocking;

use crate::tls;
use connections::Server;
pub use routine::ConfigLoader;

use crate::auth::Gate;
use crate::config::Config;
use crate::grpc::Profiler;
use crate::push::Pushers;
use crate::query::Queries;
use crate::session::Environment;
use crate::sessions::{MemoryWatch, Sessions, Upkeep};

/// How long readers get to take their last messages.
const FAREWELL_TIME: Duration = Duration::from_secs(3);

struct Daemon {
    sessions: Arc<Sessions>,
    queries: Arc<Queries>,
    gate: Arc<Gate>,
    pushers: Pushers,
    credentials: tls::Credentials,
    load_config: ConfigLoader,
    /// The last reload worked.
    is_config_current: AtomicBool,
}

struct Listeners {
    socket: std::os::unix::net::UnixListener,
    grpc: Option<TcpListener>,
    http: Option<TcpListener>,
}

async fn serve(daemon: Arc<Daemon>, listeners: Listeners) -> Result<(), Box<dyn Error>> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let hangups = signal(SignalKind::hangup())?;
    let (sessions, config) = (daemon.sessions.clone(), daemon.sessions.config());
    config.tls.iter().for_each(|tls| daemon.credentials.reread(tls));
    let (grpc, health) = routes::grpc(&daemon).await?;
    let memory = MemoryWatch::new(&sessions.env);
    let upkeep = spawn_blocking(move || Upkeep::begin(&sessions)).await??;
    let farewell = watch::Sender::new(());
    let server = |routes| Server { daemon: daemon.clone(), routes, farewell: farewell.subscribe() };
    if let Some(listener) = listeners.grpc {
        tracing::info!("serving gRPC over TLS on {}", listener.local_addr()?);
        tokio::spawn(server(grpc.clone()).on_network(listener.try_into()?, true));
    }
    if let Some(listener) = listeners.http {
        let address = listener.local_addr()?;
        let has_tls = config
            .listeners
            .http_tls
            .unwrap_or(config.tls.is_some() && !address.ip().is_loopback());
        tracing::info!("serving {}://{address}", if has_tls { "https" } else { "http" });
        if !has_tls && !address.ip().is_loopback() {
            tracing::warn!(
                "HTTP has no TLS, so tokens and profiles cross the network in the clear"
            );
        }
        tokio::spawn(server(routes::http(&daemon)).on_network(listener.try_into()?, has_tls));
    }
    tokio::spawn(server(grpc).on_socket(listeners.socket.try_into()?));
    tracing::info!("serving unix:{}", config.listeners.socket.display());
    daemon.pushers.configure(&daemon.sessions);

    tokio::spawn(daemon.sessions.env.catalog.clone().follow_runtimes());
    tokio::spawn(daemon.clone().keep_up(upkeep, memory, hangups));
    let _ = sd_notify::notify(&[NotifyState::Ready]);

    tokio::select! {
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
    let _ = sd_notify::notify(&[NotifyState::Stopping]);
    health.set_not_serving::<ProfilerServiceServer<Profiler>>().await;
    spawn_blocking(move || daemon.sessions.close()).await?;
    farewell.send_replace(());
    let _ = tokio::time::timeout(FAREWELL_TIME, farewell.closed()).await;
    Ok(())
}

fn bind(
    address: Option<SocketAddr>,
    what: &str,
    flag: &str,
) -> Result<Option<TcpListener>, String> {
    let bind = |address| {
        let listener = TcpListener::bind(address)
            .and_then(|listener| listener.set_nonblocking(true).map(|()| listener));
        listener.map_err(|error| {
            format!(
                "cannot serve {what} on {address}: {error}; choose another address with {flag}, \
                 or `{flag} off`"
            )
        })
    };
    address.map(bind).transpose()
}

/// The one that a daemon with this config has made for its page.
pub fn own_token(config: &Config) -> Result<String, String> {
    let path = config.own_token_file();
    let text = std::fs::read_to_string(&path).map_err(|error| {
        format!(
            "cannot read {}: {error}; run this as root, with the --config or --state-dir of a \
             daemon that serves HTTP",
            path.display()
        )
    })?;
    Ok(crate::disk::state::secret_in(&text).to_owned())
}

/// Serves until SIGTERM or SIGINT. Call it before any other thread is started.
pub fn run(config: Config, host: Host, load_config: ConfigLoader) -> Result<(), Box<dyn Error>> {
    let (listener, _file) = socket::bind(&config)?;
    let listeners = Listeners {
        socket: listener,
        grpc: bind(config.listeners.grpc.0, "gRPC", "--listen")?,
        http: bind(config.listeners.http.0, "HTTP", "--http")?,
    };
    let _claim = crate::disk::state::claim(&config.state_dir)?;
    let sessions = Sessions::new(Environment::new(config, host)?);
    let daemon = Daemon {
        queries: Queries::new(&sessions),
        gate: Arc::new(Gate::new(sessions.config())),
        sessions,
        pushers: Pushers::default(),
        credentials: tls::Credentials::default(),
        load_config,
        is_config_current: true.into(),
    };
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(2)
        .thread_name("cgperf-work")
        .enable_all()
        .build()?;
    let outcome = runtime.block_on(serve(Arc::new(daemon), listeners));
    runtime.shutdown_background();
    outcome
}
