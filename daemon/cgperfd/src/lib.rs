//! The profiling daemon. Data flows through its modules in this order:
//!
//! ```text
//! plan -> source (or recording) -> collect -> digest -> stream, recording, serve
//! ```
//!
//! `session` ties them together, with `tracker` following the host's processes on the side.

mod api;
mod collect;
pub mod config;
mod digest;
pub mod plan;
mod recording;
pub mod refusal;
pub mod serve;
mod session;
pub mod shape;
mod source;
mod stream;
mod tracker;
