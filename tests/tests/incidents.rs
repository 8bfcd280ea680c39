//! Six incidents, which `perfctl why` must tell apart afterwards from the history alone.
//!
//! It is a program of its own, so that no other test is a noisy neighbour.

use std::process::Command;
use std::time::{Duration, UNIX_EPOCH};

use cgperf_tests::{Rig, Scratch, Workload, binary, shipped_config, skip, words};

/// Of health, and then of illness.
const SECONDS: u64 = 30;

struct Service {
    process: Workload,
    /// Where the CPU controller is apart.
    limited: Option<Scratch>,
    cgroup: Scratch,
}

impl Service {
    /// `wrapper` says where and how it is scheduled.
    fn start(top: &Scratch, name: &str, wrapper: &str) -> Self {
        let (cgroup, wrapper) = (top.child(&format!("{name}.service")), words(wrapper));
        let mut command = Command::new(&wrapper[0]);
        command.args(&wrapper[1..]).arg(binary("service")).arg(cgroup.processes());
        Self { process: Workload::spawn(&mut command).paused(), limited: None, cgroup }
    }

    fn limit(&mut self) -> Option<()> {
        self.limited = self.cgroup.for_controller("cpu");
        let controlled = self.limited.as_ref().unwrap_or(&self.cgroup);
        controlled.admit(self.process.pid());
        let write = |file, text| std::fs::write(controlled.directory.join(file), text);
        let written =
            write("cpu.max", "2000 100000").or_else(|_| write("cpu.cfs_quota_us", "2000"));
        written.ok().or_else(|| skip("it needs the cpu controller"))
    }
}

#[test]
fn why_leads_with_the_cause_of_each_incident_and_finds_nothing_in_a_steady_service() {
    let allowed = rustix::thread::sched_getaffinity(None).unwrap();
    let cpus: Vec<_> =
        (0..rustix::thread::CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)).collect();
    let (Some(rig), [calm, .., crowded]) = (Rig::start(), &cpus[..]) else {
        return skip("it needs root and two CPUs").unwrap_or_default();
    };
    let top = Scratch::create();
    let _top_apart = top.allow_quotas_below();
    assert!(rig.reload(&shipped_config(&top)));

    // So many services on so few CPUs would else be each other's noisy neighbours. No nice
    // value spares a thread that wakes from waiting out the slice of the one that runs.
    let steady = Service::start(&top, "steady", &format!("taskset -c {calm} chrt --fifo 2"));
    let ahead = format!("taskset -c {calm} nice -n -10");
    let [lock, peer, leak, mut quota] =
        ["lock", "peer", "leak", "quota"].map(|name| Service::start(&top, name, &ahead));
    let looping = Service::start(&top, "loop", &format!("taskset -c {calm}"));
    let _crowded = Service::start(&top, "crowded", &format!("taskset -c {crowded} nice -n 19"));
    let neighbour = top.child("batch.service");
    std::thread::sleep(Duration::from_secs(SECONDS + 2));

    for (service, illness) in
        [(&looping, "loop"), (&lock, "lock"), (&peer, "peer"), (&leak, "leak")]
    {
        service.process.tell(illness);
    }
    let Some(()) = quota.limit() else { return };
    let hog = format!("exec taskset -c {crowded} sh -c 'while :; do :; done'");
    let hogs = [(); 2].map(|()| Workload::spawn(&mut neighbour.shell(&hog)));
    let since = UNIX_EPOCH.elapsed().unwrap().as_secs_f64();
    std::thread::sleep(Duration::from_secs(SECONDS));
    drop((hogs, looping, lock, peer, quota, steady));

    let range = format!("--since {since:.2} --until {:.2}", since + SECONDS as f64);
    let why = |name: &str| rig.json(&format!("why unit={name}.service {range}"));
    for (name, cause, function) in [
        ("loop", Some("cpu"), Some("match_pattern")),
        ("quota", Some("throttled"), None),
        ("crowded", Some("run_queue"), None),
        ("lock", Some("lock"), Some("update_stock")),
        ("peer", Some("network"), Some("fetch_price")),
        ("leak", Some("memory_growth"), None),
        ("steady", None, None),
    ] {
        let (found, text) = (why(name), rig.run(&format!("why unit={name}.service {range}")));
        assert_eq!(
            (found["cause"].as_str(), found["function"].as_str()),
            (cause, function),
            "{text}"
        );
        assert!(text.starts_with(found["summary"].as_str().unwrap()) && text.lines().count() <= 24);
        assert_eq!(text.contains("nothing changed beyond noise"), cause.is_none());
        let Some(command) = found["command"].as_str() else { continue };
        let closer = rig.run(&command.strip_prefix("perfctl ").unwrap().replace(" 30s", " 5s"));
        let culprit = match name {
            "leak" => "remember_visitor",
            "crowded" => "batch",
            "quota" => "throttled",
            _ => function.unwrap(),
        };
        assert!(closer.lines().take(3).any(|line| line.contains(culprit)), "{command}: {closer}");
    }
    assert_eq!(why("crowded")["neighbour"], "batch");
}
