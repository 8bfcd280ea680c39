//! The profiling daemon. Data flows through its modules in this order:
//!
//! ```text
//! plan -> source (or recording) -> collect -> digest -> stream, recording, journal -> query, push
//! ```
//!
//! `session` ties them together, with `tracker` following the host's processes on the side and
//! `discovery` its containers. Requests come through `serve` and `access`, to `api`, `grafana`,
//! `web` or `metrics`.

pub mod app;
mod auth;
mod collect;
pub mod config;
mod digest;
mod discovery;
mod disk;
pub mod error;
mod foreign;
mod grpc;
mod http;
pub mod plan;
mod push;
mod query;
#[doc(hidden)]
pub mod rehearsal;
pub mod schema;
mod session;
mod sessions;
mod sinks;
mod source;
mod tls;
mod tracker;
