//! The server's side of TLS, whose files may change while it runs.

use std::path::Path;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::server::WebPkiClientVerifier;
use tokio_rustls::rustls::{self, RootCertStore, ServerConfig};

use crate::config::Tls;
use crate::io_pool::{self, Resource};

fn unreadable(path: &Path, error: impl std::fmt::Display) -> String {
    format!(
        "cannot read {}: {error}; give a PEM file, such as `perfctl certs` makes",
        path.display()
    )
}

pub fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>, String> {
    let all: Vec<_> = CertificateDer::pem_file_iter(path)
        .and_then(Iterator::collect)
        .map_err(|error| unreadable(path, error))?;
    Some(all).filter(|all| !all.is_empty()).ok_or_else(|| unreadable(path, "it has no certificate"))
}

pub fn tls_config(tls: &Tls) -> Result<ServerConfig, String> {
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let verifier = |path: &Path| {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(certificates(path)?);
        // A caller without a certificate may have a token, and is refused later if not.
        let builder = WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone())
            .allow_unauthenticated();
        builder.build().map_err(|error| unreadable(path, error))
    };
    let verifier = tls
        .client_ca
        .as_deref()
        .map_or_else(|| Ok(WebPkiClientVerifier::no_client_auth()), verifier)?;
    let (chain, key) = (
        certificates(&tls.certificate)?,
        PrivateKeyDer::from_pem_file(&tls.key).map_err(|error| unreadable(&tls.key, error))?,
    );
    let builder =
        ServerConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
    let config = builder.and_then(|builder| {
        builder.with_client_cert_verifier(verifier).with_single_cert(chain, key)
    });
    let mut config = config.map_err(|error| {
        format!(
            "{} does not go with its key: {error}; give the pair that was made together",
            tls.certificate.display()
        )
    })?;
    config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
    Ok(config)
}

#[derive(Default)]
struct Loaded {
    /// As they were when last read, whether or not they worked.
    files: Vec<Vec<u8>>,
    /// From the last that did.
    acceptor: Option<TlsAcceptor>,
}

#[derive(Default)]
pub struct Credentials(Arc<Mutex<Loaded>>);

fn reread(loaded: &Mutex<Loaded>, tls: &Tls) {
    let paths = [&tls.certificate, &tls.key].into_iter().chain(&tls.client_ca);
    let files: Vec<_> = paths.map(|path| std::fs::read(path).unwrap_or_default()).collect();
    if std::mem::replace(&mut loaded.lock().files, files.clone()) == files {
        return;
    }
    match tls_config(tls) {
        Ok(config) => {
            if loaded.lock().acceptor.replace(Arc::new(config).into()).is_some() {
                tracing::info!("reloaded the certificates");
            }
        }
        Err(why) => tracing::warn!("keeps the certificates that it has: {why}"),
    }
}

impl Credentials {
    /// If the files have stalled, those that are loaded stay.
    pub fn reread(&self, tls: &Tls) {
        let (loaded, tls) = (self.0.clone(), tls.clone());
        let _ = io_pool::call_once(Resource::Config, "tls", move || reread(&loaded, &tls));
    }

    pub fn acceptor(&self) -> Option<TlsAcceptor> {
        self.0.lock().acceptor.clone()
    }
}
