//! What a test needs, and what happens without it.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;

/// Goes past the test runner's capture, so that a skip is seen.
fn announce(reason: &str) {
    let _ = writeln!(
        std::io::stderr(),
        "SKIPPED {}: {reason}",
        std::thread::current().name().unwrap_or_default()
    );
}

/// In CI this fails instead.
pub fn skip<T>(reason: &str) -> Option<T> {
    assert!(std::env::var_os("CI").is_none(), "CI may not skip a test: {reason}");
    announce(reason);
    None
}

/// CI allows this skip, and that for want of recordings.
pub fn has_hardware(present: bool, what: &str) -> bool {
    if !present {
        announce(&format!("it needs PMU hardware with {what}"));
    }
    present
}

pub fn has_root() -> bool {
    rustix::process::geteuid().is_root() || skip::<()>("it needs root; use tests/run").is_some()
}

pub fn tool(name: &str) -> Option<Command> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let found = std::env::split_paths(&path)
        .map(|directory| directory.join(name))
        .find(|program| program.is_file());
    found.map(Command::new).or_else(|| skip(&format!("it needs `{name}` on the PATH")))
}

/// Recordings from real hardware, each with perf's answers. They are not part of the repository.
pub fn captures() -> Option<PathBuf> {
    let beside = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../shared/captures");
    let directory = std::env::var_os("CGPERF_CAPTURES").map_or(beside, PathBuf::from);
    if !directory.is_dir() {
        announce("it needs the recordings; set CGPERF_CAPTURES");
        return None;
    }
    Some(directory)
}

pub fn kernel_is_at_least(major: u32, minor: u32) -> bool {
    let release = rustix::system::uname().release().to_string_lossy().into_owned();
    let parts: Vec<u32> =
        release.split(['.', '-']).take(2).map(|part| part.parse().unwrap()).collect();
    parts >= vec![major, minor]
}

/// A script in `tests/clients`, to be run by Node or Python with the packages that it needs.
pub fn client(script: &str) -> Option<Command> {
    let (repository, is_python) = (crate::repository(), script.ends_with(".py"));
    let needed = repository.join(if is_python {
        "target/venv/bin/python"
    } else {
        "tests/clients/node_modules"
    });
    if !needed.exists() {
        return skip("it needs the clients' packages; run tests/install-tools");
    }
    let mut command = if is_python { Command::new(needed) } else { tool("node")? };
    command.arg(repository.join("tests/clients").join(script));
    Some(command)
}
