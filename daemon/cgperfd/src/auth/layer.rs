//! The one layer that every request passes, on every listener.

use std::convert::Infallible;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use axum::Router;
use axum::body::Body;
use axum::http::{HeaderValue, Request, StatusCode, header};
use axum::response::{IntoResponse, Response};
use base64::prelude::{BASE64_STANDARD, Engine};
use hashbrown::HashMap;
use hyper::body::Incoming;
use parking_lot::{Mutex, RwLock};
use tonic::{Code, Status};
use tower::{Layer, Service, ServiceExt};

use super::identity::Rules;
use super::routes::{Need, need_of};
use super::{Caller, Peer};
use crate::config::{Config, Role};
use crate::error::{Cause, Error};

/// This much of an identity's rate may come at once.
const BURST: Duration = Duration::from_secs(2);

/// Tokens that were read longer ago are read again before one is accepted.
const TOKENS_LAST: Duration = Duration::from_secs(1);

pub struct Gate {
    /// When the tokens were read. Whoever changes the policy holds this.
    tokens_read: Mutex<Instant>,
    policy: RwLock<(Rules, Arc<Config>)>,
    /// For each identity, when its requests so far would be over at its rate, and when it was last logged as too fast.
    paces: Mutex<HashMap<String, (Instant, Option<Instant>)>>,
    pub refusals: AtomicU64,
}

fn token_of<B>(request: &Request<B>) -> Option<String> {
    let given = request.headers().get(header::AUTHORIZATION)?;
    let (scheme, value) =
        given.to_str().unwrap_or_default().trim().split_once(' ').unwrap_or_default();
    let password = || {
        Some(
            String::from_utf8(BASE64_STANDARD.decode(value.trim()).ok()?)
                .ok()?
                .split_once(':')?
                .1
                .to_owned(),
        )
    };
    Some(if scheme.eq_ignore_ascii_case("basic") {
        password().unwrap_or_default()
    } else {
        value.to_owned()
    })
}

impl Gate {
    pub fn new(config: Arc<Config>) -> Self {
        Self {
            policy: RwLock::new((Rules::of(&config, &Rules::default()), config)),
            tokens_read: Mutex::new(Instant::now()),
            paces: Mutex::default(),
            refusals: AtomicU64::new(0),
        }
    }

    pub fn reconfigure(&self, config: Arc<Config>) {
        let _turn = self.tokens_read.lock();
        let earlier = self.policy.read().0.clone();
        let rules = Rules::of(&config, &earlier);
        *self.policy.write() = (rules, config);
    }

    fn has_fresh_tokens(&self) -> bool {
        self.tokens_read.try_lock().is_some_and(|time| time.elapsed() < TOKENS_LAST)
    }

    /// It can wait for a few seconds.
    pub fn refresh_tokens(&self) {
        let mut tokens_read = self.tokens_read.lock();
        if tokens_read.elapsed() < TOKENS_LAST {
            return;
        }
        let earlier = self.policy.read().0.clone();
        let rules = earlier.with_current_tokens();
        self.policy.write().0 = rules;
        *tokens_read = Instant::now();
    }

    pub fn owes_own_token(&self) -> bool {
        self.policy.read().0.owes_own_token
    }

    pub fn log_handshake(&self, address: std::net::SocketAddr, error: &std::io::Error) {
        // Others are from health checks and port scans, which just hang up.
        if error.kind() == std::io::ErrorKind::InvalidData
            && self.pace("anonymous", self.policy.read().1.limits.request_rate).is_ok()
        {
            self.refusals.fetch_add(1, Ordering::Relaxed);
            tracing::info!(
                by = "anonymous",
                from = address.to_string(),
                why = error.to_string(),
                "refused"
            );
        }
    }

    fn pace(&self, identity: &str, rate: usize) -> Result<(), Error> {
        let (mut paces, now) = (self.paces.lock(), Instant::now());
        let (over, logged) = paces.entry_ref(identity).or_insert((now, None));
        let next = now.max(*over) + Duration::from_secs(1) / rate as u32;
        if next <= now + BURST {
            *over = next;
            return Ok(());
        }
        if logged.is_none_or(|logged| logged.elapsed() > BURST) {
            tracing::warn!(by = identity, "refused, for a while: over limits.request_rate");
            *logged = Some(now);
        }
        Err(Cause::Limit.at(
            "",
            format!(
                "{identity} makes over {rate} requests a second; slow down, or raise \
                 limits.request_rate"
            ),
        ))
    }

    /// `name` is left with the caller's, even if it is refused.
    fn admit<B>(
        &self,
        peer: &Peer,
        request: &mut Request<B>,
        name: &mut String,
    ) -> Result<(), Error> {
        let ((rules, config), path) = (&*self.policy.read(), request.uri().path());
        let (need, rate) = (need_of(path), config.limits.request_rate);
        if need == Some(Need::Nothing) {
            // A flood must not fail a liveness probe.
            return if path == "/metrics" { self.pace(path, rate) } else { Ok(()) };
        }
        let caller = match rules.identify(peer, token_of(request).as_deref()) {
            Err(_) if need == Some(Need::Profiles) && config.listeners.open_profiles => {
                Ok(Caller { name: name.clone(), role: Role::Viewer, ..Caller::config() })
            }
            identified => identified,
        };
        caller.iter().for_each(|caller| name.clone_from(&caller.name));
        self.pace(name, rate)?;
        let caller = caller?;
        match need {
            Some(Need::Permission(permission)) => {
                caller.require_for(path.rsplit('/').next().unwrap_or_default(), permission, "")?
            }
            Some(_) => {}
            None => {
                return Err(Cause::NotFound
                    .at("", "this daemon has no such call or route; see docs/api.md"));
            }
        }
        request.extensions_mut().insert(caller);
        Ok(())
    }
}

