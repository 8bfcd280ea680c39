//! What would disturb a real host.

use cgperf_record::CpuId;
use cgperf_tests::{Rig, Scratch, Setting, Workload, eventually, number};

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

#[test]
#[ignore = "profiles the whole host, so only tests/vm/run runs it"]
fn softirqs_on_an_idle_cpu_are_in_the_hosts_profile_and_the_idle_loop_is_not() {
    let _steered_to_cpu_1 = Setting::change("/sys/class/net/lo/queues/rx-0/rps_cpus", 2);
    let rig = Rig::start().unwrap();
    rig.run("start / --name s -e cpu-clock:I -F 499 --symbols-only");
    let socket = std::net::UdpSocket::bind("127.0.0.1:0").unwrap();
    let send_from_cpu_0 = || {
        cgperf_kernel::run_only_on(CpuId(0)).unwrap();
        (0..5000).for_each(|_| drop(socket.send_to(&[0; 1000], socket.local_addr().unwrap())));
    };
    let of_idle_task = eventually("samples of the network's softirq", || {
        std::thread::scope(|scope| scope.spawn(send_from_cpu_0).join().unwrap());
        let folded = rig.run("report s --format folded");
        let stacks: Vec<_> =
            folded.lines().filter(|line| line.starts_with("swapper;")).map(String::from).collect();
        stacks.iter().any(|stack| stack.contains("softirq")).then_some(stacks)
    });
    assert!(
        of_idle_task
            .iter()
            .all(|stack| ["irq", "sysvec", "interrupt"].iter().any(|part| stack.contains(part))),
        "{of_idle_task:?}"
    );
    eventually("the idle loop to be counted", || {
        (number(&rig.accounting("s")["idle"]) > 0).then_some(())
    });
}
