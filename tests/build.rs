use std::path::Path;

fn main() {
    println!("cargo::rerun-if-changed=workload");
    let program = Path::new(&std::env::var("OUT_DIR").unwrap()).join("workload");
    let mut compile = cc::Build::new().get_compiler().to_command();
    // Unoptimised, so that each function keeps its frame and its loop.
    compile.args([
        "-O0",
        "-g",
        "-fno-omit-frame-pointer",
        "-mno-omit-leaf-frame-pointer",
        "-pthread",
        "-Wl,--build-id",
        "workload/workload.c",
        "-o",
    ]);
    assert!(compile.arg(&program).status().unwrap().success(), "the workload does not compile");
    println!("cargo::rustc-env=WORKLOAD={}", program.display());
}
