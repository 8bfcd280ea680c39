//! The part of the container runtime interface that names containers, generated from `proto/cri.proto`.

#![allow(clippy::enum_variant_names)]

tonic::include_proto!("runtime.v1");
