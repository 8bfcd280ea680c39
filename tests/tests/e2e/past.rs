//! Slots, pids, builds and lines in the history.

use std::collections::BTreeMap;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::Duration;

use cgperf_history::{Appender, Retention, Span, Store, UnixMs, WINDOW, Window};
use cgperf_tests::{
    Debuginfod, Mount, Rig, Scratch, Spike, Workload, assert_mentions, eventually, has_root,
    number, output_of, repository, tool, words,
};
use rustix::process::Signal;

use crate::{let_files_settle, list, sleep_ms, start_in, touches, unix_ms};

/// `app FEW MANY` makes that many faults in each function, on the lines 3 and 4.
const SOURCE: &str = "#include <stdlib.h>
#define TOUCH(n) for (volatile char *m = malloc((n + 99) << 12), *end = m + (n << 12); m < end;) *(m += 4096) = 1
static inline __attribute__((always_inline)) void helper(long n) { TOUCH(n); }
__attribute__((noipa)) static void many(long n) { TOUCH(n); }
__attribute__((noipa)) static void few(long n) { helper(n); }
int main(int count, char **words) { few(atol(words[1])); many(atol(words[2])); }
";

/// The file `app`, with that build id.
fn build(rig: &Rig, id: &str) {
    std::fs::write(rig.file("app.c"), SOURCE).unwrap();
    rig.shell(&format!("rm -f app; cc -O1 -g -Wl,--build-id=0x{id} app.c -o app"));
    let_files_settle();
}

/// As the shipped config does, it reads no lines.
fn declare(rig: &Rig, cgroup: &Scratch, more: &str) {
    let events = "events: page-faults, period: 1, symbols_only: true, history: true";
    assert!(rig.reload(&format!("sessions:\n  always-on: {{cgroup: {cgroup}, {events}}}\n{more}")));
}

/// Samples by the value of a key, without any directory.
fn by(rig: &Rig, key: &str, subject: &str) -> BTreeMap<String, u64> {
    let report = rig.json(&format!("report {subject} --by {key}"));
    let row = |row: &serde_json::Value| {
        let text = row[key].as_str().map_or_else(|| row[key].to_string(), String::from);
        (text.rsplit('/').next().unwrap().to_owned(), number(&row["samples"]))
    };
    list(&report["rows"]).iter().map(row).collect()
}

#[test]
fn a_spike_is_found_after_a_restart_with_its_line() {
    let Some(mut rig) = Rig::start() else { return };
    let spike = Spike::find_after_restart(&mut rig, &Scratch::create());
    assert_eq!((&*spike.function, &*spike.line), ("burst", Spike::LINE));
    assert!(spike.share >= 0.9, "{}", spike.share);
}

#[test]
fn a_range_within_one_window_has_just_its_own_samples() {
    let Some(mut rig) = Rig::start() else { return };
    let cgroup = Scratch::create();
    declare(&rig, &cgroup, "");
    let marks = [100, 200, 400, 0].map(|faults| {
        sleep_ms(30);
        let mark = unix_ms();
        sleep_ms(30);
        Workload::run(&cgroup, &format!("faults={faults}"));
        mark
    });
    for _ in 0..2 {
        let between = |from: usize, to: usize| {
            touches(&rig, &format!("always-on --since {} --until {}", marks[from], marks[to]))
        };
        assert_eq!(
            [between(0, 1), between(1, 2), between(2, 3), between(1, 3)],
            [100, 200, 400, 600]
        );
        rig.restart(Signal::TERM);
    }
    assert_mentions(&rig.refusal("report always-on --by time --step 15ms"), &["multiple", "100ms"]);
    assert_mentions(&rig.refusal("report always-on --step 1s"), &["--by time"]);
}

