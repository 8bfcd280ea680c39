//! What the shipped config costs a busy host.

use std::time::Duration;

use cgperf_tests::{Rig, Scratch, Workload, number, shipped_config};

use crate::{Perf, compare, race, series};

/// Any ten seconds have the close of one window.
pub const WINDOW: Duration = Duration::from_secs(10);

pub fn cpus() -> usize {
    std::thread::available_parallelism().unwrap().get()
}

pub fn shipped(cgroup: &Scratch, call_graph: &str) -> Rig {
    let config = shipped_config(cgroup);
    Rig::with_config(
        &config.replace("frequency: 99", &format!("frequency: 99\n    call_graph: {call_graph}")),
    )
    .unwrap()
}

/// Keeps every CPU busy with a distribution's own programs, which have no frame pointers.
pub fn load(cgroup: &Scratch) -> Vec<Workload> {
    let python = "exec python3 -c 'import json, re\nwhile True: sorted(re.findall(r\"\\w+\", json.dumps(json.loads(json.dumps([{str(n): [n / 3] * 9} for n in range(999)])))))'";
    [python, "exec xz >/dev/null </dev/urandom"]
        .iter()
        .cycle()
        .take(cpus())
        .map(|line| Workload::spawn(&mut cgroup.shell(line)))
        .collect()
}

pub fn cost() {
    let (holder, cgroup) = (Rig::start().unwrap(), Scratch::create());
    let _busy = load(&cgroup);
    let share = |time: Duration| 100.0 * time.div_duration_f64(WINDOW) / cpus() as f64;
    for (ours, theirs) in [("auto", "dwarf"), ("fp", "fp")] {
        let (mut memory, mut records) = (0.0_f64, Vec::new());
        let daemon = || {
            let rig = shipped(&cgroup, ours);
            // Symbols are read once in a daemon's life.
            std::thread::sleep(Duration::from_secs(3));
            let before = rig.cpu_time();
            std::thread::sleep(WINDOW);
            let spent = rig.cpu_time() - before;
            let accounting = rig.accounting("always-on");
            assert!(
                number(&accounting["samples"]) > 1000 * cpus() as u64
                    && number(&accounting["source_lost"]) < 20,
                "{accounting}"
            );
            memory = memory.max((rig.peak_resident_bytes() + rig.ring_bytes()) as f64 / 1e6);
            share(spent)
        };
        race(
            &format!("always on with `{ours}` stacks, against record + report"),
            "% of the machine",
            daemon,
            |perf| {
                let record = perf.record(
                    &holder,
                    &cgroup,
                    &format!("-e cpu-clock -F 99 --call-graph {theirs}"),
                    || std::thread::sleep(WINDOW),
                );
                records.push(share(record));
                Some(share(record + perf.cpu_for(&holder, "report --stdio --no-inline")?))
            },
        );
        println!(
            "  record alone {}; the daemon's peak with every ring was {memory:.1} MB",
            crate::summarize(records).1
        );
    }
}

pub fn crossings() {
    let parent = Scratch::create();
    let children: Vec<_> = (0..200).map(|index| parent.child(&index.to_string())).collect();
    series(
        "a pipe round trip across two of 200 cgroups, µs",
        &["unprofiled", "always on"],
        |case| {
            let _rig = (*case == "always on").then(|| shipped(&parent, "auto"));
            let trip = || {
                Workload::run(
                    &children[0],
                    &format!("round-trips={}", children[1].processes().display()),
                )
                .parse::<f64>()
                .unwrap()
                    / 1e3
            };
            crate::median(trip)
        },
    );
}

pub fn history() {
    let (holder, cgroup, perf) = (Rig::start().unwrap(), Scratch::create(), &Perf::all()[0]);
    let (_busy, rig) = (load(&cgroup), shipped(&cgroup, "auto"));
    perf.record(&holder, &cgroup, "-e cpu-clock -F 99 -g", || std::thread::sleep(6 * WINDOW));
    let samples = number(&rig.json("stop always-on")["accounting"]["samples"]) as f64;
    let theirs =
        holder.file("perf.data").metadata().unwrap().len() as f64 / perf.samples_in(&holder);
    compare(
        "a minute of history",
        "bytes a sample",
        rig.metric("cgperf_history_bytes").unwrap() / samples,
        ("perf.data with frame pointers", theirs),
    );
}
