//! One HTTP request to a store, and what its answer means.

use std::path::Path;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use prost::Message;
use ureq::http::{Request, Uri};
use ureq::tls::{Certificate, ClientCert, PrivateKey, RootCerts, TlsConfig};

use super::messages::otlp;
use crate::config::{Protocol, Push};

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

fn read(path: &Path) -> Result<Vec<u8>, String> {
    std::fs::read(path)
        .map_err(|error| format!("cannot read {}: {error}; give a PEM file", path.display()))
}

fn certificates(path: &Path) -> Result<Vec<Certificate<'static>>, String> {
    Ok(crate::tls::certificates(path)?
        .iter()
        .map(|der| Certificate::from_der(der).to_owned())
        .collect())
}

fn tls(push: &Push) -> Result<TlsConfig, String> {
    let identity = match (&push.certificate, &push.key) {
        (Some(certificate), Some(key)) => {
            crate::tls::tls_config(&crate::config::Tls {
                certificate: certificate.clone(),
                key: key.clone(),
                client_ca: None,
            })?;
            Some(ClientCert::new_with_certs(
                &certificates(certificate)?,
                PrivateKey::from_pem(&read(key)?).map_err(|error| error.to_string())?,
            ))
        }
        (None, None) => None,
        _ => return Err("a certificate and its key go together; give both".into()),
    };
    let roots = push
        .ca
        .as_deref()
        .map(certificates)
        .transpose()?
        .map_or(RootCerts::WebPki, |roots| RootCerts::new_with_certs(&roots));
    Ok(TlsConfig::builder().root_certs(roots).client_cert(identity).build())
}

impl Receiver {
    pub fn new(push: &Push) -> Result<Self, String> {
        let (path, kind) = match push.protocol {
            Protocol::Pyroscope => ("/push.v1.PusherService/Push", "application/proto"),
            Protocol::Otlp => ("/v1development/profiles", "application/x-protobuf"),
        };
        let url = format!("{}{path}", push.url.trim().trim_end_matches('/').trim_end_matches(path))
            .parse::<Uri>()
            .ok();
        let url = url.filter(|url| matches!(url.scheme_str(), Some("http" | "https")));
        let url = url.ok_or_else(|| {
            format!(
                "`{}` is not a URL; write one like https://pyroscope.example.org:4040",
                push.url
            )
        })?;
        let authorization = match (
            &push.username,
            push.token_file.as_deref().map(crate::disk::state::read_secret).transpose()?,
        ) {
            (Some(user), Some(password)) => Some(format!(
                "Basic {}",
                BASE64_STANDARD.encode(format!("{}:{password}", user.trim()))
            )),
            (None, token) => token.map(|token| format!("Bearer {token}")),
            (Some(_), None) => {
                return Err(
                    "there is a username and no password; give a token_file that holds it".into()
                );
            }
        };
        let standard = [
            ("content-type", Some(kind)),
            ("authorization", authorization.as_deref()),
            ("x-scope-orgid", push.tenant.as_deref()),
        ];
        let headers = standard
            .into_iter()
            .filter_map(|(name, value)| Some((name, value?)))
            .chain(push.headers.iter().map(|(name, value)| (&**name, &**value)));
        let request = headers
            .fold(Request::post(url), |request, (name, value)| {
                request.header(name.trim(), value.trim())
            })
            .body(());
        let request = request
            .map_err(|error| format!("a header cannot be sent ({error}); keep to visible ASCII"))?;
        let agent = ureq::Agent::config_builder()
            .tls_config(tls(push)?)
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
        let (status, bytes) = (
            answer.status(),
            answer
                .body_mut()
                .with_config()
                .limit(MAX_ANSWER_BYTES)
                .read_to_vec()
                .unwrap_or_default(),
        );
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
            // OTLP forbids sending it again.
            (500.., _) if self.protocol == Protocol::Otlp => Err(Failure::Final(why)),
            // Pyroscope answers 429 for too many series, too.
            (429 | 500.., _) => Err(Failure::Refused(why)),
            // A wrong URL or token is put right sooner or later, and should lose nothing.
            _ => Err(Failure::Outage(why)),
        }
    }
}
