//! The right names, whatever happens to processes and their files.

use std::io::{Read, Write};

use cgperf_tests::{
    Container, Rig, Scratch, Workload, eventually, number, output_of, sum_where, tool,
};
use rustix::process::Signal;

use crate::{UNWIND_EVERY_FAULT, faults_in, let_files_settle, list, start_in, unwinding_faults};

/// Builds `stacks.c` as the file `name`, with its faults in a function of that name.
pub fn build(rig: &Rig, name: &str, flags: &str) {
    rig.shell(&format!("cc -O2 -fomit-frame-pointer -pthread -DNAME={name} $W/stacks.c -o {name} {flags} 2>/dev/null"));
}

#[test]
fn hundreds_of_programs_that_live_20_ms_are_named() {
    let Some(rig) = Rig::start() else { return };
    let cgroup = Scratch::create();
    rig.run(&format!("start {cgroup} --name s -e cpu-clock:u"));
    // Each is a file of its own, which is gone as soon as it has run.
    start_in(
        &rig,
        &cgroup,
        "for i in $(seq 200); do cp $STACKS brief; ./brief compute=20; rm brief; done",
    )
    .finish();
    let report = rig.json("report s --by dso,function");
    let own: Vec<_> = list(&report["rows"])
        .iter()
        .filter(|row| row["dso"].as_str().unwrap().ends_with("/brief"))
        .collect();
    let samples = |unnamed| {
        own.iter()
            .filter(|row| row["function"].as_str().unwrap().contains("+0x") == unnamed)
            .map(|row| number(&row["samples"]))
            .sum::<u64>()
    };
    assert!(samples(false) > 250 && samples(true) * 20 < samples(false), "{report}");
}

#[test]
fn every_way_to_link_and_to_strip_gives_names() {
    let (Some(rig), Some(_), Some(_)) = (Rig::start(), tool("ld.lld"), tool("xz")) else { return };
    let split = "objcopy --only-keep-debug $P $P.debug; strip $P";
    let builds = [
        ("fixed", "-no-pie", String::new()),
        ("alone", "-static", String::new()),
        ("by_lld", "-fuse-ld=lld", String::new()),
        ("debug_frame", "-g -fno-asynchronous-unwind-tables", String::new()),
        ("linked", "-g", format!("{split}; objcopy --add-gnu-debuglink=$P.debug $P")),
        (
            "summed",
            "-g -Wl,--build-id=none",
            format!("{split}; objcopy --add-gnu-debuglink=$P.debug $P"),
        ),
        (
            "mini",
            "",
            format!("{split}; xz $P.debug; objcopy --add-section .gnu_debugdata=$P.debug.xz $P"),
        ),
    ];
    let cgroup = unwinding_faults(&rig);
    for (name, flags, then) in builds {
        build(&rig, name, flags);
        rig.shell(&format!("P={name}; {then}"));
        let_files_settle();
        start_in(&rig, &cgroup, &format!("exec ./{name} faults")).finish();
        assert_eq!(faults_in(&rig, name), 100, "{name}: {}", rig.run("report s --format folded"));
    }
}

#[test]
fn a_program_that_is_gone_before_it_is_noticed_still_has_its_debug_file() {
    let Some(rig) = Rig::start() else { return };
    build(&rig, "gone", "-g");
    rig.shell("objcopy --only-keep-debug gone gone.debug; strip gone");
    rig.shell("objcopy --add-gnu-debuglink=gone.debug gone");
    let cgroup = unwinding_faults(&rig);
    rig.daemon.signal(Signal::STOP);
    start_in(&rig, &cgroup, "exec ./gone faults").finish();
    rig.daemon.signal(Signal::CONT);
    assert_eq!(faults_in(&rig, "gone"), 100);
}

