//! A profiled program chooses its files, and must not be able to harm the daemon with them.

use cgperf_tests::{Rig, assert_mentions, sum_where};

use crate::names::build;
use crate::{faults_in, start_in, unwinding_faults};

#[test]
fn hostile_paths_and_symbols_stay_text() {
    let Some(rig) = Rig::start() else { return };
    build(&rig, "victim", "");
    rig.shell(r#"name=$(printf '<script>;\033[2J\n\377x'); objcopy --redefine-sym "victim=$name" victim "hostile$name""#);
    let cgroup = unwinding_faults(&rig);
    start_in(&rig, &cgroup, "exec ./hostile* faults").finish();
    assert_eq!(
        sum_where(&rig.json("report s"), "function", "<script>;\u{1b}[2J\n\u{fffd}x", "/samples"),
        100
    );
    for options in ["--by dso,function", "--format folded", "--format svg"] {
        let text = rig.run(&format!("report s {options}"));
        assert!(!text.contains('\u{1b}') && !text.contains("\n\u{fffd}"), "{options}");
    }
    assert!(!rig.run("report s --format svg").contains("<script>:"));
}

#[test]
fn a_library_that_is_cut_or_overwritten_after_it_ran_gives_no_wrong_name() {
    let Some(rig) = Rig::start() else { return };
    build(&rig, "intact", "-g -shared -fPIC");
    build(&rig, "impostor", "-g -shared -fPIC");
    let cgroup = unwinding_faults(&rig);
    let damage = [
        "truncate -s 0 $L",
        "truncate -s 5000 $L",
        "cat impostor > $L",
        "dd if=/dev/urandom of=$L bs=1k seek=1 count=40 conv=notrunc status=none",
    ];
    for (index, damage) in damage.iter().cycle().take(24).enumerate() {
        start_in(
            &rig,
            &cgroup,
            &format!("L=./copy{index}; cp intact $L; $STACKS load=$L; {damage}"),
        )
        .finish();
    }
    start_in(&rig, &cgroup, "$STACKS faults").finish();
    let report = rig.json("report s");
    assert_eq!(
        (sum_where(&report, "function", "impostor", "/samples"), faults_in(&rig, "leaf")),
        (0, 100)
    );
}

#[test]
fn a_perf_map_that_is_huge_a_fifo_or_a_link_to_the_host_is_not_read() {
    let Some(rig) = Rig::start() else { return };
    build(&rig, "app", "-static");
    rig.shell(
        "mkdir -p jail/tmp; mv app jail; echo '0 7fffffffffff secret of the host' > host.map",
    );
    let (cgroup, host) = (unwinding_faults(&rig), rig.file("host.map"));
    let traps = [
        "mkfifo",
        "truncate -s 1T",
        "ln -s ../../host.map",
        &format!("ln -s {}", host.display()),
        "cp host.map",
    ];
    for (index, trap) in traps.iter().enumerate() {
        let program = start_in(
            &rig,
            &cgroup,
            &format!("{trap} jail/tmp/perf-$$.map && exec chroot jail /app generated pause"),
        )
        .paused();
        // The last is really the program's own, and shows that the others would have been read.
        assert_eq!(rig.run("report s").contains("secret"), index == traps.len() - 1, "{trap}");
        program.resume().finish();
    }
    assert_mentions(&rig.run("report s --by dso"), &["[jit:"]);
}
