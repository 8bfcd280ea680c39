use std::os::unix::fs::MetadataExt;

use cgperf_tests::{
    Rig, Scratch, Workload, assert_mentions, binary, eventually, output_of, sum_where,
};
use rustix::process::Signal;

use crate::{lines_of, list};

fn await_running(rig: &Rig) {
    eventually("the session to start", || {
        (rig.json("list")["sessions"][0]["state"] == "running").then_some(())
    });
}

#[test]
fn run_needs_no_daemon_and_runs_the_program_as_the_invoking_user() {
    let Some(rig) = Rig::start() else { return };
    std::fs::set_permissions(rig.file(""), std::os::unix::fs::PermissionsExt::from_mode(0o755))
        .unwrap();
    output_of(std::process::Command::new("cp").arg(binary("workload")).arg(rig.file("app")));
    let mut run =
        rig.perfctl("--addr unix:absent run -o cpu.svg -- ./app print-uid split=500 exit=7");
    let output = run.env("SUDO_UID", "54321").env("SUDO_GID", "54321").output().unwrap();
    assert_eq!(
        (output.status.code(), &output.stdout[..]),
        (Some(7), &b"54321\n"[..]),
        "{output:?}"
    );
    assert_mentions(
        &std::fs::read_to_string(rig.file("cpu.svg")).unwrap(),
        &["<svg", "sixty", "<script"],
    );
    assert_eq!(rig.file("cpu.svg").metadata().unwrap().uid(), 54321);
    assert_eq!(rig.perfctl("run -- no-such-program").output().unwrap().status.code(), Some(127));
}

#[test]
fn ctrl_c_stops_the_session_and_still_reports() {
    let Some(rig) = Rig::start() else { return };
    let cgroup = Scratch::create();
    let interrupt = |line: &str| {
        let client = rig.spawn(&format!("--json {line} {cgroup} --name s -e page-faults -c 1"));
        await_running(&rig);
        Workload::run(&cgroup, "faults=100");
        client.signal(Signal::INT);
        let (text, status) = client.finish();
        assert_eq!(status, Some(0));
        lines_of(&text)
    };
    assert_eq!(sum_where(&interrupt("record")[0], "function", "touch", "/samples"), 100);
    assert!(list(&rig.json("list")["sessions"]).is_empty());
    assert_eq!(
        interrupt("start --stream")
            .iter()
            .filter(|sample| sample["stack"][0]["function"] == "touch")
            .count(),
        100
    );
    assert_eq!(rig.json("show s")["state"], "stopped");
}

#[test]
fn ctrl_c_on_run_ends_the_program_and_removes_its_cgroup() {
    let Some(rig) = Rig::start() else { return };
    let client = rig.spawn(&format!("run -- {} compute=60000", binary("workload").display()));
    let cgroup = eventually("a sample", || {
        Some(rig.json("list")["sessions"][0].clone())
            .filter(|it| it["accounting"]["samples"].as_u64() > Some(0))
    });
    client.signal(Signal::INT);
    let (text, status) = client.finish();
    assert_eq!(status, Some(130));
    assert_mentions(&text, &["only_computes"]);
    assert_mentions(
        &rig.refusal(&format!("cgroups {}", cgroup["cgroup"])),
        &["there is no cgroup"],
    );
}

#[test]
fn a_killed_client_does_not_leave_its_session_running() {
    let Some(rig) = Rig::start() else { return };
    let cgroup = Scratch::create();
    let client = rig.spawn(&format!("start {cgroup} --name s --stream"));
    await_running(&rig);
    drop(client);
    assert_eq!(rig.json("wait s")["reason"], "its client went away");
}

#[test]
fn piped_output_is_plain_and_a_closed_pipe_is_quiet() {
    let Some(rig) = Rig::start() else { return };
    let cgroup = Scratch::create();
    let workload = Workload::start(&cgroup, "pause compute=60000").paused().resume();
    let top = rig.run(&format!("top -p {} -I 500ms -n 2", workload.pid()));
    assert_mentions(&top, &["only_computes", "0 lost"]);
    assert!(!top.contains('\u{1b}') && list(&rig.json("list")["sessions"]).is_empty());
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let output = rig.perfctl("events").stdout(writer).output().unwrap();
    assert_eq!((output.status.code(), &output.stderr[..]), (Some(0), &[][..]));
    assert_mentions(&rig.run("completions bash"), &["--call-graph"]);
}