#[test]
fn stripped_code_keeps_its_offset_and_build_id_until_debuginfod_has_it() {
    let server = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let (Some(plain), Some(asking)) = (
        Rig::start(),
        Rig::with_config(&format!("debuginfod_urls: ['http://{}']", server.local_addr().unwrap())),
    ) else {
        return;
    };
    build(&plain, "bare", "-g -Wl,--build-id=0xfeedc0defeedc0de");
    let debug = std::fs::read(plain.file("bare")).unwrap();
    plain.shell("strip bare");
    std::thread::spawn(move || {
        for mut connection in server.incoming().flatten() {
            let mut request = [0; 1024];
            let is_known = connection.read(&mut request).is_ok()
                && request.starts_with(b"GET /buildid/feedc0defeedc0de/debuginfo ");
            let (status, body) = if is_known { (200, &debug[..]) } else { (404, &[][..]) };
            let _ = connection.write_all(
                &[
                    format!(
                        "HTTP/1.1 {status} -\r\nConnection: close\r\nContent-Length: {}\r\n\r\n",
                        body.len()
                    )
                    .as_bytes(),
                    body,
                ]
                .concat(),
            );
        }
    });
    let _cgroups = [&plain, &asking].map(|rig| {
        let cgroup = unwinding_faults(rig);
        start_in(&plain, &cgroup, "exec ./bare faults").finish();
        cgroup
    });
    let hottest = &plain.json("report s --by stack")["rows"][0]["stack"][0];
    assert!(hottest["function"].as_str().unwrap().starts_with("bare+0x"), "{hottest}");
    assert_eq!(hottest["build_id"], "feedc0defeedc0de");
    assert_eq!(faults_in(&asking, "bare"), 100);
}

#[test]
fn a_library_at_an_unloaded_ones_address_has_its_own_names() {
    let Some(rig) = Rig::start() else { return };
    ["first", "other"].iter().for_each(|name| build(&rig, name, "-shared -fPIC"));
    let cgroup = unwinding_faults(&rig);
    let addresses =
        start_in(&rig, &cgroup, "exec $STACKS load=./first load=./other load=./first").finish();
    assert!(addresses.lines().all(|address| addresses.starts_with(address)), "{addresses}");
    assert_eq!((faults_in(&rig, "first"), faults_in(&rig, "other")), (200, 100));
}

#[test]
fn a_library_that_is_rewritten_and_loaded_again_has_its_new_names() {
    let Some(rig) = Rig::start() else { return };
    ["first", "other"].iter().for_each(|name| build(&rig, name, "-shared -fPIC"));
    let cgroup = unwinding_faults(&rig);
    let mut program = start_in(&rig, &cgroup, "exec $STACKS load=./first pause load=./first");
    let address = program.line();
    let program = program.paused();
    assert_eq!(faults_in(&rig, "first"), 100);
    rig.shell("cat other > first");
    let_files_settle();
    assert_eq!(program.resume().finish().trim(), address);
    assert_eq!((faults_in(&rig, "first"), faults_in(&rig, "other")), (100, 100));
}

#[test]
fn a_program_that_is_replaced_before_it_is_noticed_gets_no_name_of_its_successor() {
    let Some(rig) = Rig::start() else { return };
    ["first", "other"].iter().for_each(|name| build(&rig, name, ""));
    let cgroup = unwinding_faults(&rig);
    rig.daemon.signal(Signal::STOP);
    for replace in ["rm app; cp other app", "cat other > app", "cp -p other app"] {
        start_in(&rig, &cgroup, &format!("cp first app; ./app faults; {replace}")).finish();
    }
    let _successor = start_in(&rig, &cgroup, "exec ./app faults pause").paused();
    rig.daemon.signal(Signal::CONT);
    assert_eq!(sum_where(&rig.json("report s"), "function", "other", "/samples"), 100);
}

