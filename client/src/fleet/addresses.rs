//! From `--addr`, the client's config and DNS to the daemons to call, and what to show them.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use tonic::Code;
use tonic::metadata::{Ascii, MetadataValue};
use tonic::transport::{Certificate, ClientTlsConfig, Identity};

use crate::arguments::Connection;
use crate::failure::Failure;

const DEFAULT_PORT: u16 = 7470;

/// Its paths are relative to itself.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ClientConfig {
    ca: Option<PathBuf>,
    server_name: Option<String>,
    certificate: Option<PathBuf>,
    key: Option<PathBuf>,
    token_file: Option<PathBuf>,
    groups: BTreeMap<String, Vec<String>>,
}

fn read(path: &Path) -> Result<String, Failure> {
    let text = std::fs::read_to_string(path).map_err(|error| {
        Failure::new(
            Code::InvalidArgument,
            format!("cannot read {}: {error}; check the path", path.display()),
        )
    })?;
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}

impl ClientConfig {
    /// With the flags on top.
    pub fn load(flags: &Connection) -> Result<Self, Failure> {
        let directory = std::env::var_os("XDG_CONFIG_HOME")
            .map(PathBuf::from)
            .or_else(|| Some(std::env::home_dir()?.join(".config")));
        let path = flags
            .config
            .clone()
            .or(directory.map(|it| it.join("cgperf/client.yaml")).filter(|path| path.exists()));
        let parse = |path: &Path| {
            serde_yaml::from_str::<Option<Self>>(&read(path)?).map_err(|error| {
                Failure::new(Code::InvalidArgument, format!("{}: {error}", path.display()))
            })
        };
        let own = path.as_deref().map(parse).transpose()?.flatten().unwrap_or_default();
        let file = |flag: &Option<PathBuf>, own: Option<PathBuf>| {
            flag.clone().or_else(|| Some(path.as_ref()?.with_file_name(own?)))
        };
        Ok(Self {
            ca: file(&flags.ca, own.ca),
            server_name: flags.server_name.clone().or(own.server_name),
            certificate: file(&flags.cert, own.certificate),
            key: file(&flags.key, own.key),
            token_file: file(&flags.token_file, own.token_file),
            groups: own.groups,
        })
    }

    /// For a host that was called by `name`.
    pub fn tls(&self, name: &str) -> Result<ClientTlsConfig, Failure> {
        let tls = match &self.ca {
            Some(path) => ClientTlsConfig::new().ca_certificate(Certificate::from_pem(read(path)?)),
            None => ClientTlsConfig::new().with_native_roots(),
        };
        let tls = tls.domain_name(self.server_name.as_deref().unwrap_or(name).trim());
        match (&self.certificate, &self.key) {
            (Some(certificate), Some(key)) => {
                Ok(tls.identity(Identity::from_pem(read(certificate)?, read(key)?)))
            }
            (None, None) => Ok(tls),
            _ => Err(Failure::usage(
                "a certificate and its key go together; give both --cert and --key",
            )),
        }
    }

    pub fn authorization(&self) -> Result<Option<MetadataValue<Ascii>>, Failure> {
        let Some(path) = &self.token_file else { return Ok(None) };
        let value = format!("Bearer {}", read(path)?.trim()).parse();
        value.map(Some).map_err(|_| {
            Failure::new(
                Code::InvalidArgument,
                format!("{} is not a token; give a file of one line", path.display()),
            )
        })
    }

    /// Puts each group's members in its place.
    pub fn expand(&self, typed: &[String]) -> Result<Vec<String>, Failure> {
        let one = |typed: &str| match self
            .groups
            .iter()
            .find(|(name, _)| name.eq_ignore_ascii_case(typed.trim_start_matches('@')))
        {
            Some((_, members)) => {
                Ok(members.iter().map(|member| member.trim().to_owned()).collect())
            }
            None if typed.starts_with('@') => Err(Failure::usage(format!(
                "there is no group `{}`; define it under `groups` in \
                 ~/.config/cgperf/client.yaml, or the file given to --config",
                &typed[1..]
            ))),
            None => Ok(vec![typed.to_owned()]),
        };
        let all = typed
            .iter()
            .map(|it| it.trim())
            .filter(|it| !it.is_empty())
            .map(one)
            .collect::<Result<Vec<Vec<_>>, _>>()?
            .concat();
        Some(all)
            .filter(|all| !all.is_empty())
            .ok_or_else(|| Failure::usage("--addr names no daemon; write unix:PATH or HOST:PORT"))
    }
}

#[derive(Clone, PartialEq, Eq)]
pub enum Address {
    Socket(PathBuf),
    /// With the name that its certificate must have.
    Network(SocketAddr, String),
}

pub fn socket_in(typed: &str) -> Option<PathBuf> {
    match typed.split_once(':') {
        Some((scheme, path)) if scheme.eq_ignore_ascii_case("unix") => {
            Some(path.strip_prefix("//").unwrap_or(path).into())
        }
        _ if typed.starts_with(['/', '.']) => Some(typed.into()),
        None if typed.contains('/') => Some(typed.into()),
        _ => None,
    }
}

/// Each with the name by which it is shown.
pub async fn resolve(typed: &str) -> Result<Vec<(String, Address)>, Failure> {
    if let Some(path) = socket_in(typed) {
        return Ok(vec![(typed.to_owned(), Address::Socket(path))]);
    }
    let plain = typed.to_lowercase();
    let plain = plain.trim_start_matches("https://").trim_end_matches('/');
    let (name, port) = match plain
        .rsplit_once(':')
        .filter(|(name, _)| !name.contains(':') || name.ends_with(']'))
    {
        Some((name, port)) => (
            name,
            port.parse().map_err(|_| {
                Failure::usage(format!("`{typed}` is not an address; write unix:PATH or HOST:PORT"))
            })?,
        ),
        None => (plain, DEFAULT_PORT),
    };
    let name = name.trim_matches(['[', ']']);
    let unknown = |error| {
        Failure::new(
            Code::Unavailable,
            format!(
                "cannot look up {name}: {error}; check the name, or write unix:PATH for a socket"
            ),
        )
    };
    let mut found: Vec<_> = tokio::net::lookup_host((name, port)).await.map_err(unknown)?.collect();
    // A host with both kinds of address is one host, and may listen on just the first.
    let has_v4 = found.iter().any(SocketAddr::is_ipv4);
    found.retain(|address| address.is_ipv4() == has_v4);
    found.sort();
    let shown = |address: &SocketAddr| {
        if found.len() == 1 { typed.to_owned() } else { address.to_string() }
    };
    Ok(found
        .iter()
        .map(|address| (shown(address), Address::Network(*address, name.to_owned())))
        .collect())
}
