//! What hangs or fails for a while holds up nothing else, shows while it lasts, and is made good.

use std::process::Command;

use cgperf_tests::{
    Debuginfod, Frozen, Mount, Rig, Scratch, StallingMount, Workload, assert_mentions, binary,
    eventually, has_root, sum_where, tool,
};
use rustix::process::{Pid, Resource, Rlimit, Signal, prlimit};

use crate::{
    always_on, await_sleep, let_files_settle, list, sleep_ms, touches, unix_ms,
    with_and_without_bpf,
};

const EVERY_FAULT: &str = "-e page-faults -c 1";

fn notes(rig: &Rig, name: &str) -> String {
    rig.json(&format!("show {name}"))["notes"].to_string()
}

fn joining(cgroup: &Scratch, steps: &str) -> String {
    format!("join={} {steps}", cgroup.processes().display())
}

fn await_touches(rig: &Rig, name: &str, expected: u64) {
    eventually("the names", || (touches(rig, name) == expected).then_some(()));
}

#[test]
fn a_stalled_mount_delays_only_the_names_of_its_own_file() {
    let Some(rig) = Rig::start() else { return };
    let Some(mount) = StallingMount::start() else { return };
    let cgroup = Scratch::create();
    rig.run(&format!("start {cgroup} --name s {EVERY_FAULT}"));
    let stall = mount.stall();
    let _stalled =
        Workload::of(&mount.program("slow"), &joining(&cgroup, "faults=700 pause")).paused();
    Workload::run(&cgroup, "faults=300");
    assert_eq!(touches(&rig, "s"), 300);
    assert_mentions(&notes(&rig, "s"), &["slow are late"]);
    assert_eq!(rig.metric("cgperf_session_late_files{session=\"s\"}"), Some(1.0));
    eventually("the stall to show", || rig.metric("cgperf_stalled_operations{resource=\"mount\"}"));
    assert!(rig.reload("presets: {any: {}}"));

    drop(stall);
    await_touches(&rig, "s", 1000);
    assert!(!notes(&rig, "s").contains("late"));
    assert_eq!(rig.metric("cgperf_session_late_files{session=\"s\"}"), None);
}

#[test]
fn memory_that_cannot_be_read_costs_the_census_only_that_processs_stacks() {
    for rig in with_and_without_bpf() {
        let cgroup = Scratch::create();
        let unreadable = Workload::named(&cgroup, "waiting", "unreadable");
        await_sleep(&cgroup);
        let unreadable = unreadable.resume().paused();
        let _other = Workload::named(&cgroup, "waiting", "crowd 3");
        await_sleep(&cgroup);

        let dump = rig.json(&format!("threads {cgroup}"));
        let threads = list(&dump["threads"]);
        let named = threads.iter().filter(|it| it["stack"].to_string().contains("in_sleep"));
        assert_eq!((threads.len(), named.count()), (6, 3), "{dump}");
        assert_mentions(&dump["notes"].to_string(), &["has stalled"]);

        rig.run(&format!("start {cgroup} --name s --preset waits"));
        let waited = |function| {
            sum_where(&rig.json("report s --idle"), "function", function, "/values/wait")
        };
        eventually("the stall to show", || notes(&rig, "s").contains("has stalled").then_some(()));
        let before = waited("in_sleep");
        eventually("the census to go on", || (waited("in_sleep") > before).then_some(()));
        drop(unreadable);
        let _later = Workload::named(&cgroup, "waiting", "kinds");
        eventually("a later process", || (waited("in_poll") > 0).then_some(()));
    }
}

#[test]
fn a_slow_debuginfod_delays_only_names_even_past_the_end_of_the_session() {
    let server = Debuginfod::serving(&binary("workload"));
    let Some(rig) = Rig::with_config(&format!("debuginfod_urls: ['{}']", server.url)) else {
        return;
    };
    let Some(_) = tool("strip") else { return };
    let cgroup = Scratch::create();
    rig.shell(&format!("strip {} -o stripped", binary("workload").display()));
    let_files_settle();
    rig.run(&format!("start {cgroup} --name s {EVERY_FAULT}"));
    let gate = server.gate.write();
    Workload::of(&rig.file("stripped"), &joining(&cgroup, "faults=700")).finish();
    assert_mentions(&rig.json("stop s")["notes"].to_string(), &["stripped", "debuginfod"]);
    assert_eq!(touches(&rig, "s"), 0);
    drop(gate);
    await_touches(&rig, "s", 700);
}

