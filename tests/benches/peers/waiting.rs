//! How right waits and retained memory come out, and what the census costs.

use std::time::Duration;

use cgperf_tests::languages::Language;
use cgperf_tests::{Rig, Scratch, Workload, binary, number, output_of, shipped_config, sum_where};

use crate::always_on::{WINDOW, cpus, load};
use crate::{compare, series, summarize};

type Start = fn(&str) -> Option<Rig>;

const DAEMONS: [(&str, Start); 2] =
    [("with BPF", Rig::with_config), ("from /proc", Rig::without_bpf)];
const THREADS_FOR_EACH_CPU: usize = 100;
const MIB: f64 = (1 << 20) as f64;

pub fn accuracy() {
    let cgroup = Scratch::create();
    // Both at once would each see the other's census.
    for (how, start) in DAEMONS {
        let workload = Workload::named(&cgroup, "waiting", "timed 60");
        let rig = start(&shipped_config(&cgroup)).unwrap();
        let mut workload = workload.resume();
        let truth: Vec<f64> = workload.line().split(' ').map(|ns| ns.parse().unwrap()).collect();
        let report = rig.json("stop waits");
        let elapsed = number(&report["elapsed_ns"]) as f64;
        let report = rig.json("report waits --since 1h");
        for (function, truth) in
            [("briefly", truth[0]), ("at_length", truth[1]), ("in_sleep", elapsed)]
        {
            let found = sum_where(&report, "function", function, "/values/wait") as f64;
            compare(&format!("{how}, {function}"), "s", found / 1e9, ("the truth", truth / 1e9));
        }
    }
}

pub fn dumps() {
    for (how, start) in DAEMONS {
        let (rig, cgroup) = (start("").unwrap(), Scratch::create());
        let mut lines = vec![format!("{} kinds", binary("waiting").display())];
        lines.extend(
            Language::ALL.iter().flat_map(|it| it.installed()).map(|it| it.prepare(&rig, "pooled")),
        );
        let start = |line: &String| {
            Workload::spawn(cgroup.shell(&format!("exec {line}")).current_dir(rig.file("")))
        };
        let _all: Vec<_> = lines.iter().map(|line| start(line).paused()).collect();
        let dump = rig.json(&format!("threads {cgroup}"));
        let roots = dump["threads"]
            .as_array()
            .unwrap()
            .iter()
            .map(|it| it["stack"].as_array().unwrap().last().unwrap());
        let roots: Vec<_> = roots.map(|frame| frame["function"].as_str().unwrap()).collect();
        let whole = roots.iter().filter(|name| !name.starts_with('[')).count();
        compare(
            &format!("{how}, whole stacks in a dump"),
            "threads",
            whole as f64,
            ("all", roots.len() as f64),
        );
    }
}

pub fn retained() {
    let rig = Rig::start().unwrap();
    for layout in ["apart", "reused", "small"] {
        let cgroup = Scratch::create();
        let workload = Workload::named(&cgroup, "keeping", &format!("{layout} 20000"));
        rig.run(&format!("start {cgroup} --name {layout} --preset growth"));
        let _workload = workload.resume().paused();
        let report = rig.json(&format!("report {layout}"));
        let [kept, churned] = ["keep", "churn"]
            .map(|it| sum_where(&report, "function", it, "/values/retained") as f64 / MIB);
        let touched =
            number(&report["accounting"]["counted"]["minor-faults"]) as f64 * 4096.0 / MIB;
        compare(&format!("{layout}, kept"), "MiB", kept, ("the truth", 64.0));
        compare(
            &format!("{layout}, blamed on churn"),
            "MiB",
            churned,
            ("all that was touched", touched),
        );
    }
}

/// A tenth of the threads wake all the time, and the others sleep.
pub fn cost() {
    let cgroup = Scratch::create();
    let _busy = load(&cgroup);
    let _asleep = Workload::named(
        &cgroup,
        "waiting",
        &format!("crowd {}", cpus() * THREADS_FOR_EACH_CPU * 9 / 10),
    );
    let service = || {
        Workload::spawn(std::process::Command::new(binary("service")).arg(cgroup.processes()))
            .paused()
    };
    let _awake: Vec<_> = (0..cpus() * THREADS_FOR_EACH_CPU / 10 / 5).map(|_| service()).collect();
    let whole = shipped_config(&cgroup);
    let without_waits = whole.split_once("  waits:").unwrap().0;
    let cases = ["without waits", "the whole shipped config", "the same without BPF"];
    series("with 100 threads for each CPU, % of the machine", &cases, |&case| {
        let start = DAEMONS[usize::from(case == cases[2])].1;
        let rig = start(if case == cases[0] { without_waits } else { &whole }).unwrap();
        std::thread::sleep(Duration::from_secs(12));
        let before = rig.cpu_time();
        std::thread::sleep(WINDOW);
        100.0 * (rig.cpu_time() - before).div_duration_f64(WINDOW) / cpus() as f64
    });
}

/// In pairs, with the daemon's sessions stopped for one of each, since the machine's speed drifts by more than 1%.
pub fn round_trips() {
    let (rig, cgroup) = (Rig::start().unwrap(), Scratch::create());
    let trip = |is_profiled: bool| {
        assert!(rig.reload(&if is_profiled { shipped_config(&cgroup) } else { String::new() }));
        std::thread::sleep(Duration::from_millis(200));
        let line = format!("exec taskset -c 0 {} pipe 100000", binary("waiting").display());
        output_of(&mut cgroup.shell(&line)).trim().parse::<f64>().unwrap()
    };
    let ratios = (0..41).map(|pair| {
        if pair % 2 == 0 { trip(true) / trip(false) } else { trip(false).recip() * trip(true) }
    });
    println!(
        "a pipe round trip in one cgroup, with the shipped config to without: {}",
        summarize(ratios.collect()).1
    );
}
