//! One HTTP request to a store, and what its answer means.

use std::io::Read;
use std::time::Duration;

use prost::Message;
use ureq::http::header::CONTENT_TYPE;
use ureq::http::{HeaderValue, Method, Request};

use super::messages::otlp;
use crate::config::{Protocol, Push};
use crate::http_client;

const TIMEOUT: Duration = Duration::from_secs(10);
const MAX_ANSWER_BYTES: u64 = 4096;

pub enum Failure {
    /// Any request would fail just now.
    Outage(String),
    /// It may be this request alone, and it may be taken later.
    Refused(String),
    /// The same bytes would fail again.
    Final(String),
}

pub struct Receiver {
    agent: ureq::Agent,
    request: Request<()>,
    protocol: Protocol,
}

/// Over OTLP it answers 500 for these too, and tells them only in words.
fn is_passing_in_pyroscope(answer: &str) -> bool {
    let answer = answer.to_lowercase().replace('_', "");
    ["unavailable", "resourceexhausted", "deadlineexceeded"].iter().any(|it| answer.contains(it))
}

impl Receiver {
    pub fn new(push: &Push) -> Result<Self, String> {
        let (path, kind) = match push.protocol {
            Protocol::Pyroscope => ("/push.v1.PusherService/Push", "application/proto"),
            Protocol::Otlp => ("/v1development/profiles", "application/x-protobuf"),
        };
        let server = push.server();
        let mut request = Request::new(());
        *request.method_mut() = Method::POST;
        *request.uri_mut() = http_client::url(&server, path)?;
        *request.headers_mut() = http_client::headers(&server)?;
        request.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(kind));
        let agent = ureq::Agent::config_builder()
            .tls_config(http_client::tls(&server)?)
            .timeout_global(Some(TIMEOUT))
            .http_status_as_error(false)
            .max_redirects(0)
            .build();
        Ok(Self { agent: agent.into(), request, protocol: push.protocol })
    }

    pub fn send(&self, body: &[u8]) -> Result<(), Failure> {
        let mut answer = self
            .agent
            .run(self.request.clone().map(|()| body))
            .map_err(|error| Failure::Outage(error.to_string()))?;
        let (status, mut bytes) = (answer.status(), Vec::new());
        // The start of a long answer says enough.
        let _ = answer.body_mut().as_reader().take(MAX_ANSWER_BYTES).read_to_end(&mut bytes);
        let partial = otlp::ExportResponse::decode(&bytes[..])
            .ok()
            .and_then(|it| it.partial_success)
            .filter(|_| self.protocol == Protocol::Otlp);
        let why = format!("{status} {}", String::from_utf8_lossy(&bytes).trim());
        match (status.as_u16(), partial) {
            (200..300, Some(partial)) if partial.rejected_profiles > 0 => {
                Err(Failure::Final(partial.error_message))
            }
            (200..300, _) => Ok(()),
            (400 | 413 | 422, _) => Err(Failure::Final(why)),
            (502..=504, _) => Err(Failure::Outage(why)),
            (500, _) if is_passing_in_pyroscope(&why) => Err(Failure::Refused(why)),
            // OTLP forbids sending it again.
            (500.., _) if self.protocol == Protocol::Otlp => Err(Failure::Final(why)),
            // Pyroscope answers 429 for too many series, too.
            (429 | 500.., _) => Err(Failure::Refused(why)),
            // A wrong URL or token is put right sooner or later, and should lose nothing.
            _ => Err(Failure::Outage(why)),
        }
    }
}
