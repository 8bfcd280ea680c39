//! What each way of attaching costs the daemon and the workload.

use std::time::{Duration, Instant};

use cgperf_tests::{Rig, Scratch, Workload};

use crate::{compare, median};

const GROUP: &str = "-e '{cpu-clock,page-faults}:S'";

pub fn attach() {
    let measure = |threads: u32| {
        let (cgroup, mut grown) = (Scratch::create(), 0);
        let mut workload = Workload::start(&cgroup, &format!("sleeping-threads={threads} pause"));
        workload.line();
        let time = median(|| {
            let rig = Rig::start().unwrap();
            let (began, idle) = (Instant::now(), rig.resident_bytes());
            rig.run(&format!("start {cgroup} {GROUP} --attach tasks"));
            let time = began.elapsed();
            grown = rig.resident_bytes() - idle;
            time.as_secs_f64() * 1e3
        });
        (time, grown as f64 / 1e6)
    };
    let (few, many) = (measure(100), measure(1000));
    compare("attach to 1,000 threads", "ms", many.0, ("to 100", few.0));
    compare("daemon growth for 1,000 threads", "MB", many.1, ("for 100", few.1));
}

pub fn forks() {
    let (rig, cgroup) = (Rig::start().unwrap(), Scratch::create());
    let storm = |before: &dyn Fn()| {
        let mut workload = Workload::start(&cgroup, "pause empty-threads=10000").paused();
        before();
        workload = workload.resume();
        workload.finish().parse::<f64>().unwrap() / 1e3
    };
    let alone = median(|| storm(&|| ()));
    rig.run(&format!("start {cgroup} {GROUP} --attach tasks"));
    let covered = median(|| storm(&|| std::thread::sleep(Duration::from_millis(200))));
    compare("a thread's creation and exit in tasks mode", "µs", covered, ("unprofiled", alone));
    for storms in [5, 10, 15] {
        std::thread::sleep(Duration::from_secs(5));
        println!(
            "after {storms} storms of 10,000 threads: {:.1} MB resident, {} descriptors",
            rig.resident_bytes() as f64 / 1e6,
            rig.descriptors()
        );
        (0..if storms < 15 { 5 } else { 0 })
            .for_each(|_| _ = storm(&|| std::thread::sleep(Duration::from_millis(200))));
    }
}

pub fn switches() {
    let parent = Scratch::create();
    let children: Vec<_> = (0..200).map(|index| parent.child(&index.to_string())).collect();
    let trip = || {
        median(|| {
            Workload::run(
                &children[0],
                &format!("round-trips={}", children[1].processes().display()),
            )
            .parse::<f64>()
            .unwrap()
                / 1e3
        })
    };
    let alone = trip();
    for (attach, cgroups) in [("cgroup", 2), ("cgroup", 200), ("shared", 200)] {
        let rig = Rig::start().unwrap();
        children[..cgroups].iter().for_each(|child| {
            drop(rig.run(&format!("start {child} --counting -e page-faults --attach {attach}")))
        });
        compare(
            &format!("a pipe round trip, counting {cgroups} cgroups in {attach} mode"),
            "µs",
            trip(),
            ("uncounted", alone),
        );
    }
}