#[test]
fn names_survive_a_main_threads_exit_an_exec_from_a_thread_and_a_reused_pid() {
    let Some(rig) = Rig::start() else { return };
    ["orphaned", "execed", "successor"].iter().for_each(|name| build(&rig, name, ""));
    let orphaned = Workload::of(&rig.file("orphaned"), "pause orphan").paused();
    let cgroup = Scratch::create();
    cgroup.admit(orphaned.pid());
    let orphaned = orphaned.resume().paused();
    rig.run(&format!("start {cgroup} --name s {UNWIND_EVERY_FAULT}"));
    orphaned.resume().finish();
    start_in(
        &rig,
        &cgroup,
        "$STACKS faults exec-from-thread=./execed; $STACKS reuse-pid=./successor",
    )
    .finish();
    assert_eq!(
        ["orphaned", "execed", "successor", "leaf"].map(|name| faults_in(&rig, name)),
        [100, 100, 100, 200],
        "{}",
        rig.run("report s --format folded")
    );
}

#[test]
fn a_program_whose_exit_record_was_lost_is_let_go() {
    let Some(rig) = Rig::start() else { return };
    build(&rig, "unnoticed", "");
    let cgroup = unwinding_faults(&rig);
    let program = start_in(&rig, &cgroup, "exec ./unnoticed faults pause map-much-code").paused();
    assert_eq!((faults_in(&rig, "unnoticed"), rig.holds_open(&rig.file("unnoticed"))), (100, true));
    rig.daemon.signal(Signal::STOP);
    program.resume().finish();
    rig.daemon.signal(Signal::CONT);
    eventually("the loss to be told", || {
        rig.shell("taskset 1 /bin/true; taskset 2 /bin/true || true");
        (number(&rig.accounting("s")["sideband_lost"]) > 0).then_some(())
    });
    eventually("the file to be closed", || (!rig.holds_open(&rig.file("unnoticed"))).then_some(()));
}

#[test]
fn containers_overlays_and_chroots_each_have_their_own_program_at_one_path() {
    let (Some(rig), Some(_)) = (Rig::start(), tool("runc")) else { return };
    for name in ["red", "blue", "layered", "jailed"] {
        build(&rig, name, &format!("-static -g -Wl,--build-id=0xaa{}", hex::encode(name)));
        let debug = format!("in-{name}/rootfs/usr/lib/debug/.build-id/aa");
        rig.shell(&format!("mkdir -p {debug} in-{name}/rootfs/tmp; strip {name} -o in-{name}/rootfs/app; mv {name} {debug}/{}.debug", hex::encode(name)));
    }
    let cgroup = unwinding_faults(&rig);
    let container = Container::under(&cgroup);
    // Both are pid 1, with a perf map at the same path.
    let running = ["red", "blue"].map(|name| {
        let steps = [
            "/app",
            "faults",
            &format!("generated=made by {name}"),
            "pause",
            "generated=made later",
            "pause",
        ];
        Workload::spawn(
            &mut container.command(&rig.file(&format!("in-{name}")), name, &steps, |_| ()).unwrap(),
        )
        .paused()
    });
    let overlay = "mkdir upper work merged; mount -t overlay -o lowerdir=in-layered/rootfs,upperdir=upper,workdir=work none merged; exec chroot merged /app faults pause";
    let others = [
        format!("exec unshare -m sh -ec '{overlay}'"),
        "exec chroot in-jailed/rootfs /app faults pause".into(),
    ]
    .map(|line| start_in(&rig, &cgroup, &line).paused());
    assert_eq!(
        ["red", "blue", "layered", "jailed"].map(|name| faults_in(&rig, name)),
        [100; 4],
        "{}",
        rig.run("report s --format folded")
    );
    let running = running.map(|program| program.resume().paused());
    let report = rig.json("report s");
    assert_eq!(
        ["made by red", "made by blue", "made later"]
            .map(|name| sum_where(&report, "function", name, "/samples")),
        [100, 100, 200]
    );
    running.into_iter().chain(others).for_each(|program| drop(program.resume().finish()));
}

#[test]
fn a_jitdump_that_is_written_at_the_exit_names_earlier_samples() {
    let Some(rig) = Rig::start() else { return };
    let cgroup = unwinding_faults(&rig);
    let named = || sum_where(&rig.json("report s"), "function", "late", "/samples");
    let program = start_in(&rig, &cgroup, "exec $STACKS dump-late").paused();
    assert_eq!(named(), 0);
    program.resume().finish();
    assert_eq!(named(), 100);
}

