//! The `cgperf.v1` gRPC API, generated from the `.proto` files beside this crate.

mod accounting;
pub mod text;

tonic::include_proto!("cgperf.v1");

/// For gRPC reflection.
pub const DESCRIPTORS: &[u8] = tonic::include_file_descriptor_set!("descriptors");

pub const DEFAULT_SOCKET: &str = "/run/cgperf/cgperf.sock";
