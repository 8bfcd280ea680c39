use std::path::Path;

/// Unoptimised, so that each function keeps its frame and its loop.
const PLAIN: &str = "-O0 -fno-omit-frame-pointer -mno-omit-leaf-frame-pointer";
const AS_DISTRIBUTED: &str = "-O2 -fomit-frame-pointer";

fn main() {
    println!("cargo::rerun-if-changed=workload");
    let directory = std::env::var("OUT_DIR").unwrap();
    let distributed =
        ["stacks", "waiting", "keeping", "service"].map(|name| (name, AS_DISTRIBUTED));
    for (name, flags) in distributed.into_iter().chain([("workload", PLAIN), ("calls", PLAIN)]) {
        let mut compile = cc::Build::new().get_compiler().to_command();
        compile.args(flags.split(' ')).args([
            "-g",
            "-pthread",
            "-Wl,--build-id",
            &format!("workload/{name}.c"),
            "-o",
        ]);
        assert!(
            compile.arg(Path::new(&directory).join(name)).status().unwrap().success(),
            "{name}.c does not compile"
        );
    }
    println!("cargo::rustc-env=WORKLOADS={directory}");
}
