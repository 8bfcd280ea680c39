use cgperf_tests::{
    Rig, Scratch, Workload, assert_mentions, assert_within, eventually, group_recording,
    kernel_is_at_least, number, sum_where,
};
use rustix::process::Signal;
use serde_json::Value;

use crate::{lines_of, list, total};

const FAULTS: &str = "/values/page-faults";

/// The plan's own choice, and the stand-in where that is another.
fn modes() -> &'static [&'static str] {
    if kernel_is_at_least(6, 12) { &["", "--attach cgroup"] } else { &[""] }
}

fn start(rig: &Rig, cgroup: &Scratch, options: &str) {
    let session =
        rig.json(&format!("start {cgroup} --name s -e '{{cpu-clock,page-faults}}:S' {options}"));
    let in_tasks_mode = kernel_is_at_least(6, 12) && !options.contains("--attach");
    assert_eq!(session["attach"], if in_tasks_mode { "tasks" } else { "cgroup" });
}

/// In `tasks` mode, threads that are moved in are covered after a short delay.
fn await_coverage(rig: &Rig, threads: u64) {
    let is_covered = |session: Value| {
        session["attach"] == "cgroup" || number(&session["accounting"]["late_threads"]) >= threads
    };
    eventually("the threads to be covered", || is_covered(rig.json("show s")).then_some(()));
}

fn check_pair(rig: &Rig) {
    rig.run("stop s");
    let report = rig.json("report s --by comm,function");
    for (comm, faults) in [("small", 10_000), ("large", 50_000)] {
        let sampled = list(&report["rows"])
            .iter()
            .filter(|row| row["comm"] == comm && row["function"] != "[unattributed]");
        let sampled: u64 = sampled.map(|row| number(&row["values"]["page-faults"])).sum();
        assert!(sampled.abs_diff(faults) <= faults / 100, "{comm} has {sampled} in\n{report}");
    }
    assert_eq!(total(&report, FAULTS), number(&report["accounting"]["counted"]["page-faults"]));
    rig.run("rm s");
}

#[test]
fn threads_that_were_there_first_get_their_own_counts() {
    let Some(rig) = Rig::start() else { return };
    for (mode, migrates) in modes().iter().flat_map(|mode| [(mode, 0), (mode, 1)]) {
        let cgroup = Scratch::create();
        let workload = Workload::start(&cgroup, &format!("pair={migrates}")).paused();
        start(&rig, &cgroup, mode);
        workload.resume().finish();
        check_pair(&rig);
    }
}

#[test]
fn threads_that_are_moved_in_get_their_own_counts() {
    let Some(rig) = Rig::start() else { return };
    for mode in modes() {
        let cgroup = Scratch::create();
        let workload = Workload::outside("pair=0").paused();
        start(&rig, &cgroup, mode);
        cgroup.admit(workload.pid());
        await_coverage(&rig, 3);
        workload.resume().finish();
        check_pair(&rig);
    }
}

#[test]
fn threads_that_start_later_get_their_own_counts() {
    let Some(rig) = Rig::start() else { return };
    for mode in modes() {
        let cgroup = Scratch::create();
        let workload = Workload::start(&cgroup, "pause pair=1").paused();
        start(&rig, &cgroup, mode);
        workload.resume().paused().resume().finish();
        check_pair(&rig);
    }
}

#[test]
fn with_long_phases_a_function_that_only_computes_gets_next_to_no_faults() {
    let Some(rig) = Rig::start() else { return };
    let cgroup = Scratch::create();
    let workload = Workload::start(&cgroup, "pause faults=100000 compute=500").paused();
    start(&rig, &cgroup, "-F 997");
    workload.resume().finish();
    let report = rig.json("report s");
    assert_within(1.0, total(&report, FAULTS), 100_000);
    assert!(sum_where(&report, "function", "only_computes", FAULTS) < 2000, "{report}");
    assert_mentions(
        &rig.run("report s"),
        &["faults_per_cpu_second", "phases longer than the sampling period"],
    );
    let folded = rig.run("report s --format folded --weight-by page-faults");
    assert_eq!(
        folded
            .lines()
            .map(|line| line.rsplit(' ').next().unwrap().parse::<u64>().unwrap())
            .sum::<u64>(),
        total(&report, FAULTS)
    );
}

