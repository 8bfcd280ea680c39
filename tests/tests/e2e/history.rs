//! Sums on disk.

use std::collections::BTreeMap;
use std::process::Command;

use cgperf_tests::{
    Rig, Scratch, Workload, assert_mentions, binary, eventually, has_root, number, sum_where,
};
use rustix::process::Signal;

use crate::{always_on, lines_of, list, sleep_ms, start_in, total, touches, unix_ms};

const WINDOW_MS: u64 = 10_000;

fn await_next_window() -> u64 {
    let start = unix_ms().next_multiple_of(WINDOW_MS);
    sleep_ms(start - unix_ms() + 300);
    start
}

#[test]
fn ranges_have_what_was_streamed_across_windows_and_a_restart() {
    let Some(mut rig) = Rig::start() else { return };
    let cgroup = Scratch::create();
    assert!(rig.reload(&always_on(&cgroup)));
    let readers = [
        rig.subscribe("always-on", "", 1),
        rig.spawn("stream always-on --aggregates --json -I 1h"),
    ];
    let readers = readers.map(|reader| std::thread::spawn(|| lines_of(&reader.finish().0)));
    sleep_ms(500);
    Workload::run(&cgroup, "faults=3000");
    let boundary = await_next_window();
    Workload::run(&cgroup, "faults=500 compute=1");
    assert_eq!(touches(&rig, &cgroup.path), 3500);
    rig.restart(Signal::TERM);

    let [samples, intervals] = readers.map(|reader| reader.join().unwrap());
    assert_eq!(total(&rig.json("report always-on --since 5m"), "/samples"), samples.len() as u64);
    assert_eq!(
        intervals.iter().map(|interval| total(interval, "/samples")).sum::<u64>(),
        samples.len() as u64
    );
    let absolute = rig.shell(&format!("date -u -d @{} +%FT%TZ", boundary / 1000));
    assert_eq!(
        [format!("--until {boundary}"), format!("--since {absolute}")]
            .map(|range| touches(&rig, &format!("always-on {range}"))),
        [3000, 500]
    );
    assert_eq!(touches(&rig, "always-on --until '1h ago'"), 0);
    assert_mentions(
        &rig.refusal("report always-on --by tid"),
        &["history keeps only", "perfctl top"],
    );
    assert_mentions(&rig.refusal(&format!("report {cgroup}x")), &["no cgroup"]);

    let diff = rig.json(&format!("diff always-on@..{boundary} @{boundary}"));
    let row = list(&diff["rows"]).iter().find(|row| row["function"] == "touch").unwrap();
    assert_eq!([&row["before"]["samples"], &row["after"]["samples"]], [3000, 500]);
    assert_eq!(row["after"]["share"], 500.0 / number(&diff["after"]["samples"]) as f64);
}

#[test]
fn a_comparison_is_of_shares_with_ratios_and_has_a_flame_graph() {
    let Some(rig) = Rig::start() else { return };
    let cgroup = Scratch::create();
    for (name, steps) in [("a", "compute=200"), ("b", "compute=100 faults=100000")] {
        rig.run(&format!("start {cgroup} --name {name} --preset faults -F 999"));
        Workload::run(&cgroup, steps);
        rig.run(&format!("stop {name}"));
    }
    let rows = rig.json("diff a b")["rows"].take();
    assert_eq!(rows[0]["function"], "only_computes");
    assert!(
        rows[0]["change"].as_f64().unwrap() < -0.1
            && rows[0]["before"]["ratios"]["faults_per_cpu_second"].is_number(),
        "{}",
        rows[0]
    );
    assert_mentions(
        &rig.run("diff a b"),
        &["faults_per_cpu_second B", "a second in A", "a second  "],
    );
    rig.run("diff a b -o change.svg");
    let svg = rig.shell("grep -o 'only_computes ([^)]*)' change.svg");
    assert!(svg.contains("; -"), "{svg}");
}

fn windows_of(report: &serde_json::Value) -> BTreeMap<u64, u64> {
    let window = |row: &serde_json::Value| (number(&row["time"]), number(&row["samples"]));
    list(&report["rows"]).iter().map(window).collect()
}

