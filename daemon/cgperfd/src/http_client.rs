//! How the daemon calls a server of the config's: whom it trusts, and what it shows.

use std::path::Path;

use base64::prelude::{BASE64_STANDARD, Engine};
use ureq::http::{HeaderMap, HeaderName, HeaderValue, Uri};
use ureq::tls::{Certificate, ClientCert, PrivateKey, RootCerts, TlsConfig};

use crate::config::Server;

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

pub fn tls(server: &Server) -> Result<TlsConfig, String> {
    let identity = match (&server.certificate, &server.key) {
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
    let roots = server
        .ca
        .as_deref()
        .map(certificates)
        .transpose()?
        .map_or(RootCerts::WebPki, |roots| RootCerts::new_with_certs(&roots));
    Ok(TlsConfig::builder().root_certs(roots).client_cert(identity).build())
}

/// `path` is added, unless the server's URL ends in it.
pub fn url(server: &Server, path: &str) -> Result<Uri, String> {
    let base = server.url.trim().trim_end_matches('/').trim_end_matches(path);
    let url = format!("{base}{path}").parse::<Uri>().ok();
    url.filter(|url| matches!(url.scheme_str(), Some("http" | "https"))).ok_or_else(|| {
        format!("`{}` is not a URL; write one like https://example.org:4040", server.url)
    })
}

fn authorization(server: &Server) -> Result<Option<String>, String> {
    let token = server.token_file.as_deref().map(crate::disk::state::read_secret).transpose()?;
    match (&server.username, token) {
        (Some(user), Some(password)) => {
            let both = format!("{}:{password}", user.trim());
            Ok(Some(format!("Basic {}", BASE64_STANDARD.encode(both))))
        }
        (None, token) => Ok(token.map(|token| format!("Bearer {token}"))),
        (Some(_), None) => {
            Err("there is a username and no password; give a token_file that holds it".into())
        }
    }
}

/// It reads the token's file.
pub fn headers(server: &Server) -> Result<HeaderMap, String> {
    let authorization = authorization(server)?.map(|value| ("authorization".to_owned(), value));
    let mut headers = HeaderMap::new();
    for (name, value) in server.headers.clone().into_iter().chain(authorization) {
        let unfit = || format!("the header `{name}` cannot be sent; keep to visible ASCII");
        let key = HeaderName::try_from(name.trim()).map_err(|_| unfit())?;
        let value = HeaderValue::try_from(value.trim()).map_err(|_| unfit())?;
        headers.try_insert(key, value).map_err(|_| unfit())?;
    }
    Ok(headers)
}

pub fn check(server: &Server) -> Result<(), String> {
    url(server, "/")?;
    headers(server)?;
    tls(server).map(drop)
}
