//! Pyroscope's query messages, generated from `proto/querier.proto`.

#![allow(clippy::enum_variant_names)]

pub mod v1 {
    tonic::include_proto!("querier.v1");
}

pub const DESCRIPTORS: &[u8] = tonic::include_file_descriptor_set!("querier");
