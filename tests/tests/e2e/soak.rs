//! Everything at once, for `SOAK_SECONDS`. `tests/soak` runs it.

use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use cgperf_tests::{Owned, Pod, Rig, Scratch, Workload, binary, eventually, number};
use fastrand::Rng;
use rustix::process::Signal;
use serde_json::Value;

use crate::{list, outcome, sleep_ms, total};

const PHASES: u64 = 4;
const SESSIONS: [&str; 8] = [
    "-e page-faults -c 1 --attach cgroup",
    "-e page-faults -c 1 --attach cgroup --history",
    "-e page-faults -c 1 --attach cgroup --ring-size 16KiB --call-graph dwarf",
    "-e minor-faults -c 1 --attach cgroup -d --filter 'addr & 0x1000'",
    "-e page-faults -c 1 --attach cgroup --call-graph none --keep-samples",
    "--preset faults",
    "--preset off-cpu",
    "-F 499 --attach shared",
];

struct Soak<'a> {
    rig: &'a Rig,
    top: &'a Scratch,
    config: &'a str,
}

impl Soak<'_> {
    fn churn(&self, random: &mut Rng) {
        let pod = Pod::create(
            self.top,
            &self.rig.file("logs"),
            ["soak", &format!("pod-{}", random.u32(..)), &format!("app-{}", random.u8(..60))],
        );
        match random.u8(..4) {
            0 => drop(cgperf_tests::output_of(
                &mut pod.container.shell("for n in $(seq 40); do /bin/true & done; wait"),
            )),
            1 => drop(Workload::run(&pod.container, "empty-threads=300")),
            _ => drop(Workload::run(
                &pod.container,
                &format!("faults={} compute=20", random.u32(1..3000)),
            )),
        }
        self.rig.shell("find logs -mindepth 2 -mmin +0.1 -delete");
    }

    fn session(&self, random: &mut Rng) {
        let (name, options) = (format!("s{}", random.u32(..)), random.choice(SESSIONS).unwrap());
        let (status, said) =
            outcome(&mut self.rig.perfctl(&format!("start {} --name {name} {options}", self.top)));
        if status != 0 {
            return assert!(said.contains("No space left"), "{said}");
        }
        let read = |how| {
            Owned::spawn(
                self.rig
                    .perfctl(&format!("stream {name} {how}"))
                    .stdout(Stdio::piped())
                    .stderr(Stdio::null()),
            )
        };
        // Nothing reads their pipes.
        let readers = ["", "--json", "--aggregates -I 50ms"].map(read);
        sleep_ms(random.u64(..1500));
        readers[0].signal(Signal::KILL);
        readers[1].signal(Signal::STOP);
        sleep_ms(random.u64(..1500));
        let (session, report) = (
            self.rig.json(&format!("stop {name}")),
            self.rig.json(&format!("report {name} --by event")),
        );
        let count = |key: &str| number(&session["accounting"][key]);
        assert_eq!(
            (&session["state"], total(&report, "/samples"), count("malformed")),
            (&"stopped".into(), count("samples"), 0),
            "{session}"
        );
        if options.contains("-c 1") {
            let counted = session["accounting"]["counted"]
                .as_object()
                .unwrap()
                .values()
                .map(number)
                .sum::<u64>();
            assert_eq!(
                ["samples", "lost", "filtered", "undecided"].map(count).iter().sum::<u64>(),
                counted,
                "{session}"
            );
        }
        self.rig.run(&format!("rm {name}"));
    }

    fn operate(&self, random: &mut Rng) {
        let filler = format!(
            "/proc/{}/root{}",
            self.rig.daemon.0.id(),
            self.rig.file("state/filler").display()
        );
        match random.u8(..6) {
            0 => assert!(self.rig.reload(&format!(
                "{}\npresets: {{p{}: {{}}}}",
                self.config,
                random.u8(..)
            ))),
            1 => assert!(!self.rig.reload("sessions: [")),
            2 => assert!(std::fs::write(filler, vec![0; 33 << 20]).is_err()),
            3 => drop(std::fs::remove_file(filler)),
            4 => drop(self.rig.run("report always-on --by service_name,function --since 1m")),
            _ => assert_eq!(self.rig.get("/metrics").0, 200),
        }
        sleep_ms(400);
    }

    fn run(&self, seed: u64, time: Duration) {
        let (began, steps) =
            (Instant::now(), [Self::churn, Self::session, Self::session, Self::operate]);
        std::thread::scope(|scope| {
            for (step, mut random) in steps.into_iter().zip((seed * 10..).map(Rng::with_seed)) {
                scope.spawn(move || {
                    while began.elapsed() < time {
                        step(self, &mut random);
                    }
                });
            }
        });
    }
}

#[test]
#[ignore = "takes a minute or more, so only tests/soak runs it"]
fn resources_stay_flat_and_the_accounting_balances() {
    let seconds: u64 = std::env::var("SOAK_SECONDS").unwrap().parse().unwrap();
    let (top, deaf) = (Scratch::create(), std::net::TcpListener::bind("127.0.0.1:0").unwrap());
    let config = format!(
        "sessions: {{always-on: {{cgroup: {top}, events: 'cpu-clock:I', symbols_only: true, history: true}}}}
discovery: {{log_dir: logs}}
limits: {{spool: 4 MiB, stream_buffer: 4 MiB}}
push: {{dead: {{protocol: pyroscope, url: 'http://{}'}}}}",
        deaf.local_addr().unwrap()
    );
    let mut daemon = Command::new("unshare");
    daemon
        .args([
            "-m",
            "sh",
            "-ec",
            "mkdir state; mount -t tmpfs -o size=32m none state; exec \"$0\" \"$@\"",
        ])
        .arg(binary("cgperfd"));
    let rig = Rig::launch(daemon, &config);
    let phase = |phase| {
        Soak { rig: &rig, top: &top, config: &config }
            .run(phase, Duration::from_secs(seconds / PHASES));
        sleep_ms(3000);
        let (megabytes, descriptors) = (rig.resident_bytes() / 1_000_000, rig.descriptors());
        eprintln!(
            "after {} s: {megabytes} MB, {descriptors} descriptors",
            (phase + 1) * seconds / PHASES
        );
        (megabytes, descriptors)
    };
    let phases: Vec<_> = (0..PHASES).map(phase).collect();
    let (megabytes, descriptors) = (phases[0].0.max(phases[1].0), phases[0].1.max(phases[1].1));
    // Caches fill during the first minute, which a short run has not left behind at half time.
    let slack = if seconds < 120 { 40 } else { 10 };
    assert!(phases[phases.len() - 1].0 <= megabytes + megabytes / 4 + slack, "{phases:?}");
    eventually("descriptors to be closed", || {
        (rig.descriptors() <= descriptors + 10).then_some(())
    });

    assert_eq!(list(&rig.json("list")["sessions"]).len(), 1);
    let (session, stored): (Value, _) =
        (rig.json("stop always-on"), rig.json("report always-on --since 1d --by event"));
    assert_eq!(
        total(&stored, "/samples") + number(&session["accounting"]["history_dropped"]),
        number(&session["accounting"]["samples"]),
        "{session}"
    );
    eventually("a push to fail", || {
        rig.metric("cgperf_push_failures_total{target=\"dead\"}").filter(|&failures| failures > 0.0)
    });
}