#[test]
fn fifty_kills_leave_every_closed_window() {
    let Some(mut rig) = Rig::start() else { return };
    let (cgroup, mut random, mut closed) =
        (Scratch::create(), fastrand::Rng::with_seed(8), BTreeMap::new());
    assert!(rig.reload(&always_on(&cgroup)));
    let _busy = start_in(&rig, &cgroup, "while :; do sleep 0.01; done");
    for kills in 0.. {
        let report = rig.json("report always-on --by time");
        let windows = windows_of(&report);
        assert!(
            closed.iter().all(|(time, samples)| windows.get(time) == Some(samples)),
            "{closed:?} is not in {report}"
        );
        // A restart that spans a window's end closes nothing, so it can take more than fifty.
        if kills >= 50 && closed.len() >= 2 {
            break;
        }
        assert!(kills < 300, "no window closes");

        let to_boundary = WINDOW_MS - unix_ms() % WINDOW_MS;
        match (to_boundary < 1500, unix_ms() / WINDOW_MS % 2) {
            // By turns while a window is being written, and just after.
            (true, 0) => sleep_ms(to_boundary + random.u64(..8)),
            (true, _) => {
                sleep_ms(to_boundary + 200);
                let mut windows = windows_of(&rig.json("report always-on --by time"));
                windows.pop_last();
                closed.extend(windows);
            }
            _ => sleep_ms(random.u64(..500)),
        }
        rig.restart(Signal::KILL);
    }
}

#[test]
fn a_damaged_file_costs_only_itself_and_is_named() {
    let Some(rig) = Rig::start() else { return };
    let cgroup = Scratch::create();
    // Once its minute is over, a rollup would have the first session's samples too.
    let to_minute = 60_000 - unix_ms() % 60_000;
    sleep_ms(if to_minute < 20_000 { to_minute } else { 0 });
    for faults in [100, 2000] {
        rig.run(&format!("start {cgroup} --name s -e page-faults -c 1 --history"));
        Workload::run(&cgroup, &format!("faults={faults}"));
        rig.run("rm s");
    }
    assert_eq!(touches(&rig, "s"), 2100);
    let first = rig.shell("cd state/history/s; set -- *; printf rot | dd of=$1 bs=1 seek=40 conv=notrunc 2>/dev/null; printf $1");
    assert_eq!(touches(&rig, "s"), 2000);
    assert_mentions(&rig.run("report s"), &[&first, "damaged"]);
}

#[test]
fn a_full_disk_stops_history_and_not_profiling() {
    if !has_root() {
        return;
    }
    let mut daemon = Command::new("unshare");
    daemon
        .args([
            "-m",
            "sh",
            "-ec",
            "mkdir state; mount -t tmpfs -o size=64k none state; exec \"$0\" \"$@\"",
        ])
        .arg(binary("cgperfd"));
    let (rig, cgroup) = (Rig::launch(daemon, ""), Scratch::create());
    let filler = format!("/proc/{}/root{}", rig.daemon.0.id(), rig.file("state/filler").display());
    assert!(std::fs::write(&filler, [0; 1 << 17]).is_err());
    rig.run(&format!("start {cgroup} --name s -e page-faults -c 1 --history"));
    Workload::run(&cgroup, "faults=1000");
    eventually("the window to be dropped", || {
        (number(&rig.accounting("s")["history_dropped"]) >= 1000).then_some(())
    });
    assert_mentions(&rig.run("show s"), &["running", "No space left"]);

    std::fs::remove_file(filler).unwrap();
    Workload::run(&cgroup, "faults=300");
    rig.run("stop s");
    let stored = rig.json("report s --since 5m");
    assert_eq!(
        (touches(&rig, "s"), sum_where(&stored, "function", "touch", "/samples")),
        (1300, 300)
    );
    assert_eq!(
        total(&stored, "/samples") + number(&stored["accounting"]["history_dropped"]),
        number(&rig.accounting("s")["samples"])
    );
}
