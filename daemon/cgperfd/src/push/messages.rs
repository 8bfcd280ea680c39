//! The receivers' messages, generated from `proto/` in this crate.

#![allow(clippy::enum_variant_names)]

pub mod otlp {
    tonic::include_proto!("otlp");
}

pub mod push {
    tonic::include_proto!("push.v1");
}
