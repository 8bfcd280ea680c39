//! Accepts connections, learns who is at the other end, and serves them through the access layer.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto;
use hyper_util::service::TowerToHyperService;
use rustix::net::sockopt;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream, UnixListener};
use tokio::sync::{Semaphore, watch};
use tokio::time::timeout;
use tower::Layer;

use super::Daemon;
use crate::auth::{Authorize, Certificate, Peer};

/// For each listener, so that strangers on one cannot crowd out the socket.
const MAX_CONNECTIONS: usize = 1024;
/// A part of an upload fits in one HTTP/2 frame.
const MAX_FRAME_BYTES: u32 = 128 << 10;
/// Out of descriptors, `accept` fails at once and for as long as a client waits.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
const GREETING_TIME: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct Server {
    pub daemon: Arc<Daemon>,
    pub routes: Router,
    /// Changes at shutdown, which waits for these to be dropped.
    pub farewell: watch::Receiver<()>,
}

/// The kernel's probes, since a client that is blocked on its output would not answer HTTP/2's.
fn notice_vanishing(stream: &TcpStream) -> io::Result<()> {
    stream.set_nodelay(true)?;
    sockopt::set_socket_keepalive(stream, true)?;
    sockopt::set_tcp_keepidle(stream, Duration::from_secs(20))?;
    sockopt::set_tcp_keepintvl(stream, Duration::from_secs(5))?;
    Ok(sockopt::set_tcp_keepcnt(stream, 4)?)
}

impl Server {
    async fn converse(
        mut self,
        stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
        peer: Peer,
    ) {
        let mut builder = auto::Builder::new(TokioExecutor::new());
        builder.http1().timer(TokioTimer::new()).header_read_timeout(Duration::from_secs(90));
        builder.http2().max_frame_size(MAX_FRAME_BYTES);
        let access = Authorize::new(&self.daemon.gate, peer);
        let service = TowerToHyperService::new(access.layer(self.routes));
        let mut connection =
            std::pin::pin!(builder.serve_connection(TokioIo::new(stream), service));
        let is_stranger = async {
            tokio::time::sleep(GREETING_TIME).await;
            access.is_stranger()
        };
        tokio::select! {
            _ = &mut connection => return,
            true = is_stranger => {}
            _ = self.farewell.changed() => {}
        }
        connection.as_mut().graceful_shutdown();
        let _ = timeout(GREETING_TIME, connection).await;
    }

    async fn accept_all<
        T,
        F: Future<Output: Send> + Send + 'static,
        A: Future<Output = io::Result<T>>,
    >(
        &self,
        accept: impl Fn() -> A,
        serve: impl Fn(Self, T) -> F,
    ) {
        let (room, mut farewell) =
            (Arc::new(Semaphore::new(MAX_CONNECTIONS)), self.farewell.clone());
        loop {
            let (place, accepted) = tokio::select! {
                next = async { (room.clone().acquire_owned().await, accept().await) } => next,
                _ = farewell.changed() => return,
            };
            match accepted.map(|connection| serve(self.clone(), connection)) {
                Ok(served) => drop(tokio::spawn(async move { drop((served.await, place)) })),
                Err(_) => tokio::time::sleep(ACCEPT_PAUSE).await,
            }
        }
    }

    pub async fn on_socket(self, listener: UnixListener) {
        let serve = |server: Self, (stream, _)| async move {
            if let Ok(peer) = Peer::of_socket(&stream) {
                server.converse(stream, peer).await;
            }
        };
        self.accept_all(|| listener.accept(), serve).await;
    }

    async fn greet(self, stream: TcpStream, address: SocketAddr, has_tls: bool) -> Option<()> {
        notice_vanishing(&stream).ok()?;
        if !has_tls {
            self.converse(stream, Peer::Network { address, certificate: None }).await;
            return Some(());
        }
        let handshake = self.daemon.credentials.acceptor()?.accept(stream).into_fallible();
        let stream = match timeout(GREETING_TIME, handshake).await.ok()? {
            Ok(stream) => stream,
            Err((error, mut stream)) => {
                self.daemon.gate.log_handshake(address, &error);
                // Closing with its request unread would reset the connection, and lose the alert that says why.
                let _ = timeout(
                    Duration::from_secs(1),
                    tokio::io::copy(&mut stream, &mut tokio::io::sink()),
                )
                .await;
                return None;
            }
        };
        let certificate = stream
            .get_ref()
            .1
            .peer_certificates()
            .and_then(|chain| Certificate::parse(chain.first()?));
        self.converse(stream, Peer::Network { address, certificate }).await;
        Some(())
    }

    pub async fn on_network(self, listener: TcpListener, has_tls: bool) {
        self.accept_all(
            || listener.accept(),
            |server, (stream, address)| server.greet(stream, address, has_tls),
        )
        .await;
    }
}
