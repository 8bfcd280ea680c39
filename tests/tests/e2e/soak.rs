//! Everything at once, for `SOAK_SECONDS`. `tests/soak` runs it.

use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use cgperf_tests::{
    Debuginfod, Memory, Mount, Owned, Pod, Rig, Scratch, StallingMount, Workload, binary,
    eventually, number,
};
use fastrand::Rng;
use rustix::process::Signal;
use serde_json::Value;

use crate::{list, outcome, sleep_ms, total};

const PHASES: u64 = 4;
const MEMORY_LIMIT: u64 = 192 << 20;
const MIB: f64 = (1 << 20) as f64;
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
    mount: &'a StallingMount,
    debuginfod: &'a Debuginfod,
    memory: std::sync::Mutex<Vec<Memory>>,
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

    /// A container of one of two images, on an overlay of its own.
    fn container(&self, random: &mut Rng) {
        let (cgroup, layers) = (
            self.top.child(&format!("docker-{:064x}.scope", random.u64(..))),
            tempfile::tempdir().unwrap(),
        );
        let lower = [self.rig.file("image"), layers.path().to_owned()]
            .map(|it| it.display().to_string())
            .join(":");
        let root = Mount::new(&format!("-t overlay -o lowerdir={lower} overlay"));
        let line = match random.bool() {
            true => "./workload faults=500 compute=50",
            false => "./node -e 'for (let i = 0; i < 3e6; i++) String(i)'",
        };
        cgperf_tests::output_of(cgroup.shell(line).current_dir(root.path()));
        sleep_ms(random.u64(..500));
    }

    fn stall(&self, random: &mut Rng) {
        let steps = format!("join={} faults=500 compute=50", self.top.processes().display());
        if random.bool() {
            let _stall = self.mount.stall();
            Workload::of(&self.mount.program(&random.u32(..).to_string()), &steps).finish();
            sleep_ms(random.u64(..4000));
        } else {
            let _gate = self.debuginfod.gate.write();
            self.rig.shell(&format!(
                "cc -s -pthread -Wl,--build-id=0x{:040x} $W/workload.c -o stripped",
                random.u64(..)
            ));
            Workload::of(&self.rig.file("stripped"), &steps).finish();
            sleep_ms(random.u64(..4000));
        }
    }

    fn cancel_queries(&self, random: &mut Rng) {
        let reports =
            [(); 4].map(|()| self.rig.spawn("report always-on --by service_name,stack --since 1d"));
        sleep_ms(random.u64(..100));
        drop(reports);
        sleep_ms(1000);
    }

    fn watch_memory(&self, _: &mut Rng) {
        let bytes = self.rig.scrape_memory();
        self.memory.lock().unwrap().push(bytes);
        sleep_ms(200);
    }

    fn session(&self, random: &mut Rng) {
        let (name, options) = (format!("s{}", random.u32(..)), random.choice(SESSIONS).unwrap());
        let (status, said) =
            outcome(&mut self.rig.perfctl(&format!("start {} --name {name} {options}", self.top)));
        if status != 0 {
            return assert!(
                said.contains("No space left") || said.contains("limits.memory"),
                "{said}"
            );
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
            self.rig.json(&format!("report {name} --by event --idle")),
        );
        let count = |key: &str| number(&session["accounting"][key]);
        assert_eq!((&session["state"], count("malformed")), (&"stopped".into(), 0), "{session}");
        // A session that is short of memory is reported from its history, whose disk may be full.
        let missing = count("samples") - total(&report, "/samples");
        assert!([0, count("history_dropped")].contains(&missing), "{missing} of {session}");
        if options.contains("-c 1") {
            let counted = session["accounting"]["counted"]
                .as_object()
                .unwrap()
                .values()
                .map(number)
                .sum::<u64>();
            let explained: u64 =
                ["samples", "lost", "filtered", "undecided"].map(count).iter().sum();
            // The kernel counts a software event before it samples it, and the stop can come in between.
            let cpus = cgperf_kernel::present_cpus().len() as u64;
            assert!((explained..=explained + cpus).contains(&counted), "{session}");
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
        let began = Instant::now();
        let steps = [
            Self::churn,
            Self::container,
            Self::stall,
            Self::session,
            Self::session,
            Self::operate,
            Self::cancel_queries,
            Self::watch_memory,
        ];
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
    let Some(mount) = StallingMount::start() else { return };
    let debuginfod = Debuginfod::serving(&binary("workload"));
    let config = format!(
        "sessions: {{always-on: {{cgroup: {top}, events: 'cpu-clock:I', symbols_only: true, history: true}}}}
discovery: {{log_dir: logs}}
limits: {{spool: 4 MiB, memory: {MEMORY_LIMIT}}}
debuginfod_urls: ['{}']
push: {{dead: {{protocol: pyroscope, url: 'http://{}'}}}}",
        debuginfod.url,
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
    rig.shell(&format!(
        "mkdir image; cp {} $(command -v node) image",
        binary("workload").display()
    ));
    rig.run("show always-on");
    let descriptors = rig.descriptors();
    let soak = Soak {
        rig: &rig,
        top: &top,
        config: &config,
        mount: &mount,
        debuginfod: &debuginfod,
        memory: Default::default(),
    };
    for phase in 0..PHASES {
        soak.run(phase, Duration::from_secs(seconds / PHASES));
        let scrapes = std::mem::take(&mut *soak.memory.lock().unwrap());
        let most = scrapes.iter().map(|it| it.actual).fold(0.0, f64::max);
        let median_percent = |explained: fn(&Memory) -> f64| {
            let mut percents: Vec<_> =
                scrapes.iter().map(|it| 100.0 * explained(it) / it.actual).collect();
            percents.sort_by(f64::total_cmp);
            percents[percents.len() / 2]
        };
        let (by_uses, with_slack) =
            (median_percent(|it| it.in_uses), median_percent(|it| it.in_uses + it.slack));
        sleep_ms(3000);
        let rest = rig.scrape_memory();
        eprintln!(
            "after {} s: at most {:.0} MiB; uses explain {by_uses:.0}%, and {with_slack:.0}% with the heap's slack; at rest {:.0} + {:.0} of {:.0} MiB; {} descriptors",
            (phase + 1) * seconds / PHASES,
            most / MIB,
            rest.in_uses / MIB,
            rest.slack / MIB,
            rest.actual / MIB,
            rig.descriptors()
        );
        assert!(most <= MEMORY_LIMIT as f64 && rig.peak_resident_bytes() <= MEMORY_LIMIT);
        // A leak would be memory that no metric explains.
        assert!(with_slack >= 80.0 && rest.in_uses + rest.slack >= 0.8 * rest.actual);
        assert!(rest.slack <= MEMORY_LIMIT as f64 / 6.0);
    }
    // Those of the disk's thread, the history's file and the push come later.
    rig.await_descriptors(descriptors + 10);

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
