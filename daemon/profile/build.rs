fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    #[cfg(feature = "export")]
    prost_build::compile_fds(protox::compile(["pprof.proto"], ["proto"])?)?;
    Ok(())
}