#[test]
fn a_frozen_state_directory_shows_in_the_health_and_loses_no_window() {
    let (true, Some(_)) = (has_root(), tool("mkfs.ext4")) else { return };
    let (disk, cgroup) = (Mount::ext4("32M"), Scratch::create());
    let mut daemon = Command::new("sh");
    daemon.args(["-ec", "ln -s \"$0\" state; exec \"$@\""]).arg(disk.path()).arg(binary("cgperfd"));
    let mut rig = Rig::launch(daemon, &always_on(&cgroup));
    rig.run("show always-on");

    let frozen = Frozen::new(&disk);
    Workload::run(&cgroup, "faults=700");
    rig.run(&format!("start {cgroup} --name s {EVERY_FAULT}"));
    assert_eq!(rig.metric("cgperf_state_file_unwritten{file=\"sessions.json\"}"), Some(1.0));
    eventually("the stall to show", || (rig.get("/readyz").0 == 503).then_some(()));
    assert_eq!(rig.metric("cgperf_session_stalled{session=\"always-on\"}"), Some(1.0));
    assert_mentions(&notes(&rig, "always-on"), &["no progress"]);
    assert_eq!(touches(&rig, "always-on"), 700);

    drop(frozen);
    eventually("the stall to end", || (rig.get("/readyz").0 == 200).then_some(()));
    rig.restart(Signal::TERM);
    assert_eq!(touches(&rig, "always-on"), 700);
    assert_eq!(rig.json("show s")["state"], "running");
}

#[test]
fn a_daemon_that_was_held_up_files_samples_under_the_time_when_they_were_taken() {
    let Some(rig) = Rig::start() else { return };
    let cgroup = Scratch::create();
    rig.run(&format!("start {cgroup} --name s {EVERY_FAULT} --history"));
    let steps = "faults=100 pause faults=200 pause faults=700 pause";
    let workload = Workload::start(&cgroup, steps).paused();
    // A file that is being read when the daemon stops looks stalled, and its names come late.
    await_touches(&rig, "s", 100);
    rig.daemon.signal(Signal::STOP);
    let workload = workload.resume().paused();
    let boundary = (unix_ms() + 20).next_multiple_of(10_000);
    sleep_ms(boundary + 20 - unix_ms());
    let _workload = workload.resume().paused();
    rig.daemon.signal(Signal::CONT);
    assert_eq!(touches(&rig, &format!("s --since {}", boundary / 1000)), 700);
    assert_eq!(touches(&rig, &format!("s --until {}", boundary / 1000)), 300);
}

#[test]
fn a_program_that_started_while_descriptors_were_short_gets_its_names() {
    let Some(rig) = Rig::start() else { return };
    let cgroup = Scratch::create();
    rig.run(&format!("start {cgroup} --name s {EVERY_FAULT}"));
    let daemon = Some(Pid::from_child(&rig.daemon.0));
    let hard = rustix::process::getrlimit(Resource::Nofile).maximum;
    let usual =
        prlimit(daemon, Resource::Nofile, Rlimit { current: Some(3), maximum: hard }).unwrap();
    let _workload = Workload::start(&cgroup, "faults=700 pause").paused();
    // Several rounds, in which every open fails.
    sleep_ms(1000);
    prlimit(daemon, Resource::Nofile, usual).unwrap();
    await_touches(&rig, "s", 700);
}

#[test]
fn the_pages_token_is_written_once_the_disk_has_room() {
    if !has_root() {
        return;
    }
    let disk = Mount::new("-t tmpfs -o size=64k none");
    assert!(std::fs::write(disk.path().join("filler"), vec![0; 1 << 20]).is_err());
    let mut daemon = Command::new("sh");
    daemon.args(["-ec", "ln -s \"$0\" state; exec \"$@\""]).arg(disk.path()).arg(binary("cgperfd"));
    let rig = Rig::launch(daemon, "");
    let series = "cgperf_state_file_unwritten{file=\"http-token\"}";
    assert_eq!(rig.metric(series), Some(1.0));
    std::fs::remove_file(disk.path().join("filler")).unwrap();
    eventually("the token", || rig.metric(series).is_none().then_some(()));
    assert_eq!(rig.get(&format!("/?token={}", rig.token())).0, 200);
}

