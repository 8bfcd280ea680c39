//! Other projects' messages, generated from `proto/` in this crate.

#![allow(clippy::enum_variant_names)]

pub mod cri {
    tonic::include_proto!("runtime.v1");
}

pub mod otlp {
    tonic::include_proto!("otlp");
}

pub mod push {
    tonic::include_proto!("push.v1");
}

pub mod querier {
    pub mod v1 {
        tonic::include_proto!("querier.v1");
    }

    pub const DESCRIPTORS: &[u8] = tonic::include_file_descriptor_set!("querier");
}
