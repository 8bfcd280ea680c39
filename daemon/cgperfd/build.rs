use std::error::Error;
use std::path::PathBuf;

use prost::Message;

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=proto");
    println!("cargo::rerun-if-changed=../profile/proto");
    let querier = protox::compile(["querier.proto"], ["proto", "../profile/proto"])?;
    std::fs::write(
        PathBuf::from(std::env::var("OUT_DIR")?).join("querier.bin"),
        querier.encode_to_vec(),
    )?;
    tonic_prost_build::configure()
        .build_server(false)
        .build_client(false)
        .extern_path(".google.v1", "::cgperf_profile::export::pprof_messages")
        .compile_fds(querier)?;
    let others = protox::compile(["cri.proto", "otlp.proto", "push.proto"], ["proto"])?;
    Ok(tonic_prost_build::configure().build_server(false).compile_fds(others)?)
}