/// In the protocol that the request was in.
async fn deny(request: Request<Body>, error: Error) -> Response {
    if request
        .headers()
        .get(header::CONTENT_TYPE)
        .is_some_and(|kind| kind.as_bytes().starts_with(b"application/grpc"))
    {
        let status = if error.cause == Cause::NotFound {
            Status::unimplemented(error.message)
        } else {
            error.into()
        };
        return status.into_http();
    }
    // A browser would answer a challenge for a password with a box of its own, in front of the page.
    let challenge = match request.uri().path().starts_with("/api/") {
        true => "Bearer",
        false => "Basic realm=\"cgperf: any name, and the token as the password\"",
    };
    let is_connect = request.uri().path().contains("Service/");
    // A client that is still sending would see a broken pipe instead of the answer.
    let _ = tokio::time::timeout(
        Duration::from_secs(1),
        axum::body::to_bytes(request.into_body(), 64 << 10),
    )
    .await;
    let mut response = if is_connect { error.to_connect_response() } else { error.into_response() };
    if response.status() == StatusCode::UNAUTHORIZED {
        response
            .headers_mut()
            .insert(header::WWW_AUTHENTICATE, HeaderValue::from_static(challenge));
    }
    response
}

/// For the requests of one connection.
#[derive(Clone)]
pub struct Authorize {
    gate: Arc<Gate>,
    peer: Arc<Peer>,
    was_admitted: Arc<AtomicBool>,
}

impl Authorize {
    pub fn new(gate: &Arc<Gate>, peer: Peer) -> Self {
        Self { gate: gate.clone(), peer: Arc::new(peer), was_admitted: Arc::default() }
    }

    /// Neither it nor any of its requests has had an identity.
    pub fn is_stranger(&self) -> bool {
        !self.was_admitted.load(Ordering::Relaxed)
            && self.gate.policy.read().0.identify(&self.peer, None).is_err()
    }
}

#[derive(Clone)]
pub struct Authorized(Authorize, Router);

impl Layer<Router> for Authorize {
    type Service = Authorized;

    fn layer(&self, routes: Router) -> Authorized {
        Authorized(self.clone(), routes)
    }
}

impl Authorized {
    async fn answer(self, mut request: Request<Body>) -> Response {
        let (Self(Authorize { gate, peer, was_admitted }, routes), path) =
            (self, request.uri().path().to_owned());
        if token_of(&request).is_some() && !gate.has_fresh_tokens() {
            let gate = gate.clone();
            let _ = tokio::task::spawn_blocking(move || gate.refresh_tokens()).await;
        }
        let mut name = "anonymous".to_owned();
        let (mut response, mut why) = match gate.admit(&peer, &mut request, &mut name) {
            Ok(()) => {
                was_admitted
                    .fetch_or(request.extensions().get::<Caller>().is_some(), Ordering::Relaxed);
                (routes.oneshot(request).await.into_response(), None)
            }
            Err(error) if error.cause == Cause::Limit => {
                gate.refusals.fetch_add(1, Ordering::Relaxed);
                return deny(request, error).await;
            }
            Err(error) => (deny(request, error.clone()).await, Some(error.message)),
        };
        if let Some(mut status) =
            Status::from_header_map(response.headers()).filter(|status| status.code() != Code::Ok)
        {
            // That is tonic's code for a message over the limit.
            if status.code() == Code::OutOfRange {
                status = Status::resource_exhausted(
                    "the message is over limits.message_size; send less at once, or raise the \
                     limit",
                );
                response = status.clone().into_http();
            }
            why = Some(status.message().to_owned());
        }
        if let Some(why) = why
            .or_else(|| response.status().is_client_error().then(|| response.status().to_string()))
        {
            gate.refusals.fetch_add(1, Ordering::Relaxed);
            tracing::info!(
                by = name,
                from = peer.to_string(),
                call = &path[..path.floor_char_boundary(200)],
                why,
                "refused"
            );
        }
        response
    }
}

impl Service<Request<Incoming>> for Authorized {
    type Response = Response;
    type Error = Infallible;
    type Future = Pin<Box<dyn Future<Output = Result<Response, Infallible>> + Send>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<Incoming>) -> Self::Future {
        let is_http_1 = request.version() < axum::http::Version::HTTP_2;
        let answer = self.clone().answer(request.map(Body::new));
        Box::pin(async move {
            let mut response = answer.await;
            // A body that was left unread ends the connection, and the client must not use it again.
            if is_http_1 && !response.status().is_success() {
                response
                    .headers_mut()
                    .insert(header::CONNECTION, HeaderValue::from_static("close"));
            }
            Ok(response)
        })
    }
}