#[test]
fn for_brief_threads_attributed_plus_unattributed_is_the_total() {
    let Some(rig) = Rig::start() else { return };
    for mode in modes() {
        let cgroup = Scratch::create();
        let workload = Workload::start(&cgroup, "pause brief-threads=300").paused();
        start(&rig, &cgroup, mode);
        let reader = rig.subscribe("s", "", 1);
        workload.resume().finish();
        let accounting = rig.json("stop s")["accounting"].take();
        let carried: u64 = lines_of(&reader.finish().0)
            .iter()
            // After a lost reading a sample has none, and they are unattributed.
            .filter_map(|sample| sample["counters"]["page-faults"].as_u64())
            .sum();
        let [counted, unattributed] =
            ["counted", "unattributed"].map(|key| number(&accounting[key]["page-faults"]));
        assert_within(1.0, counted, 30_000);
        assert_eq!(carried + unattributed, counted);
        let report = rig.json("report s --by tid,function");
        assert_eq!(sum_where(&report, "function", "[unattributed]", FAULTS), unattributed);
        let mut tids: Vec<_> =
            list(&report["rows"]).iter().filter_map(|row| row["tid"].as_u64()).collect();
        tids.sort();
        tids.dedup();
        assert!(
            tids.iter().all(|&tid| sum_where(&report, "tid", tid, FAULTS) < 150),
            "a thread got another's faults: {report}"
        );
        rig.run("rm s");
    }
}

#[test]
fn counts_across_a_loss_go_to_no_sample() {
    let Some(rig) = Rig::start() else { return };
    for mode in modes() {
        let cgroup = Scratch::create();
        let workload =
            Workload::start(&cgroup, "pin=0 pause compute=300 faults=20000 pause compute=200")
                .paused();
        start(&rig, &cgroup, &format!("-F 997 --ring-size 4KiB {mode}"));
        rig.daemon.signal(Signal::STOP);
        let workload = workload.resume().paused();
        rig.daemon.signal(Signal::CONT);
        workload.resume().finish();
        rig.run("stop s");
        let report = rig.json("report s");
        assert!(number(&report["accounting"]["lost"]) > 100, "{report}");
        assert_within(1.0, sum_where(&report, "function", "[unattributed]", FAULTS), 20_000);
        assert_within(1.0, total(&report, FAULTS), 20_000);
        rig.run("rm s");
    }
}

/// The sums of `cpu-clock` and `page-faults` in a recording with these running totals.
fn imported_sums(rig: &Rig, is_inherited: bool, totals: &[[u64; 2]]) -> [u64; 2] {
    std::fs::write(rig.file("group.data"), group_recording(is_inherited, totals)).unwrap();
    rig.run("import group.data --name s");
    let report = rig.json("report s");
    rig.run("rm s");
    ["/values/cpu-clock", FAULTS].map(|event| total(&report, event))
}

#[test]
fn a_total_that_steps_back_is_not_counted_again() {
    let Some(rig) = Rig::start() else { return };
    let clock_steps_back = [[1000, 10], [2000, 20], [1999, 20], [3000, 30]];
    let readings_swapped = [[1000, 10], [2001, 21], [2000, 20], [3000, 30]];
    let starts_below_zero = [[u64::MAX, 0], [3000, 30]];
    for totals in [&clock_steps_back[..], &readings_swapped, &starts_below_zero] {
        for is_inherited in [false, true] {
            assert_eq!(imported_sums(&rig, is_inherited, totals), [3000, 30], "{totals:?}");
        }
    }
}

#[test]
fn a_tid_that_is_reused_unannounced_counts_from_zero() {
    let Some(rig) = Rig::start() else { return };
    let totals = [[1000, 10], [2000, 20], [3000, 30], [1000, 40], [2000, 50]];
    assert_eq!(imported_sums(&rig, true, &totals), [3000 + 2000, 30 + 50]);
}

