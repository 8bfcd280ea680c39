//! Processes, threads, and labels that come to match more cgroups.

use cgperf_tests::{
    Pod, Rig, Scratch, Workload, assert_mentions, assert_within, binary, eventually, sum_where,
};

use crate::{always_on, total, touches};

fn await_end(rig: &Rig, name: &str) -> String {
    rig.json(&format!("wait {name}"))["reason"].to_string()
}

#[test]
fn a_process_is_profiled_with_its_children_and_without_its_neighbours() {
    let Some(rig) = Rig::start() else { return };
    let cgroup = Scratch::create();
    let line = format!(
        "echo paused; read line; {0} faults=300; exec {0} faults=200",
        binary("workload").display()
    );
    let process = Workload::spawn(&mut cgroup.shell(&line)).paused();
    let pid = process.pid();
    let modes = ["tasks", "cgroup", "shared"];
    for mode in modes {
        rig.run(&format!("start -p {pid} --name {mode} -e page-faults --attach {mode}"));
    }
    rig.run(&format!("start --cgroup-of {pid} --name all -e page-faults"));
    Workload::run(&cgroup, "faults=1000");
    process.resume().finish();
    for mode in modes {
        assert_mentions(&await_end(&rig, mode), &["its process exited"]);
        assert_eq!(touches(&rig, mode), 500, "{mode}");
    }
    assert_eq!([touches(&rig, "all"), touches(&rig, &format!("all -p {pid}"))], [1500, 200]);
}

#[test]
fn a_process_and_a_thread_are_counted_and_sampled_alone() {
    let Some(rig) = Rig::start() else { return };
    let cgroup = Scratch::create();
    let process = Workload::start(&cgroup, "ready-pair pause run-pair").paused();
    let is_small = |task: &std::fs::DirEntry| {
        std::fs::read_to_string(task.path().join("comm")).unwrap() == "small\n"
    };
    let tasks = || std::fs::read_dir(format!("/proc/{}/task", process.pid())).unwrap().flatten();
    let small =
        eventually("the thread", || tasks().find(is_small)).file_name().into_string().unwrap();
    rig.run(&format!("start -t {small} --name thread -e page-faults"));
    rig.run(&format!("start -t {small} --name thread-count -e page-faults --counting"));
    rig.run(&format!("start -p {} --name count -e page-faults --counting", process.pid()));
    Workload::run(&cgroup, "faults=5000");
    process.resume().finish();
    assert_mentions(&await_end(&rig, "thread"), &["its thread exited"]);
    assert_eq!(touches(&rig, "thread"), 10_000);
    for (name, faults) in [("thread-count", 10_000), ("count", 60_000)] {
        await_end(&rig, name);
        assert_within(
            1.0,
            total(&rig.json(&format!("report {name}")), "/values/page-faults"),
            faults,
        );
    }
}

#[test]
fn a_pid_finds_its_own_samples_or_its_cgroups_in_the_always_on_session() {
    let Some(rig) = Rig::start() else { return };
    let cgroup = Scratch::create();
    assert!(rig.reload(&always_on(&cgroup)));
    Workload::run(&cgroup, "faults=30");
    let process = Workload::start(&cgroup, "faults=100 pause").paused();
    assert_eq!(touches(&rig, &format!("-p {}", process.pid())), 100);
    assert_eq!(touches(&rig, &format!("--cgroup-of {}", process.pid())), 130);
}

#[test]
fn a_session_on_labels_follows_later_replicas_and_restarts() {
    let Some(rig) = Rig::with_config("discovery: {log_dir: logs}") else { return };
    let top = Scratch::create();
    let namespace = &top.path[1..];
    let replica = |pod| Pod::create(&top, &rig.file("logs"), [namespace, pod, "sidecar"]);
    let (first, other) =
        (replica("web-1"), Pod::create(&top, &rig.file("logs"), [namespace, "web-0", "app"]));
    let modes = ["shared", "cgroup", "tasks"];
    for mode in modes {
        rig.run(&format!("start namespace={namespace},container=sidecar --name {mode} -e page-faults --attach {mode}"));
    }
    // A thread that is moved into a cgroup is covered a moment later.
    let faults_are_seen = |pod: &Pod, comm: &str| {
        let workload = Workload::start(&pod.container, "pause faults=200").paused();
        eventually("the replica to be covered", || {
            Workload::run(&pod.container, &format!("name={comm} faults=2000"));
            let sees = |mode: &&str| {
                sum_where(&rig.json(&format!("report {mode} --by comm")), "comm", comm, "/samples")
                    > 0
            };
            modes.iter().all(sees).then_some(())
        });
        let before = modes.map(|mode| touches(&rig, mode));
        Workload::run(&other.container, "faults=1000");
        workload.resume().finish();
        assert_eq!(modes.map(|mode| touches(&rig, mode)), before.map(|count| count + 200));
    };
    faults_are_seen(&first, "first");
    drop(first);
    faults_are_seen(&replica("web-2"), "second");
}

#[test]
fn a_units_session_outlasts_a_restart_and_a_container_ids_does_not() {
    let Some(rig) = Rig::with_config("discovery: {log_dir: logs}") else { return };
    let top = Scratch::create();
    let name = format!("{}.service", &top.path[1..]);
    let (unit, pod) =
        (top.child(&name), Pod::create(&top, &rig.file("logs"), ["prod", "web", "app"]));
    rig.run(&format!("start unit={name} --name unit -e page-faults --counting"));
    rig.run(&format!("start container_id={} --name id", pod.id));
    Workload::run(&unit, "faults=10000");
    drop((unit, pod));
    assert_mentions(&await_end(&rig, "id"), &["its cgroup was removed"]);
    let slice = top.child("other.slice");
    let unit = slice.child(&name);
    let counted =
        || sum_where(&rig.json("report unit"), "cgroup", unit.path.as_str(), "/values/page-faults");
    assert_within(2.0, total(&rig.json("report unit"), "/values/page-faults"), 10_000);
    eventually("the new cgroup to be counted under its own name", || {
        Workload::run(&unit, "faults=1000");
        (counted() >= 1000).then_some(())
    });
}

#[test]
fn a_cpuset_that_widens_is_covered() {
    let Some(rig) = Rig::start() else { return };
    let cgroup = Scratch::create();
    let apart = cgroup.for_controller("cpuset");
    let confined = apart.as_ref().unwrap_or(&cgroup);
    let set = |file, text| std::fs::write(confined.directory.join(file), text);
    if set("cpuset.mems", "0").and(set("cpuset.cpus", "0-1")).and(set("cpuset.cpus", "0")).is_err()
    {
        return cgperf_tests::skip("it needs two CPUs and the cpuset controller").unwrap_or(());
    }
    let workload = Workload::start(&cgroup, "pause pin=1 faults=400").paused();
    confined.admit(workload.pid());
    rig.run(&format!("start {cgroup} --name s -e page-faults --attach tasks"));
    set("cpuset.cpus", "0-1").unwrap();
    eventually("the events to be opened again", || rig.json("show s")["gaps"].get(0).map(drop));
    workload.resume().finish();
    assert_eq!(touches(&rig, "s"), 400);
}
