//! The operator's YAML file.

mod diagnose;
mod limits;
mod network;
mod values;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use bytesize::ByteSize;
use cgperf_proto::SessionSpec;
use serde::Deserialize;

pub use diagnose::ConfigFile;
pub use limits::Limits;
pub use network::{Grant, Listeners, Protocol, Push, Role, Server, Tls};
pub use values::Listener;

const BUILT_IN: &str = include_str!("../../../../config/presets.yaml");

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub listeners: Listeners,
    pub tls: Option<Tls>,
    pub access: Vec<Grant>,
    pub discovery: Discovery,
    pub history: History,
    pub push: BTreeMap<String, Push>,
    pub state_dir: PathBuf,
    pub event_tables: Option<PathBuf>,
    pub symbol_roots: Vec<PathBuf>,
    #[serde(deserialize_with = "network::servers")]
    pub debuginfod_urls: Vec<Server>,
    pub attach_to_jvms: bool,
    pub limits: Limits,
    pub presets: BTreeMap<String, SessionSpec>,
    pub ratios: BTreeMap<String, RatioRule>,
    pub sessions: BTreeMap<String, SessionSpec>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            listeners: Listeners::default(),
            tls: None,
            access: Vec::new(),
            discovery: Discovery::default(),
            history: History::default(),
            push: BTreeMap::new(),
            state_dir: "/var/lib/cgperf".into(),
            event_tables: None,
            symbol_roots: vec!["/".into()],
            debuginfod_urls: Vec::new(),
            attach_to_jvms: false,
            limits: Limits::default(),
            presets: BTreeMap::new(),
            ratios: BTreeMap::new(),
            sessions: BTreeMap::new(),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Discovery {
    /// The directory that holds the kubelet's `pods` and `containers`.
    pub log_dir: PathBuf,
    pub cri_socket: Option<PathBuf>,
    pub docker_socket: Option<PathBuf>,
    pub labels: BTreeMap<String, String>,
    pub pod_labels: Vec<String>,
    /// Paths and selectors.
    pub exclude: Vec<String>,
}

impl Default for Discovery {
    fn default() -> Self {
        let (labels, pod_labels, exclude) = Default::default();
        Self {
            log_dir: "/var/log".into(),
            cri_socket: None,
            docker_socket: None,
            labels,
            pod_labels,
            exclude,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct History {
    #[serde(deserialize_with = "values::time")]
    max_age: Duration,
    #[serde(deserialize_with = "values::size")]
    max_size: ByteSize,
    #[serde(deserialize_with = "values::some_time")]
    coarsen_after: Option<Duration>,
}

impl Default for History {
    fn default() -> Self {
        Self {
            max_age: Duration::from_hours(14 * 24),
            max_size: ByteSize::gib(2),
            coarsen_after: None,
        }
    }
}

impl History {
    pub fn retention(&self) -> cgperf_history::Retention {
        cgperf_history::Retention {
            max_age: self.max_age,
            max_bytes: self.max_size.0,
            coarsen_after: self.coarsen_after,
        }
    }
}

/// A derived column: `scale` times one event, over another.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RatioRule {
    pub numerator: String,
    pub denominator: String,
    #[serde(default = "values::one", deserialize_with = "values::scale")]
    pub scale: f64,
}

impl Config {
    pub fn own_token_file(&self) -> PathBuf {
        self.state_dir.join("http-token")
    }

    /// If so, the grants decide who may use the socket, and not its mode.
    pub fn grants_local_users(&self) -> bool {
        self.access.iter().any(|grant| grant.user.is_some() || grant.group.is_some())
    }

    /// Adds the presets and ratios that the config does not define for itself.
    pub fn with_built_ins(mut self) -> Result<Self, String> {
        let built_in = ConfigFile::new(Path::new("presets.yaml"), BUILT_IN).parse()?;
        self.presets = built_in.presets.into_iter().chain(self.presets).collect();
        self.ratios = built_in.ratios.into_iter().chain(self.ratios).collect();
        Ok(self)
    }
}
