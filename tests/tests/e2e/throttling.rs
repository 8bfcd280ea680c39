//! Time that quotas keep a selection from a CPU.

use cgperf_tests::{
    Pod, Rig, Scratch, Workload, assert_mentions, assert_within, eventually, number, skip,
};

use crate::always_on;

/// A cgroup with a tenth of a CPU, and its namesakes where the CPU controller is apart.
struct Limited {
    apart: Option<Scratch>,
    cgroup: Scratch,
}

impl Limited {
    fn new(cgroup: Scratch) -> Option<Self> {
        let limited = Self { apart: cgroup.for_controller("cpu"), cgroup };
        let limit = |file, text| std::fs::write(limited.controlled().directory.join(file), text);
        match limit("cpu.max", "10000 100000").or_else(|_| limit("cpu.cfs_quota_us", "10000")) {
            Ok(()) => Some(limited),
            Err(_) => skip("it needs the cpu controller"),
        }
    }

    fn controlled(&self) -> &Scratch {
        self.apart.as_ref().unwrap_or(&self.cgroup)
    }

    /// Returns the kernel's own total, in nanoseconds.
    fn starve(&self, milliseconds: u64) -> u64 {
        // A session of page faults must see that it runs in each window.
        let steps = format!(" faults=10 compute={}", milliseconds / 4).repeat(4);
        let workload = Workload::start(&self.cgroup, &format!("pause{steps}")).paused();
        self.controlled().admit(workload.pid());
        workload.resume().finish();
        let stat = std::fs::read_to_string(self.controlled().directory.join("cpu.stat")).unwrap();
        let field =
            |name| stat.lines().find_map(|line| line.strip_prefix(name)?.parse::<u64>().ok());
        field("throttled_time ").or(field("throttled_usec ").map(|time| time * 1000)).unwrap()
    }
}

#[test]
fn a_starved_cgroup_shows_its_quota_and_throttled_time() {
    let Some(rig) = Rig::start() else { return };
    let Some(limited) = Limited::new(Scratch::create()) else { return };
    rig.run(&format!("start {} --name s", limited.cgroup));
    let throttled = limited.starve(100);
    let cpu = rig.json("report s")["cpu"].take();
    assert_eq!(cpu["max"], "10000 100000");
    assert!(throttled > 200_000_000);
    assert_within(20.0, number(&cpu["throttled_ns"]), throttled);
    assert_mentions(&rig.run("report s"), &["cpu.max 10000 100000 (0.10 CPUs), quota-throttled"]);
}

#[test]
fn a_containers_throttling_shows_in_its_pod_and_in_the_open_window_after_it_is_gone() {
    let Some(rig) = Rig::start() else { return };
    let top = Scratch::create();
    let _top_apart = top.allow_quotas_below();
    let (name, calm) = (format!("{}.service", &top.path[1..]), top.child("calm"));
    let Some(limited) = Limited::new(top.child(&name)) else { return };
    assert!(rig.reload(&always_on(&top)));
    rig.run(&format!("start {top} --name pod"));
    Workload::run(&calm, "faults=10");
    let throttled = limited.starve(400);
    drop(limited);
    for subject in ["pod".to_owned(), format!("unit={name}"), format!("pod:unit={name}")] {
        let cpu = rig.json(&format!("report {subject}"))["cpu"].take();
        assert_eq!(cpu["max"], "10000 100000", "{subject}");
        assert_within(20.0, number(&cpu["throttled_ns"]), throttled);
    }
    assert_eq!(rig.json(&format!("report {calm}"))["cpu"]["throttled_ns"], 0);
}

#[test]
fn a_process_is_held_back_by_the_quota_of_the_cgroup_that_it_moves_to() {
    let Some(rig) = Rig::start() else { return };
    let (home, Some(limited)) = (Scratch::create(), Limited::new(Scratch::create())) else {
        return;
    };
    let workload = Workload::start(&home, "pause faults=10 compute=100 pause").paused();
    rig.run(&format!("start -p {} --name own", workload.pid()));
    rig.run(&format!("start {} --name all -e page-faults", limited.cgroup));
    [&limited.cgroup, limited.controlled()].iter().for_each(|cgroup| cgroup.admit(workload.pid()));
    let workload = workload.resume().paused();
    for subject in ["own".to_owned(), format!("all -p {}", workload.pid())] {
        let cpu = rig.json(&format!("report {subject}"))["cpu"].take();
        assert!(number(&cpu["throttled_ns"]) > 200_000_000, "{subject}: {cpu}");
    }
}

#[test]
fn a_pods_own_throttling_goes_to_the_service_of_its_container() {
    let Some(rig) = Rig::start() else { return };
    let top = Scratch::create();
    let _top_apart = top.allow_quotas_below();
    let Pod { container, cgroup, .. } =
        Pod::create(&top, &rig.file("logs"), ["prod", "web-1", "app"]);
    let Some(limited) = Limited::new(cgroup) else { return };
    assert!(rig.reload(&(always_on(&top) + "discovery: {log_dir: logs}")));
    let steps = " faults=10 compute=10".repeat(10);
    let workload = Workload::start(&container, &format!("pause{steps}")).paused();
    limited.apart.iter().for_each(|apart| apart.admit(workload.pid()));
    workload.resume().finish();
    let series = r#"cgperf_service_quota_throttled_seconds_total{service_name="prod/app",session="always-on"}"#;
    eventually("its window to close", || rig.metric(series).filter(|&seconds| seconds > 0.1));
    drop(container);
}