#[test]
fn the_past_has_pids_builds_and_addresses_and_two_builds_compare() {
    let (Some(mut rig), Some(mut go)) = (Rig::start(), tool("go")) else { return };
    let cgroup = Scratch::create();
    declare(&rig, &cgroup, "");
    let pids = [("0a0a", "50 50"), ("1b1b", "100 300"), ("2c2c", "100 900")].map(|(id, faults)| {
        build(&rig, id);
        let app = start_in(&rig, &cgroup, &format!("exec ./app {faults}"));
        let pid = app.pid();
        app.finish();
        // The next build takes this one's place, so it must have been read by then.
        rig.run("report always-on");
        sleep_ms(50);
        pid
    });
    rig.restart(Signal::TERM);

    let of_process = by(&rig, "function", &format!("-p {}", pids[1]));
    assert_eq!((of_process["few"], of_process["many"]), (100, 300));
    assert_eq!(
        by(&rig, "pid", "always-on")[&pids[1].to_string()],
        of_process.values().sum::<u64>()
    );
    let builds = by(&rig, "build_id", "always-on");
    assert!(
        (400..410).contains(&builds["1b1b"]) && (1000..1010).contains(&builds["2c2c"]),
        "{builds:?}"
    );
    assert_mentions(&rig.refusal(&format!("report -t {}", pids[1])), &["no tids", "-p"]);

    // Only the last build is still there to give lines.
    let lines = by(&rig, "line", "always-on");
    assert_eq!((lines["app.c:3"], lines["app.c:4"]), (100, 900));
    assert_mentions(&rig.run("report always-on --by line"), &["no debug information", "1b1b"]);
    assert!(rig.run("report always-on --inline --format folded").contains(";few;helper 100\n"));

    rig.run(&format!("report -p {} -o past.pb.gz", pids[2]));
    let raw = output_of(
        go.env("CGO_ENABLED", "0").args(words("tool pprof -raw")).arg(rig.file("past.pb.gz")),
    );
    let location =
        raw.lines().find(|line| line.contains(" many ") && line.contains("app.c:4")).unwrap();
    let address = location.split_whitespace().nth(1).unwrap();
    assert_mentions(&rig.shell(&format!("addr2line -fe app {address}")), &["many", "app.c:4"]);

    let diff = rig.json(&format!("diff {cgroup} --by-build"));
    let ids = ["before", "after"].map(|side| &diff[side]["build"]["exe_build_id"]);
    let many = list(&diff["rows"]).iter().find(|row| row["function"] == "many").unwrap();
    assert_eq!(ids, ["1b1b", "2c2c"]);
    assert_eq!([&many["before"]["samples"], &many["after"]["samples"]], [300, 900]);
    let rate = 900e9 / number(&diff["after"]["elapsed_ns"]) as f64;
    assert!((many["after"]["rate"].as_f64().unwrap() / rate - 1.0).abs() < 1e-9, "{diff}");
}

#[test]
fn debug_information_that_comes_later_names_the_past_but_not_from_another_container() {
    let Some(mut rig) = Rig::start() else { return };
    let top = Scratch::create();
    let [own, other] = ["shop.service", "other.service"].map(|name| top.child(name));
    build(&rig, "feed0123");
    rig.shell("objcopy --only-keep-debug app kept.debug; strip app; objcopy --add-gnu-debuglink=kept.debug app");
    rig.shell("mkdir -p package/.build-id/fe; mv kept.debug package/.build-id/fe/ed0123.debug");
    let_files_settle();
    declare(&rig, &top, "");
    start_in(&rig, &own, "exec ./app 100 300").finish();
    let is_named = |rig: &Rig| {
        let (functions, lines) = (by(rig, "function", &own.path), by(rig, "line", &own.path));
        let counts = [functions.get("many"), lines.get("app.c:4"), lines.get("app.c:3")];
        assert!(
            counts == [None; 3] || counts == [Some(&300), Some(&300), Some(&100)],
            "{functions:?} {lines:?}"
        );
        counts[0].is_some()
    };
    assert!(!is_named(&rig));

    // A container that has the package. The overlay gives it the directory if the host has none.
    let container = |cgroup: &Scratch| {
        let mount = "mount -t overlay -o lowerdir=$PWD/layer:/usr/lib none /usr/lib";
        let line = format!("exec unshare -m sh -ec '{mount}; echo paused; read line'");
        start_in(&rig, cgroup, &line).paused()
    };
    rig.shell("mkdir layer; cp -r package layer/debug");
    let _neighbour = container(&other);
    assert!(!is_named(&rig));
    let redeployed = container(&own);
    assert!(is_named(&rig));
    redeployed.resume().finish();
    assert!(!is_named(&rig));

    rig.shell("cp package/.build-id/fe/ed0123.debug kept.debug");
    assert!(is_named(&rig));

    // With the program gone, only its build id and its layout are left to go by.
    let server = Debuginfod::serving(&rig.file("kept.debug"));
    rig.shell("rm app kept.debug");
    assert!(!is_named(&rig));
    std::fs::write(rig.file("config.yaml"), format!("debuginfod_urls: ['{}']", server.url))
        .unwrap();
    rig.restart(Signal::TERM);
    eventually("the download", || by(&rig, "function", &own.path).get("many").copied());
    assert!(is_named(&rig));
}

