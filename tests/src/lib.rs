//! What end-to-end tests and benchmarks stand on: the real binaries, cgroups of their own, and a
//! workload with known answers.

mod assembled;
mod collector;
mod container;
mod faults;
pub mod languages;
pub mod large_host;
mod needs;
mod node;
mod rig;
pub mod runtimes;
mod scratch;
mod setting;
mod spike;
mod workload;

use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, Instant};

pub use assembled::{
    SpeAccess, address_of, branch_recording, branches_in, group_recording, spe_recording,
};
pub use collector::Collector;
pub use container::Container;
pub use faults::{Debuginfod, Frozen, Mount, StallingMount};
pub use needs::{captures, client, has_hardware, has_root, kernel_is_at_least, skip, tool};
pub use node::Node;
pub use rig::{Memory, Rig, sum_where};
pub use scratch::{Pod, Scratch};
pub use setting::Setting;
pub use spike::Spike;
pub use workload::Workload;

/// One of our programs. In a VM they all lie beside the test.
pub fn binary(name: &str) -> PathBuf {
    let test = std::env::current_exe().unwrap();
    let found = test
        .ancestors()
        .skip(1)
        .take(2)
        .map(|directory| directory.join(name))
        .find(|path| path.is_file());
    found
        .or(Some(PathBuf::from(env!("WORKLOADS")).join(name)).filter(|path| path.is_file()))
        .expect("the binaries are not built; test the whole workspace")
}

pub fn repository() -> PathBuf {
    PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("..")
}

/// The shipped config, with its sessions on `cgroup` alone.
pub fn shipped_config(cgroup: &Scratch) -> String {
    include_str!("../../config/cgperfd.yaml").replace("cgroup: /\n", &format!("cgroup: {cgroup}\n"))
}

pub fn words(line: &str) -> Vec<String> {
    shlex::split(line).unwrap()
}

/// Returns the standard output of a command that must succeed.
#[track_caller]
pub fn output_of(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(
        output.status.success(),
        "{command:?}: {}\n{}",
        output.status,
        String::from_utf8_lossy(&output.stderr)
    );
    String::from_utf8_lossy(&output.stdout).into_owned()
}

/// The deadline is only there to end a test that would hang.
#[track_caller]
pub fn eventually<T>(what: &str, mut attempt: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now()
        + Duration::from_secs(
            std::env::var("CGPERF_PATIENCE").map_or(90, |seconds| seconds.parse().unwrap()),
        );
    loop {
        if let Some(value) = attempt() {
            return value;
        }
        assert!(Instant::now() < deadline, "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

#[track_caller]
pub fn assert_within(percent: f64, found: u64, expected: u64) {
    let allowed = expected as f64 * percent / 100.0;
    assert!(
        found.abs_diff(expected) as f64 <= allowed,
        "{found} is not within {percent}% of {expected}"
    );
}

#[track_caller]
pub fn assert_mentions(text: &str, parts: &[&str]) {
    parts.iter().for_each(|part| assert!(text.contains(part), "`{part}` is not in:\n{text}"));
}

/// A count, or an address in hex.
#[track_caller]
pub fn number(json: &serde_json::Value) -> u64 {
    let address = || u64::from_str_radix(json.as_str()?.strip_prefix("0x")?, 16).ok();
    json.as_u64().or_else(address).unwrap_or_else(|| panic!("{json} is not a number"))
}

/// A process that ends with the test, if not before.
pub struct Owned(pub std::process::Child);

impl Owned {
    pub fn spawn(command: &mut Command) -> Self {
        Self(command.spawn().unwrap())
    }

    pub fn signal(&self, signal: rustix::process::Signal) {
        rustix::process::kill_process(rustix::process::Pid::from_child(&self.0), signal).unwrap();
    }

    /// Reads its piped output to the end, and returns that with its exit status.
    pub fn finish(mut self) -> (String, Option<i32>) {
        let text = self.0.stdout.take().map(|pipe| std::io::read_to_string(pipe).unwrap());
        (text.unwrap_or_default(), self.0.wait().unwrap().code())
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
