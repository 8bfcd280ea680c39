//! What the daemon may take from its host.

use std::time::Duration;

use bytesize::ByteSize;
use serde::Deserialize;

use super::values;

/// `config/cgperfd.yaml` says what each one bounds.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Limits {
    /// `None` for `auto`.
    #[serde(deserialize_with = "values::memory")]
    pub memory: Option<ByteSize>,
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
    #[serde(deserialize_with = "values::count")]
    pub streams: usize,
    #[serde(deserialize_with = "values::count")]
    pub sample_rate: usize,
    #[serde(deserialize_with = "values::size")]
    pub locked_memory: ByteSize,
    #[serde(deserialize_with = "values::count")]
    pub descriptors: usize,
    #[serde(deserialize_with = "values::size")]
    pub aggregate_memory: ByteSize,
    #[serde(deserialize_with = "values::size")]
    pub message_size: ByteSize,
    #[serde(deserialize_with = "values::count")]
    pub request_rate: usize,
    #[serde(deserialize_with = "values::count")]
    pub metric_series: usize,
    #[serde(deserialize_with = "values::time")]
    pub remote_duration: Duration,
    #[serde(deserialize_with = "values::cpus")]
    pub cpu: Option<f64>,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            memory: None,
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
            streams: 256,
            sample_rate: 1_000_000,
            locked_memory: ByteSize::gib(1),
            descriptors: 65_536,
            aggregate_memory: ByteSize::gib(1),
            message_size: ByteSize::mib(4),
            request_rate: 500,
            metric_series: 500,
            remote_duration: Duration::from_hours(1),
            cpu: None,
        }
    }
}
