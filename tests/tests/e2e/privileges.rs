//! The main path, with no more than the service unit grants.

use std::process::Command;

use cgperf_tests::{Rig, Scratch, Workload, assert_mentions, binary, has_root, repository};
use nix::libc::{SYS_bpf, SYS_io_uring_enter, SYS_io_uring_setup};

use crate::{UNWIND_EVERY_FAULT, lines_of, touches};

/// As `setpriv` takes them.
pub fn unit_capabilities() -> String {
    let is_paranoid = std::fs::read_to_string("/proc/sys/kernel/perf_event_paranoid")
        .unwrap()
        .trim()
        .parse::<i32>()
        .unwrap()
        > 2;
    let files = &["cgperfd.service", "paranoid.conf"][..1 + usize::from(is_paranoid)];
    let text: String = files
        .iter()
        .map(|name| {
            std::fs::read_to_string(repository().join("deploy/systemd").join(name)).unwrap()
        })
        .collect();
    let names = text
        .lines()
        .filter_map(|line| line.strip_prefix("AmbientCapabilities="))
        .flat_map(str::split_whitespace);
    let list =
        names.map(|name| name.replace("CAP_", "+").to_lowercase()).collect::<Vec<_>>().join(",");
    format!(
        "--no-new-privs --clear-groups --bounding-set -all,{list} --inh-caps {list} --ambient-caps {list}"
    )
}

fn main_path(forbidden: Option<i64>) -> Option<Rig> {
    has_root().then_some(())?;
    let mut daemon = Command::new(binary("workload"));
    let line = format!(
        "chown 65534 .; exec setpriv --reuid 65534 --regid 65534 {} \"$0\" \"$@\"",
        unit_capabilities()
    );
    daemon
        .args(forbidden.map(|call| format!("forbid={call}")))
        .args(["exec", "sh", "-ec", &line])
        .arg(binary("cgperfd"));
    let (rig, cgroup) = (Rig::launch(daemon, ""), Scratch::create());
    rig.run(&format!("start {cgroup} --name s {UNWIND_EVERY_FAULT} --history --keep-samples"));
    rig.run(&format!("start {cgroup} --name f -e page-faults -c 1 --filter 'uid == 4321'"));
    rig.run(&format!("start {cgroup} --name g --preset faults"));
    let reader = rig.subscribe("f", "", 1);
    let reader = std::thread::spawn(|| lines_of(&reader.finish().0));
    Workload::run(&cgroup, "faults=300 compute=300");
    Workload::run(&cgroup, "uid=4321 faults=1000 sleep=1");
    for name in ["s", "f", "g"] {
        rig.run(&format!("stop {name}"));
    }
    assert_eq!(
        ["s", "s --since 5m", "f"].map(|subject| touches(&rig, subject)),
        [1300, 1300, 1000]
    );
    assert!(reader.join().unwrap().len() >= 1000);
    assert!(rig.json("report g")["rows"].to_string().contains("only_computes"));
    rig.run("report s -o s.data");
    rig.run("import s.data --name again");
    assert_eq!(touches(&rig, "again"), touches(&rig, "s"));
    let capabilities = rig.json("info")["capabilities"].to_string();
    assert_mentions(
        &capabilities,
        &["\"kernel_symbols\",\"available\":true", "\"user_symbols\",\"available\":true"],
    );
    Some(rig)
}

#[test]
fn it_works_as_nobody_with_the_units_capabilities() {
    let Some(rig) = main_path(None) else { return };
    assert!(rig.json("show f")["filter_in"] == "kernel" && !rig.log().contains("io_uring"));
}

#[test]
fn it_works_without_io_uring() {
    [SYS_io_uring_setup, SYS_io_uring_enter]
        .into_iter()
        .filter_map(|call| main_path(Some(call)))
        .for_each(|rig| assert_mentions(&rig.log(), &["io_uring is not available"]));
}

#[test]
fn it_works_without_bpf() {
    main_path(Some(SYS_bpf)).inspect(|rig| assert_eq!(rig.json("show f")["filter_in"], "daemon"));
}
