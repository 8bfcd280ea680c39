//! cgperf beside perf, on the same workloads in the same run. Arguments choose among the parts.

mod attaching;
mod importing;
mod sampling;

use std::process::{Command, Stdio};
use std::time::Duration;

use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;

const RUNS: usize = 5;

fn median(mut measure: impl FnMut() -> f64) -> f64 {
    let mut runs: Vec<_> = (0..RUNS).map(|_| measure()).collect();
    runs.sort_by(f64::total_cmp);
    runs[RUNS / 2]
}

/// The CPU time of the children that are waited for during `action`.
fn cpu_of_children(action: impl FnOnce()) -> Duration {
    let so_far = || {
        getrusage(UsageWho::RUSAGE_CHILDREN)
            .map(|usage| (usage.user_time() + usage.system_time()).num_microseconds())
            .unwrap()
    };
    let before = so_far();
    action();
    Duration::from_micros((so_far() - before) as u64)
}

fn quietly(command: &mut Command) {
    assert!(
        command
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .status()
            .unwrap()
            .success(),
        "{command:?}"
    );
}

fn perf(rig: &cgperf_tests::Rig, line: &str) -> Command {
    let mut perf = Command::new("perf");
    perf.args(cgperf_tests::words(line))
        .current_dir(rig.file(""))
        .env("PERF_BUILDID_DIR", rig.file("ids"));
    perf
}

fn compare(what: &str, unit: &str, ours: f64, (peer, theirs): (&str, f64)) {
    println!("{what}: {ours:.3} {unit}; {peer}: {theirs:.3}; ratio {:.3}", ours / theirs);
}

fn main() {
    let parts: [(&str, fn()); 8] = [
        ("spe", importing::spe),
        ("idle", sampling::idle),
        ("storm", sampling::storm),
        ("filter", sampling::filter),
        ("import", importing::branches),
        ("attach", attaching::attach),
        ("forks", attaching::forks),
        ("switches", attaching::switches),
    ];
    let chosen: Vec<_> = std::env::args().skip(1).filter(|word| !word.starts_with('-')).collect();
    if cgperf_tests::has_root() && cgperf_tests::tool("perf").is_some() {
        parts
            .iter()
            .filter(|(name, _)| chosen.is_empty() || chosen.iter().any(|word| word == name))
            .for_each(|(_, part)| part());
    }
}
