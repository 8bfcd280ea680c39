//! What would disturb a real host.

use cgperf_tests::{Rig, Scratch, Workload, eventually};

use crate::{list, touches};

#[test]
#[ignore = "takes a CPU offline, so only tests/vm/run runs it"]
fn a_cpu_that_comes_back_is_covered_again() {
    assert!(std::env::var_os("IN_A_VM").is_some(), "this is not a test's own virtual machine");
    let (rig, cgroup) = (Rig::start().unwrap(), Scratch::create());
    let set_online = |state| std::fs::write("/sys/devices/system/cpu/cpu1/online", state).unwrap();
    let start = |name: &str| {
        rig.run(&format!("start {cgroup} --name {name} -e page-faults -c 1 --attach {name}"))
    };
    start("cgroup");
    Workload::run(&cgroup, "pin=1 faults=100");
    set_online("0");
    start("shared");
    Workload::run(&cgroup, "faults=20");
    set_online("1");
    eventually("the sessions to reopen", || {
        (list(&rig.json("show shared")["gaps"]).len() == 1).then_some(())
    });
    Workload::run(&cgroup, "pin=1 faults=3000");
    assert_eq!(["cgroup", "shared"].map(|name| touches(&rig, name)), [3120, 3020]);
}