#[test]
fn only_a_profiled_cgroups_files_are_opened_and_they_are_let_go_when_unmapped() {
    let (Some(rig), Some(_)) = (Rig::start(), tool("python3")) else { return };
    let (profiled, elsewhere) = (Scratch::create(), Scratch::create());
    rig.shell(&format!("for name in ours theirs; do cp {} $name; done; echo 'int f() {{ return 1; }}' | cc -shared -xc - -o plugin.so", binary("workload").display()));
    rig.run(&format!("start {profiled} --name s {EVERY_FAULT}"));
    let start = |cgroup, name| {
        crate::start_in(&rig, cgroup, &format!("exec ./{name} faults=700 pause")).paused()
    };
    let (_theirs, ours) = (start(&elsewhere, "theirs"), start(&profiled, "ours"));
    // Its records came later, so the other's have been read by now.
    eventually("our file to be opened", || rig.holds_open(&rig.file("ours")).then_some(()));
    assert!(!rig.holds_open(&rig.file("theirs")));
    ours.resume().finish();
    eventually("our file to be let go", || (!rig.holds_open(&rig.file("ours"))).then_some(()));
    assert_eq!(touches(&rig, "s"), 700);

    let script = "import _ctypes as c; h = c.dlopen('./plugin.so'); print('paused'); input(); c.dlclose(h); print('paused'); input()";
    let loader =
        crate::start_in(&rig, &profiled, &format!("exec python3 -uc \"{script}\"")).paused();
    eventually("the plugin to be opened", || rig.holds_open(&rig.file("plugin.so")).then_some(()));
    let _loader = loader.resume().paused();
    eventually("the plugin to be let go", || {
        (!rig.holds_open(&rig.file("plugin.so"))).then_some(())
    });
}

#[test]
fn a_debuginfod_that_is_down_shows_in_the_notes() {
    // It hangs up on everyone.
    let rude = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    rude.set_nonblocking(true).unwrap();
    let config = format!("debuginfod_urls: ['http://{}']", rude.local_addr().unwrap());
    let (Some(rig), Some(_)) = (Rig::with_config(&config), tool("strip")) else { return };
    let cgroup = Scratch::create();
    rig.shell(&format!("strip {} -o stripped", binary("workload").display()));
    let_files_settle();
    rig.run(&format!("start {cgroup} --name s {EVERY_FAULT}"));
    let _workload =
        Workload::of(&rig.file("stripped"), &joining(&cgroup, "faults=700 pause")).paused();
    eventually("the server to be given up on", || {
        drop(rude.accept());
        rig.log().contains("is asked again later").then_some(())
    });
    assert_mentions(&notes(&rig, "s"), &["stripped are late", "debuginfod"]);
}

#[test]
fn a_private_debuginfod_gets_its_header_and_is_asked_again_soon_after_an_error() {
    let (Some(rig), Some(mut server), Some(_)) =
        (Rig::start(), cgperf_tests::client("debuginfod.py"), tool("strip"))
    else {
        return;
    };
    rig.run("certs pki --host 127.0.0.1");
    rig.shell(&format!("strip {} -o stripped", binary("workload").display()));
    let mut server = Workload::spawn(server.arg(binary("workload")).current_dir(rig.file("")));
    let (port, ca) = (server.line(), rig.file("pki/ca.pem"));
    let entry = format!("url: 'https://127.0.0.1:{port}', ca: {ca:?}, headers: {{X-Key: s3cret}}");
    let Some(daemon) = Rig::with_config(&format!("debuginfod_urls: [{{{entry}}}]")) else { return };
    let cgroup = Scratch::create();
    daemon.run(&format!("start {cgroup} --name s {EVERY_FAULT}"));
    let _workload =
        Workload::of(&rig.file("stripped"), &joining(&cgroup, "faults=700 pause")).paused();
    eventually("the names", || (touches(&daemon, "s") == 700).then_some(()));
    assert_mentions(&daemon.log(), &["500", "503"]);
}