#[test]
fn bpf_programs_that_come_and_go_keep_their_own_names() {
    let Some(rig) = Rig::start() else { return };
    let cgroup = Scratch::create();
    rig.run(&format!("start {cgroup} --name s -e cpu-clock -F 1000 --call-graph none"));
    let names = ["first", "second", "third"];
    // The kernel gives each the place of the one before.
    start_in(&rig, &cgroup, "exec $STACKS bpf=first bpf=second bpf=third").finish();
    let report = rig.json("report s --by dso,function");
    let rows: Vec<_> = list(&report["rows"]).iter().filter(|row| row["dso"] == "[bpf]").collect();
    let all: u64 = rows.iter().map(|row| number(&row["samples"])).sum();
    for name in names {
        let own = rows.iter().find(|row| row["function"].as_str().unwrap().ends_with(name));
        assert!(own.is_some_and(|row| number(&row["samples"]) * 6 > all), "{name}: {report}");
    }
    assert_eq!(rows.len(), names.len(), "{report}");
}

#[test]
fn rewriting_a_perf_map_leaves_the_jitdumps_names() {
    let Some(rig) = Rig::start() else { return };
    let cgroup = unwinding_faults(&rig);
    let named = |name| sum_where(&rig.json("report s"), "function", name, "/samples");
    let program =
        start_in(&rig, &cgroup, "exec $STACKS generated=mapped dump-late again pause again pause");
    let map = format!("/tmp/perf-{}.map", program.pid());
    let program = program.paused().resume().paused();
    assert_eq!([named("mapped"), named("late")], [100, 200]);
    std::fs::write(&map, "1 1 x\n").unwrap();
    let _program = program.resume().paused();
    assert_eq!(named("late"), 300);
    std::fs::remove_file(map).unwrap();
}

#[test]
fn the_compilers_own_library_stays_within_the_budget() {
    let (Some(rig), Some(mut rustc)) =
        (Rig::with_config("limits: {symbol_memory: 128 MiB}"), tool("rustc"))
    else {
        return;
    };
    let (cgroup, root) = (Scratch::create(), output_of(rustc.args(["--print", "sysroot"])));
    rig.run(&format!("start {cgroup} --name s -e cpu-clock -F 200"));
    rig.shell("cp $W/runtimes/busy.rs .");
    start_in(
        &rig,
        &cgroup,
        &format!("for i in 1 2 3; do {}/bin/rustc -O --emit obj busy.rs; done", root.trim()),
    )
    .finish();
    let report = rig.json("report s --children");
    assert!(
        list(&report["rows"])
            .iter()
            .any(|row| row["function"].as_str().unwrap().starts_with("rustc_interface::"))
    );
    assert_eq!(report["accounting"]["lost"], 0);
    assert!((1e6..=f64::from(128 << 20)).contains(&rig.metric("cgperf_symbol_bytes").unwrap()));
}

#[test]
fn a_running_programs_split_dwarf_gives_its_inlined_calls() {
    let (Some(rig), Some(_)) = (Rig::start(), cgperf_tests::tool("cc")) else { return };
    let source = "#include <stdio.h>
        volatile char pages[200 << 12] __attribute__((aligned(4096)));
        static inline __attribute__((always_inline)) void touch(int page) { pages[page << 12] = 1; }
        int main() { for (int page = 0; page < 200; page++) touch(page); puts(\"paused\"); fflush(stdout); getchar(); }";
    std::fs::write(rig.file("split.c"), source).unwrap();
    rig.shell("cc -O1 -g -gsplit-dwarf -c split.c; cc split.o -o split");
    let cgroup = crate::unwinding_faults(&rig);
    let _program = crate::start_in(&rig, &cgroup, "exec ./split").paused();
    assert_eq!(crate::touches(&rig, "s"), 200);
}