#[test]
fn a_process_that_is_moved_out_stops_counting() {
    let Some(rig) = Rig::start() else { return };
    let (cgroup, elsewhere) = (Scratch::create(), Scratch::create());
    let workload =
        Workload::start(&cgroup, "pause faults=5000 compute=50 pause faults=20000 compute=50")
            .paused();
    start(&rig, &cgroup, "");
    let workload = workload.resume().paused();
    let pid = workload.pid();
    elsewhere.admit(pid);
    workload.resume().finish();
    rig.run("stop s");
    assert_within(1.0, sum_where(&rig.json("report s --by pid"), "pid", pid, FAULTS), 5000);
}

#[test]
fn threads_forked_during_the_attach_are_counted_once() {
    let Some(rig) = Rig::start() else { return };
    let cgroup = Scratch::create();
    let _forker = Workload::start(&cgroup, "sleeping-threads=20 brief-threads=1000000");
    for _ in 0..5 {
        start(&rig, &cgroup, "");
        eventually("some threads", || {
            (number(&rig.accounting("s")["counted"]["page-faults"]) > 3000).then_some(())
        });
        let report = rig.json("report s --by tid");
        assert!(
            list(&report["rows"])
                .iter()
                .all(|row| row["tid"].is_null() || number(&row["values"]["page-faults"]) < 150),
            "{report}"
        );
        rig.run("rm s");
    }
}

#[test]
fn over_its_cost_tasks_mode_gives_way_and_the_plan_says_so() {
    let Some(rig) = Rig::with_config("limits: {tasks_descriptors: 10}") else { return };
    let cgroup = Scratch::create();
    let mut workload = Workload::start(&cgroup, "sleeping-threads=20 pause");
    workload.line();
    let plan = rig.json(&format!("start {cgroup} --preset faults --dry-run"));
    assert_eq!(plan["attach"], "cgroup");
    assert_mentions(
        &plan["notes"].to_string(),
        &[if kernel_is_at_least(6, 12) { "limits.tasks_descriptors" } else { "Linux 6.12" }],
    );
}

#[test]
fn a_fork_storm_leaves_no_descriptor_behind() {
    let Some(rig) = Rig::start() else { return };
    let cgroup = Scratch::create();
    let workload = Workload::start(&cgroup, "pause empty-threads=10000 pause").paused();
    start(&rig, &cgroup, "");
    let events = || {
        let descriptors =
            std::fs::read_dir(format!("/proc/{}/fd", rig.daemon.0.id())).unwrap().flatten();
        descriptors
            .filter(|entry| {
                entry
                    .path()
                    .read_link()
                    .is_ok_and(|target| target.to_string_lossy().contains("perf_event"))
            })
            .count()
    };
    let before = events();
    let mut workload = workload.resume();
    workload.line();
    eventually("events to be closed", || (events() == before).then_some(()));
    assert_eq!(rig.json("show s")["state"], "running");
}

/// Some kernels give all samples of one context switch the ids and the size of the first.
#[test]
fn groups_that_are_read_at_the_same_switches_keep_their_own_counts() {
    let Some(rig) = Rig::start() else { return };
    let cgroup = Scratch::create();
    let workload = Workload::start(&cgroup, "pair=0").paused();
    rig.run(&format!("start {cgroup} --name one -e '{{cpu-clock,page-faults}}:S'"));
    rig.run(&format!(
        "start {cgroup} --name two -e '{{cpu-clock,minor-faults}}:S,{{task-clock,major-faults}}:S'"
    ));
    rig.run(&format!("start {cgroup} --name switches -e context-switches --call-graph fp"));
    workload.resume().finish();
    for (name, event) in [("one", "page-faults"), ("two", "minor-faults")] {
        let accounting = rig.json(&format!("stop {name}"))["accounting"].take();
        assert_eq!(accounting["malformed"], 0, "{name}");
        let report = rig.json(&format!("report {name} --by comm"));
        for (comm, faults) in [("small", 10_000), ("large", 50_000)] {
            assert_within(
                1.0,
                sum_where(&report, "comm", comm, &format!("/values/{event}")),
                faults,
            );
        }
    }
    assert_eq!(rig.json("stop switches")["accounting"]["malformed"], 0);
}
