//! The profiling daemon. Data flows through its modules in this order:
//!
//! ```text
//! plan -> source (or recording) -> collect -> digest -> stream, recording, journal -> query, push
//! ```
//!
//! `session` ties them together, with `tracker` following the host's processes on the side and
//! `discovery` its containers. Requests come through `serve` and `access`, to `api`, `grafana`,
//! `web` or `metrics`.

mod access;
mod api;
mod collect;
pub mod config;
mod digest;
mod discovery;
mod foreign;
mod grafana;
mod journal;
mod metrics;
pub mod plan;
mod push;
mod query;
mod recording;
pub mod refusal;
#[doc(hidden)]
pub mod rehearsal;
pub mod serve;
mod session;
pub mod shape;
mod source;
mod state;
mod stream;
mod tracker;
mod web;
