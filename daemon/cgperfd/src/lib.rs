//! The profiling daemon: its threads, sessions and servers. Decoding and summing are in other crates.
//!
//! A module uses only those listed before it here, and `tests/layers.rs` holds that.

// Basics.
pub mod error;

pub mod config;

mod io_pool;

mod tls;

mod disk;

mod budget;

mod backoff;

mod http_client;

// Facts and decisions.
mod procfs;

pub mod plan;

mod discovery;

mod auth;

// Capture.
mod loader;

mod tracker;

mod collect;

mod source;

// Outputs.
mod sinks;

// One session.
mod session;

// All sessions.
mod sessions;

// Reading.
mod query;

// Edges.
mod grpc;

mod push;

mod http;

// Wiring.
pub mod app;
