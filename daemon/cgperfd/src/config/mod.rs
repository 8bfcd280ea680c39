//! The operator's YAML file.

mod check;
mod diagnose;
mod values;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use bytesize::ByteSize;
use cgperf_proto::{DEFAULT_SOCKET, SessionSpec};
use serde::Deserialize;

pub use diagnose::ConfigFile;
pub use values::HttpListener;

const BUILT_IN: &str = include_str!("../../../../config/presets.yaml");

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub listeners: Listeners,
    pub state_dir: PathBuf,
    pub event_tables: Option<PathBuf>,
    pub symbol_roots: Vec<PathBuf>,
    pub debuginfod_urls: Vec<String>,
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
pub struct Listeners {
    pub socket: PathBuf,
    pub socket_group: Option<String>,
    pub http: HttpListener,
}

impl Default for Listeners {
    fn default() -> Self {
        let http = HttpListener(Some(([127, 0, 0, 1], 7471).into()));
        Self { socket: DEFAULT_SOCKET.into(), socket_group: None, http }
    }
}

/// `config/cgperfd.yaml` says what each one bounds.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Limits {
    #[serde(deserialize_with = "values::count")]
    pub sessions: usize,
    #[serde(deserialize_with = "values::time")]
    pub expiry: Duration,
    #[serde(deserialize_with = "values::size")]
    pub session_memory: ByteSize,
    #[serde(deserialize_with = "values::size")]
    pub ring_memory: ByteSize,
    #[serde(deserialize_with = "values::size")]
    pub symbol_memory: ByteSize,
    #[serde(deserialize_with = "values::size")]
    pub stream_buffer: ByteSize,
    #[serde(deserialize_with = "values::count")]
    pub streams_per_session: usize,
    #[serde(deserialize_with = "values::count")]
    pub metric_cgroups: usize,
    #[serde(deserialize_with = "values::count")]
    pub tasks_descriptors: usize,
    #[serde(deserialize_with = "values::time")]
    pub tasks_fork_time: Duration,
    #[serde(deserialize_with = "values::size")]
    pub spool: ByteSize,
    #[serde(deserialize_with = "values::size")]
    pub upload: ByteSize,
    #[serde(deserialize_with = "values::size")]
    pub debuginfod_cache: ByteSize,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            sessions: 1024,
            expiry: Duration::from_secs(3600),
            session_memory: ByteSize::mib(64),
            ring_memory: ByteSize::mib(64),
            symbol_memory: ByteSize::mib(256),
            stream_buffer: ByteSize::mib(64),
            streams_per_session: 32,
            metric_cgroups: 200,
            tasks_descriptors: 8192,
            tasks_fork_time: Duration::from_millis(1),
            spool: ByteSize::gib(1),
            upload: ByteSize::gib(4),
            debuginfod_cache: ByteSize::gib(2),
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
    /// Adds the presets and ratios that the config does not define for itself.
    pub fn with_built_ins(mut self) -> Result<Self, String> {
        let built_in = ConfigFile::new(Path::new("presets.yaml"), BUILT_IN).parse()?;
        self.presets = built_in.presets.into_iter().chain(self.presets).collect();
        self.ratios = built_in.ratios.into_iter().chain(self.ratios).collect();
        Ok(self)
    }
}
