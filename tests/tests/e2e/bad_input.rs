use std::process::Command;

use cgperf_tests::{Rig, Scratch, assert_mentions, binary, has_root, tool, words};

use crate::list;

#[test]
fn each_mistake_gets_its_cause_and_remedy_and_leaves_nothing_open() {
    let Some(rig) = Rig::start() else { return };
    let (cgroup, idle) = (Scratch::create(), rig.descriptors());
    let mistakes: [(String, &[&str]); 11] = [
        (format!("start {cgroup}/nowhere"), &["there is no cgroup", "perfctl cgroups"]),
        (format!("start {cgroup}/../.."), &["leaves the cgroup hierarchy", "without `..`"]),
        ("start -p 4194304".into(), &["there is no process"]),
        (format!("start {cgroup} -e page-fualts"), &["did you mean `page-faults`?"]),
        (format!("start {cgroup} -e sched:sched_swich"), &["did you mean `sched:sched_switch`?"]),
        (format!("start {cgroup} -e '{{cpu-clock'"), &["cannot be read at its end"]),
        (format!("start {cgroup} -F 99999999"), &["perf_event_max_sample_rate", "or less"]),
        (format!("start {cgroup} --preset fualts"), &["did you mean `faults`?"]),
        (format!("start {cgroup} --name a/b"), &["cannot name a session"]),
        (
            format!("start {cgroup} -e mem_load_retired.l3_miss"),
            &["event_tables", "cpu/event=0xNN"],
        ),
        ("report nothing".into(), &["there is no session", "perfctl list"]),
    ];
    for (line, parts) in mistakes {
        let message = rig.refusal(&line);
        assert_mentions(&message, parts);
        assert_eq!(message.lines().count(), 1, "{message}");
    }
    assert_mentions(
        &rig.refusal(&format!("start {cgroup} -e nope --json")),
        &["\"code\":\"InvalidArgument\"", "\"field\":\"spec.events\""],
    );
    assert!(list(&rig.json("list")["sessions"]).is_empty());
    rig.await_descriptors(idle);
}

#[test]
fn a_report_that_cannot_be_had_is_refused_before_the_wait_and_spoils_no_file() {
    let Some(rig) = Rig::start() else { return };
    let cgroup = Scratch::create();
    std::fs::write(rig.file("old.svg"), "precious").unwrap();
    assert_mentions(
        &rig.refusal(&format!("record {cgroup} --by fnction -o old.svg")),
        &["did you mean `function`?"],
    );
    assert_mentions(
        &rig.refusal(&format!("record {cgroup} --by page -o new.svg")),
        &["sampled with -d"],
    );
    assert_mentions(
        &rig.refusal(&format!("record {cgroup} -o no/such/directory")),
        &["cannot write"],
    );
    assert_eq!(std::fs::read_to_string(rig.file("old.svg")).unwrap(), "precious");
    assert!(!rig.file("new.svg").exists() && list(&rig.json("list")["sessions"]).is_empty());
    assert_eq!(rig.perfctl("start").output().unwrap().status.code(), Some(2));
}

#[test]
fn a_missing_daemon_and_a_socket_in_use_are_named() {
    let Some(rig) = Rig::start() else { return };
    assert_mentions(
        &rig.refusal("--addr unix:absent list"),
        &["no daemon is running at absent", "start cgperfd"],
    );
    let second = Command::new(binary("cgperfd"))
        .args(["--http", "off", "--socket"])
        .arg(rig.file("socket"))
        .output()
        .unwrap();
    assert_eq!(second.status.code(), Some(1));
    assert_mentions(&String::from_utf8_lossy(&second.stderr), &["already in use", "--socket"]);
    rig.run("list");
}

/// The daemon without some capabilities, and allowed to lock next to nothing.
pub fn without_capabilities(dropped: &str) -> Option<Rig> {
    let mut daemon = tool("prlimit").filter(|_| has_root())?;
    daemon
        .args(words(&format!("--memlock=0 setpriv --bounding-set {dropped}")))
        .arg(binary("cgperfd"));
    Some(Rig::launch(daemon, ""))
}

#[test]
fn too_little_privilege_or_locked_memory_is_named() {
    let (Some(powerless), Some(cramped)) =
        (without_capabilities("-all"), without_capabilities("-ipc_lock"))
    else {
        return;
    };
    let cgroup = Scratch::create();
    assert_mentions(
        &powerless.refusal(&format!("start {cgroup}")),
        &["perf_event_paranoid", "run it as root"],
    );
    assert_mentions(
        &cramped.refusal(&format!("start {cgroup} --ring-size 1MiB")),
        &["locked memory", "CAP_IPC_LOCK"],
    );
}