#[test]
fn the_first_releases_history_gives_its_report_and_is_summed_up() {
    let Some(mut rig) = Rig::with_config("history: {max_age: 100000d}") else { return };
    let stored = repository().join("daemon/history/tests/version-1");
    rig.shell(&format!("mkdir -p state/history; cp -r {}/shop state/history", stored.display()));
    rig.restart(Signal::TERM);
    let expected = std::fs::read_to_string(stored.join("shop.folded")).unwrap();
    // Debug files that this host has for its C library may give some more names.
    let of_app = |text: &str| {
        let stacks = text.lines().filter(|line| line.contains(";main;"));
        stacks.map(|line| line.split_once(";main;").unwrap().1.to_owned()).collect::<Vec<_>>()
    };
    let report = |rig: &Rig| of_app(&rig.run("report shop --format folded"));
    assert!(!report(&rig).is_empty() && report(&rig) == of_app(&expected));
    eventually("the rollups", || {
        rig.shell("ls state/history/shop").contains(".0.4d").then_some(())
    });
    assert_eq!(
        (report(&rig), number(&rig.json("report shop")["accounting"]["samples"])),
        (of_app(&expected), 2503)
    );
    assert_mentions(&rig.run("list"), &["shop", "only sums"]);
}

#[test]
fn a_power_cut_takes_no_window_from_before_the_last_sync() {
    let (true, Some(mut mkfs)) = (has_root(), tool("mkfs.ext4")) else { return };
    let image = tempfile::NamedTempFile::new().unwrap();
    output_of(mkfs.arg("-qF").arg(image.path()).arg("8M"));
    let mount = |image: &std::path::Path| Mount::new(&format!("-o loop {}", image.display()));
    let retention =
        Retention { max_age: Duration::from_hours(1), max_bytes: 1 << 20, coarsen_after: None };

    let disk = mount(image.path());
    let store = Arc::new(Store::open(disk.path(), retention));
    let mut appender =
        Appender::new(&store, "s", Box::new(|file, at, bytes| file.write_all_at(&bytes, at)));
    // The second adds to a file that has been synced, and the third begins another.
    let starts = [0, 10, 600].map(|seconds| UnixMs(1_800_000_000_000 + 1000 * seconds));
    for (before, &start) in starts.iter().enumerate() {
        let span = Span { start, end: start.plus(WINDOW) };
        appender.append(&Window { span, ..Window::default() }).unwrap();
        store.sync();

        // The image has only what the file system has handed to its device.
        let after_cut = tempfile::NamedTempFile::new().unwrap();
        std::fs::copy(image.path(), after_cut.path()).unwrap();
        let (found, mut windows) = (mount(after_cut.path()), Vec::new());
        let selection = Store::open(found.path(), retention).select("s", Span::ALL);
        let damage = selection.read(|window| windows.push(window.span.start));
        assert_eq!((&windows[..], damage), (&starts[..=before], Vec::new()));
    }
}
