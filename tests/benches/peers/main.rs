//! cgperf beside perf, on the same workloads in the same run. Arguments choose among the parts.

mod always_on;
mod attaching;
mod fortnight;
mod host;
mod importing;
mod languages;
mod many_rings;
mod sampling;
mod scaling;
mod unwinding;
mod waiting;

use std::process::{Command, Stdio};
use std::time::Duration;

use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;

const RUNS: usize = 3;

/// The median, and a text of it with its range.
fn summarize(mut runs: Vec<f64>) -> (f64, String) {
    runs.sort_by(f64::total_cmp);
    (
        runs[runs.len() / 2],
        format!("{:.3} ({:.3}-{:.3})", runs[runs.len() / 2], runs[0], runs[runs.len() - 1]),
    )
}

fn median(mut measure: impl FnMut() -> f64) -> f64 {
    summarize((0..RUNS).map(|_| measure()).collect()).0
}

/// Runs the cases in turn, and prints each with its ratio to the first.
fn series<T: std::fmt::Debug>(what: &str, cases: &[T], mut measure: impl FnMut(&T) -> f64) {
    let mut runs = vec![Vec::new(); cases.len()];
    (0..RUNS).for_each(|_| {
        cases.iter().zip(&mut runs).for_each(|(case, runs)| runs.push(measure(case)))
    });
    let all: Vec<_> = runs.into_iter().map(summarize).collect();
    println!("{what}:");
    cases.iter().zip(&all).for_each(|(case, (median, text))| {
        println!("  {case:?}: {text}; ratio {:.3}", median / all[0].0)
    });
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

fn quietly(command: &mut Command) -> bool {
    command
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .status()
        .unwrap()
        .success()
}

/// The system's perf, and the one in `NEWER_PERF`.
#[derive(Clone)]
struct Perf(String);

impl Perf {
    fn all() -> Vec<Self> {
        ["perf".to_owned()].into_iter().chain(std::env::var("NEWER_PERF")).map(Self).collect()
    }

    fn name(&self) -> String {
        cgperf_tests::output_of(Command::new(&self.0).arg("--version"))
            .trim()
            .replace(" version", "")
    }

    fn command(&self, rig: &cgperf_tests::Rig, line: &str) -> Command {
        let mut perf = Command::new(&self.0);
        perf.args(cgperf_tests::words(line))
            .current_dir(rig.file(""))
            .env("PERF_BUILDID_DIR", rig.file("ids"))
            .env("DEBUGINFOD_URLS", "");
        perf
    }

    /// `None` if it fails, as an older perf does on a newer file.
    fn cpu_for(&self, rig: &cgperf_tests::Rig, line: &str) -> Option<Duration> {
        let mut succeeded = false;
        let time = cpu_of_children(|| succeeded = quietly(&mut self.command(rig, line)));
        succeeded.then_some(time)
    }

    fn samples_in(&self, rig: &cgperf_tests::Rig) -> f64 {
        let stats = cgperf_tests::output_of(&mut self.command(rig, "report --stats"));
        stats
            .split_once("SAMPLE events:")
            .unwrap()
            .1
            .split_whitespace()
            .next()
            .unwrap()
            .parse()
            .unwrap()
    }

    /// Records a cgroup during `action`, which is not perf's child, and returns perf's own CPU.
    fn record(
        &self,
        rig: &cgperf_tests::Rig,
        cgroup: &cgperf_tests::Scratch,
        options: &str,
        action: impl FnOnce(),
    ) -> Duration {
        let _ = ["ready", "perf.data"].map(|name| std::fs::remove_file(rig.file(name)));
        let line = format!(
            "record -q -N -B -o perf.data -a {options} -G {} -- sh -c 'touch ready; cat'",
            &cgroup.path[1..]
        );
        let mut recorder =
            cgperf_tests::Owned::spawn(self.command(rig, &line).stdin(Stdio::piped()));
        cgperf_tests::eventually("perf to record", || rig.file("ready").exists().then_some(()));
        action();
        drop(recorder.0.stdin.take());
        cpu_of_children(|| drop(recorder.finish()))
    }
}

/// Runs ours and each perf in turn, and prints the medians, the ranges and the ratio to the lower peer.
fn race(
    what: &str,
    unit: &str,
    mut ours: impl FnMut() -> f64,
    mut theirs: impl FnMut(&Perf) -> Option<f64>,
) {
    let perfs = Perf::all();
    let mut runs = vec![Vec::new(); 1 + perfs.len()];
    for _ in 0..RUNS {
        runs[0].push(ours());
        perfs.iter().zip(&mut runs[1..]).for_each(|(perf, runs)| runs.extend(theirs(perf)));
    }
    let names = ["cgperf".to_owned()].into_iter().chain(perfs.iter().map(Perf::name));
    let all: Vec<_> = names
        .zip(runs)
        .filter(|(_, runs)| runs.len() == RUNS)
        .map(|(name, runs)| (name, summarize(runs)))
        .collect();
    let texts: Vec<_> = all.iter().map(|(name, (_, text))| format!("{name} {text}")).collect();
    let best = all[1..].iter().map(|(_, (median, _))| *median).fold(f64::NAN, f64::min);
    println!("{what}, {unit}: {}; ratio {:.3}", texts.join("; "), all[0].1.0 / best);
}

fn compare(what: &str, unit: &str, ours: f64, (peer, theirs): (&str, f64)) {
    println!("{what}: {ours:.3} {unit}; {peer}: {theirs:.3}; ratio {:.3}", ours / theirs);
}

fn main() {
    let parts: &[(&str, fn())] = &[
        ("host", host::cost),
        ("idle-cgroups", host::idle_cgroups),
        ("execs", host::execs_elsewhere),
        ("small", host::small_session),
        ("dwarf", unwinding::cost),
        ("runtimes", unwinding::runtimes),
        ("spe", importing::spe),
        ("idle", sampling::idle),
        ("storm", sampling::storm),
        ("filter", sampling::filter),
        ("rejected", sampling::rejected),
        ("import", importing::branches),
        ("attach", attaching::attach),
        ("forks", attaching::forks),
        ("switches", attaching::switches),
        ("rate", sampling::highest_rate),
        ("slowdown", sampling::slowdown),
        ("always-on", always_on::cost),
        ("languages", languages::cost),
        ("faults", languages::faults),
        ("crossings", always_on::crossings),
        ("waits", waiting::accuracy),
        ("dumps", waiting::dumps),
        ("retained", waiting::retained),
        ("census", waiting::cost),
        ("pipe", waiting::round_trips),
        ("history", always_on::history),
        ("fortnight", fortnight::run),
        ("floor", scaling::floor),
        ("rings", scaling::rings),
        ("large-host", scaling::large_host),
        ("growth", scaling::growth),
    ];
    let chosen: Vec<_> = std::env::args().skip(1).filter(|word| !word.starts_with('-')).collect();
    if chosen == ["stage-host"] {
        host::stage();
    } else if cgperf_tests::has_root() && cgperf_tests::tool("perf").is_some() {
        parts
            .iter()
            .filter(|(name, _)| chosen.is_empty() || chosen.iter().any(|word| word == name))
            .for_each(|(_, part)| part());
    }
}
