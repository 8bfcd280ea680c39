//! What outlives the daemon.

use cgperf_tests::{Rig, Scratch, Workload, assert_mentions, eventually, number};
use rustix::process::Signal;

use crate::{list, touches, unix_ms};

fn names(rig: &Rig) -> Vec<String> {
    list(&rig.json("list")["sessions"])
        .iter()
        .map(|session| session["name"].as_str().unwrap().to_owned())
        .collect()
}

#[test]
fn sessions_come_back_with_their_gap_and_their_deadline() {
    let Some(mut rig) = Rig::start() else { return };
    let (cgroup, gone) = (Scratch::create(), Scratch::create());
    for (name, options) in
        [("plain", ""), ("stored", "--history"), ("stopped", ""), ("timed", "--duration 3s")]
    {
        rig.run(&format!("start {cgroup} --name {name} -e page-faults -c 1 {options}"));
    }
    rig.run(&format!("start {gone} --name orphan"));
    rig.run("stop stopped");
    let _tethered = rig.spawn(&format!("start {cgroup} --name tethered --stream"));
    eventually("the last session", || (names(&rig).len() == 6).then_some(()));
    Workload::run(&cgroup, "faults=1000");
    let before = unix_ms() * 1_000_000;
    rig.restart(Signal::TERM);
    Workload::run(&cgroup, "faults=50");
    assert_eq!(names(&rig), ["orphan", "plain", "stored", "timed"]);
    assert_eq!(["plain", "stored"].map(|name| touches(&rig, name)), [50, 1050]);
    let plain = rig.json("show plain");
    assert!(
        number(&plain["gaps"][0]["end_unix_ns"]) > before
            && plain["gaps"][0]["reason"] == "the daemon restarted",
        "{plain}"
    );
    assert!(number(&rig.json("wait timed")["elapsed_ns"]) < 3_000_000_000);

    rig.daemon.signal(Signal::STOP);
    drop(gone);
    rig.restart(Signal::KILL);
    assert!(names(&rig).starts_with(&["plain".into(), "stored".into()]));
}

#[test]
fn a_crash_loop_drops_the_restored_sessions() {
    let Some(mut rig) = Rig::start() else { return };
    let cgroup = Scratch::create();
    rig.run(&format!("start {cgroup} --name s"));
    let counts = [0; 4].map(|_| {
        rig.restart(Signal::KILL);
        names(&rig).len()
    });
    assert_eq!(counts, [1, 1, 1, 0]);
    assert_mentions(&rig.log(), &["not restored"]);
}

#[test]
fn a_sessions_file_of_version_1_is_restored() {
    let Some(mut rig) = Rig::start() else { return };
    let cgroup = Scratch::create();
    let session = format!(
        r#"{{"name": "s", "spec": {{"cgroup": "{cgroup}", "events": ["page-faults"], "period": 1}}, "owner": "uid:0", "owners_cgroups": ["/"], "start_unix_ms": 1}}"#
    );
    std::fs::write(
        rig.file("state/sessions.json"),
        format!(r#"{{"version": 1, "content": {{"short_runs": 0, "sessions": [{session}]}}}}"#),
    )
    .unwrap();
    rig.restart(Signal::KILL);
    Workload::run(&cgroup, "faults=70");
    assert_eq!(touches(&rig, "s"), 70);
}
