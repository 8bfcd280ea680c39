//! Who may call the daemon, and whom it calls.

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use cgperf_proto::DEFAULT_SOCKET;
use serde::de::value::MapAccessDeserializer;
use serde::de::{MapAccess, Visitor};
use serde::{Deserialize, Deserializer};

use super::{Listener, values};

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Listeners {
    pub socket: PathBuf,
    pub socket_group: Option<String>,
    pub grpc: Listener<7470>,
    pub http: Listener<7471>,
    /// Unset, HTTP has TLS if there is a certificate and its address is not loopback.
    pub http_tls: Option<bool>,
    /// HTTP shows profiles to callers without an identity.
    pub open_profiles: bool,
}

impl Default for Listeners {
    fn default() -> Self {
        Self {
            socket: DEFAULT_SOCKET.into(),
            socket_group: None,
            grpc: Listener(None),
            http: Listener(Some(([127, 0, 0, 1], 7471).into())),
            http_tls: None,
            open_profiles: false,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Tls {
    pub certificate: PathBuf,
    pub key: PathBuf,
    /// Without it, only tokens identify callers.
    pub client_ca: Option<PathBuf>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    Viewer,
    Operator,
    Admin,
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

/// A role for one identity.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Grant {
    pub user: Option<String>,
    pub group: Option<String>,
    /// A client certificate's common name.
    pub certificate: Option<String>,
    pub token_file: Option<PathBuf>,
    #[serde(deserialize_with = "values::in_any_case")]
    pub role: Role,
    /// Confines it to these subtrees.
    #[serde(default = "values::whole_hierarchy")]
    pub cgroups: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Protocol {
    Pyroscope,
    Otlp,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Push {
    #[serde(deserialize_with = "values::in_any_case")]
    pub protocol: Protocol,
    pub url: String,
    /// A bearer token, or with `username` a password.
    pub token_file: Option<PathBuf>,
    pub username: Option<String>,
    pub tenant: Option<String>,
    #[serde(default)]
    pub headers: BTreeMap<String, String>,
    pub ca: Option<PathBuf>,
    pub certificate: Option<PathBuf>,
    pub key: Option<PathBuf>,
    /// The receiver refuses older windows.
    #[serde(default = "values::one_hour", deserialize_with = "values::time")]
    pub max_age: Duration,
}

impl Push {
    pub fn server(&self) -> Server {
        let Self { url, token_file, username, tenant, mut headers, ca, certificate, key, .. } =
            self.clone();
        headers.extend(tenant.map(|tenant| ("x-scope-orgid".to_owned(), tenant)));
        Server { url, token_file, username, headers, ca, certificate, key }
    }
}

/// One that the daemon calls over HTTP.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Server {
    pub url: String,
    /// A bearer token, or with `username` a password.
    pub token_file: Option<PathBuf>,
    pub username: Option<String>,
    #[serde(default)]
    pub headers: BTreeMap<String, String>,
    pub ca: Option<PathBuf>,
    pub certificate: Option<PathBuf>,
    pub key: Option<PathBuf>,
}

/// Each is a URL alone, or a mapping with `url`.
pub fn servers<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<Server>, D::Error> {
    struct Either;
    impl<'de> Visitor<'de> for Either {
        type Value = Server;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("a URL, or a mapping with `url`")
        }

        fn visit_str<E>(self, url: &str) -> Result<Server, E> {
            Ok(Server { url: url.into(), ..Server::default() })
        }

        fn visit_map<M: MapAccess<'de>>(self, keys: M) -> Result<Server, M::Error> {
            Server::deserialize(MapAccessDeserializer::new(keys))
        }
    }
    fn either<'de, D: Deserializer<'de>>(from: D) -> Result<Server, D::Error> {
        from.deserialize_any(Either)
    }
    #[derive(Deserialize)]
    struct Listed(#[serde(deserialize_with = "either")] Server);

    Ok(Vec::<Listed>::deserialize(from)?.into_iter().map(|listed| listed.0).collect())
}
