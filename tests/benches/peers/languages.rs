//! What it costs to name Python, Java and JavaScript.

use std::time::Duration;

use cgperf_tests::languages::Language;
use cgperf_tests::{Rig, Scratch, Workload, number};

use crate::always_on::{WINDOW, cpus, shipped};
use crate::{Perf, median, race};

/// The time that the daemon's programs have run for. The kernel keeps it while someone asks it to.
fn time_in_bpf(rig: &Rig) -> Duration {
    let files = std::fs::read_dir(format!("/proc/{}/fdinfo", rig.daemon.0.id())).unwrap();
    let of_file = |file: std::fs::DirEntry| {
        let facts = std::fs::read_to_string(file.path()).ok()?;
        facts.lines().find_map(|line| line.strip_prefix("run_time_ns:")?.trim().parse::<u64>().ok())
    };
    Duration::from_nanos(files.flatten().filter_map(of_file).sum())
}

pub fn cost() {
    let (holder, cgroup) = (Rig::start().unwrap(), Scratch::create());
    let _timing = Workload::outside("time-bpf pause").paused();
    let runtimes = Language::ALL.map(|language| language.of_system().unwrap());
    let start = |runtime: &cgperf_tests::languages::Installed| {
        runtime.start_split(&holder, &cgroup, "compute 100000000").resume()
    };
    let _busy: Vec<_> = runtimes.iter().cycle().take(cpus().max(3)).map(start).collect();
    let share = |time: Duration| 100.0 * time.div_duration_f64(WINDOW) / cpus() as f64;
    let (mut memory, mut in_bpf) = (0.0_f64, Vec::new());
    let ours = || {
        let rig = shipped(&cgroup, "auto");
        // Symbols are read once in a daemon's life, and names are written once in a file of the history.
        std::thread::sleep(WINDOW);
        let before = (rig.cpu_time(), time_in_bpf(&rig));
        std::thread::sleep(WINDOW);
        let (daemon, bpf) = (rig.cpu_time() - before.0, time_in_bpf(&rig) - before.1);
        let report = rig.run("report always-on --format folded");
        assert!(
            !bpf.is_zero()
                && ["Split.heavy", "work;heavy;mix", "main;work;heavy "]
                    .iter()
                    .all(|it| report.contains(it))
        );
        memory = memory.max((rig.peak_resident_bytes() + rig.ring_bytes()) as f64 / 1e6);
        in_bpf.push(share(bpf));
        share(daemon + bpf)
    };
    let theirs = |perf: &Perf| {
        let options = "-e cpu-clock -F 99 --call-graph dwarf";
        let record = perf.record(&holder, &cgroup, options, || std::thread::sleep(WINDOW));
        Some(share(record + perf.cpu_for(&holder, "report --stdio --no-inline")?))
    };
    race(
        "always on with three runtimes, daemon and BPF, against record + report",
        "% of the machine",
        ours,
        theirs,
    );
    println!(
        "  BPF alone {}; the daemon's peak with every ring was {memory:.1} MB",
        crate::summarize(in_bpf).1
    );
}

/// Every fault of a program that does little else, against the same with frame pointers.
pub fn faults() {
    for runtime in Language::ALL.map(|language| language.of_system().unwrap()) {
        for stacks in ["fp", "auto"] {
            let (mut copied, mut seconds) = (Vec::new(), Vec::new());
            let each = median(|| {
                let (rig, cgroup) = (Rig::start().unwrap(), Scratch::create());
                let program = runtime.start_split(&rig, &cgroup, "faults 1000");
                let before = rig.cpu_time();
                rig.run(&format!("start {cgroup} --name s -e page-faults --call-graph {stacks}"));
                let began = std::time::Instant::now();
                let _program = program.resume().paused();
                seconds.push(began.elapsed().as_secs_f64());
                let accounting = rig.json("stop s")["accounting"].take();
                let [samples, lost, uncopied] =
                    ["samples", "lost", "uncopied"].map(|it| number(&accounting[it]) as f64);
                copied.push(100.0 * (samples - uncopied) / (samples + lost));
                (rig.cpu_time() - before).as_secs_f64() * 1e6 / samples
            });
            let (copied, seconds) = (crate::summarize(copied).1, crate::summarize(seconds).1);
            println!(
                "{:?}, {stacks}: {each:.2} µs a sample, {copied}% kept as asked, the program {seconds} s",
                runtime.language
            );
        }
    }
}
