//! What users write beyond the presets, on the hosts whose rules it meets.

use cgperf_kernel::{Host, Need};
use cgperf_proto::Attach;
use cgperf_record::AttrFlags;
use cgperf_tests::assert_mentions;
use cgperfd::plan::{Load, Plan, PlanContext, PmuUser, Role, plan};

use crate::bench::{Bench, spec_of};
use crate::kernel::{Kernel, Version};
use crate::models;

const NEWEST: Version = (7, 3);

fn run_on(host: &str, version: Version, line: &str) -> Result<Plan, String> {
    Bench::new(Kernel::boot(&models::named(host), version)).run(line).map(|running| running.plan)
}

fn record(host: &str, version: Version, options: &str) -> Result<Plan, String> {
    run_on(host, version, &format!("record /db {options}"))
}

/// Each sampler's PMU and precision.
fn precisions(plan: &Plan) -> Vec<(&str, u8)> {
    let members = plan.event_set.groups.iter().flat_map(|group| &group.members);
    let samplers = members.filter(|member| matches!(member.role, Role::Samples(_)));
    samplers.map(|member| (member.pmu.as_deref().unwrap(), member.attr.precision)).collect()
}

#[test]
fn a_trial_finds_the_counters_that_the_watchdog_leaves() {
    let cases: [(_, _, &[Need]); 6] = [
        ("Skylake-SP", 4, &[Need::Instructions, Need::RefCycles]),
        ("Sapphire Rapids", 8, &[Need::Instructions, Need::RefCycles]),
        ("Zen 4", 5, &[]),
        ("Graviton 3", 6, &[Need::Cycles]),
        ("Graviton 4, pseudo-NMI", 6, &[]),
        ("Small Graviton 2 VM", 2, &[Need::Cycles]),
    ];
    for (name, general, fixed) in cases {
        for kernel in models::named(name).kernels() {
            let capacity = kernel.host().capacities.into_values().next().unwrap();
            assert_eq!((capacity.general, &capacity.fixed[..]), (general, fixed), "{name}");
        }
    }
}

#[test]
fn capital_p_is_the_highest_level_that_opens_for_each_event_and_pmu() {
    let cases: [(_, _, &[_]); 9] = [
        ("Ice Lake-SP", "--preset memory", &[("cpu", 3), ("cpu", 3)]),
        ("Sapphire Rapids", "--preset memory", &[("cpu", 2), ("cpu", 3)]),
        ("Alder Lake", "-e mem-loads:P -d", &[("cpu_atom", 3), ("cpu_core", 2)]),
        ("Sapphire Rapids", "-e cycles:P -c 100", &[("cpu", 2)]),
        ("Sapphire Rapids", "-e '{cycles,branches}:P'", &[("cpu", 3), ("cpu", 2)]),
        ("Zen 4", "-e cycles:P", &[("ibs_op", 2)]),
        ("Zen 4", "-e cycles:P -b", &[("cpu", 0)]),
        ("Zen 4", "-e instructions:P", &[("cpu", 0)]),
        ("Graviton 3", "-e cycles:P", &[("armv8_pmuv3_0", 0)]),
    ];
    for (host, options, expected) in cases {
        let plan = record(host, NEWEST, options).unwrap();
        assert_eq!(precisions(&plan), expected, "{host}: {options}");
        assert_eq!(
            plan.notes.concat().contains("is not precise"),
            expected[0].1 == 0,
            "{host}: {options}"
        );
    }
}

#[test]
fn what_works_only_in_some_way_says_so() {
    let cases = [
        ("Zen 2", (5, 10), "-e cycles:p", "before Linux 6.2 IBS takes only host-wide events"),
        ("Zen 4", (6, 12), "-e rc1:pp -c 100003", "The period is 100000"),
        ("Zen 4", NEWEST, "-e cycles:upp", "sampled with IBS"),
        ("Zen 4", (6, 12), "-e cycles:uP", "before Linux 6.14"),
        ("Zen 4", NEWEST, "--preset cache", "misses of the L2 cache"),
        ("Graviton 3", NEWEST, "-e cycles:pp -d", "Arm's counters have no precise mode"),
        ("Graviton 3", NEWEST, "-e cycles:pp -d", "ADDR will be 0"),
        ("A later Intel", NEWEST, "--preset pgo", "It samples all branches"),
        (
            "Skylake-SP",
            (6, 12),
            "--call-graph lbr --attach cgroup",
            "wipes the CPU's records of calls",
        ),
        (
            "Alder Lake",
            NEWEST,
            "-e '{cycles,L1-dcache-load-misses}:S'",
            "CPUs 2-3 have no `L1-dcache-load-misses`",
        ),
    ];
    for (host, version, options, note) in cases {
        assert_mentions(&record(host, version, options).unwrap().notes.join("\n"), &[note]);
    }
}

#[test]
fn what_cannot_work_is_refused_with_its_true_cause() {
    let cases = [
        ("Sapphire Rapids", NEWEST, "-e mem-loads:ppp", "takes at most `pp`"),
        ("Ice Lake-SP", NEWEST, "-e topdown-retiring", "which only count"),
        (
            "Skylake-SP",
            NEWEST,
            "-e '{cycles,branches,branch-misses,cache-misses,cache-references}'",
            "4 general counters free",
        ),
        ("Zen 4", NEWEST, "-e instructions:p", "precise only through IBS"),
        ("Zen 4", NEWEST, "-e cycles:ppp", "IBS goes up to `pp`"),
        ("Zen 4", NEWEST, "-e cycles:p -b", "IBS records no branches"),
        ("Zen 4", NEWEST, "-e '{cycles:p,instructions}:S'", "cannot be in a group"),
        ("Zen 4", NEWEST, "-e ibs_op// -c 128", "-c 144 or more"),
        ("Zen 4", NEWEST, "-e LLC-load-misses", "has no `LLC-load-misses`"),
        ("Zen 4", (6, 12), "-e cycles:up", "before Linux 6.14"),
        ("Zen 4", (6, 1), "-e ibs_op// --attach tasks", "only host-wide events"),
        ("Zen 2", (5, 10), "-e cycles:p -d", "reports no addresses"),
    ];
    for (host, version, options, cause) in cases {
        assert_mentions(&record(host, version, options).unwrap_err(), &[cause, "; "]);
    }
}

#[test]
fn a_missing_event_leaves_the_others_to_count() {
    for target in ["/db", "/system.slice"] {
        let plan =
            run_on("Zen 4", NEWEST, &format!("stat {target} -e cycles,LLC-load-misses,branches"))
                .unwrap();
        assert_eq!(plan.not_supported, [1]);
    }
}

#[test]
fn slots_leads_however_its_group_was_written() {
    let lines = [
        "stat /db -e topdown-retiring,cycles,topdown-be-bound",
        "stat /system.slice -e cycles,topdown-retiring,slots",
        "record /db -e '{slots,cycles,topdown-retiring}:S'",
        "record /db -e '{cycles,topdown-retiring,slots}:S' --attach cgroup",
    ];
    for (host, line) in
        ["Ice Lake-SP", "Alder Lake"].into_iter().flat_map(|host| lines.map(|line| (host, line)))
    {
        let plan = run_on(host, NEWEST, line).unwrap();
        assert_eq!(
            plan.schema.events.iter().filter(|event| event.name.starts_with("slots")).count(),
            1,
            "{line}"
        );
    }
}

#[test]
fn calls_are_recorded_by_each_threads_own_events_where_others_would_lose_them() {
    let attach = |version| record("Skylake-SP", version, "--call-graph lbr").unwrap().attach;
    assert_eq!(
        [(5, 10), (6, 12), NEWEST].map(attach),
        [Attach::Tasks, Attach::Tasks, Attach::Cgroup]
    );
}

#[test]
fn the_modifier_i_opens_on_every_pmu() {
    for host in ["Graviton 3", "Zen 4", "Sapphire Rapids"] {
        for line in [
            "record /db -e cycles:I",
            "stat / -e cycles:I",
            "record /db -e '{cycles,instructions}:SI'",
        ] {
            run_on(host, NEWEST, line).unwrap();
        }
        assert!(
            run_on(host, NEWEST, "record / -e cycles:PI").unwrap().schema.layouts[0]
                .drops_idle_loop
        );
    }
}

#[test]
fn the_always_on_clock_leaves_the_idle_task_to_the_daemon_where_that_knows_the_kernels_code() {
    let model = models::named("Zen 4");
    let bench = Bench::new(Kernel::boot(&model, NEWEST));
    let spec = &bench.config.sessions["always-on"];
    for knows in [true, false] {
        let interrupt_code = knows.then_some(1..2).into_iter().collect();
        let plan = plan(spec, &PlanContext { interrupt_code, ..bench.context(spec) }).unwrap();
        let layout = &plan.schema.layouts[0];
        let says_so = plan.notes.concat().contains("also leaves out the interrupts' work");
        assert_eq!(
            [
                layout.drops_idle_loop,
                !layout.attr.flags.contains(AttrFlags::EXCLUDE_IDLE),
                !says_so
            ],
            [knows; 3]
        );
    }
}

#[test]
fn the_shipped_sessions_leave_isolated_cpus_alone_and_say_so() {
    for (name, version) in [("Alder Lake", NEWEST), ("Skylake-SP", (5, 10))] {
        let model = models::named(name);
        let mut bench = Bench::new(Kernel::boot(&model, version));
        bench.host =
            Host { isolated: "1-3".parse().unwrap(), tickless: "3".parse().unwrap(), ..bench.host };
        for session in ["always-on", "counters"] {
            let plan = Bench::declared(&bench.kernel, &bench.host, &bench.config, session);
            assert_eq!(plan.event_set.cpus().to_string(), "0");
            assert_mentions(&plan.notes.concat(), &["CPUs 1-3 are isolated"]);

            bench.config.sessions.get_mut(session).unwrap().include_isolated = true;
            assert_eq!(
                Bench::declared(&bench.kernel, &bench.host, &bench.config, session)
                    .event_set
                    .cpus()
                    .len(),
                4
            );
        }
        let spec = spec_of("record /db -e cycles").unwrap();
        assert_mentions(
            &plan(&spec, &bench.context(&spec)).unwrap().notes.concat(),
            &["restarts the timer tick on all nohz_full CPUs (3)"],
        );
    }
}

#[test]
fn a_session_that_holds_counters_is_neither_starved_nor_doubled() {
    let model = models::named("Zen 4");
    let bench = Bench::new(Kernel::boot(&model, NEWEST));
    let beside = |first: &str, second: &str| {
        let pmu_users = vec![PmuUser {
            name: "first".into(),
            demands: bench.run(first).unwrap().plan.demands,
            gives_way: false,
        }];
        let spec = spec_of(second).unwrap();
        plan(
            &spec,
            &PlanContext { load: Load { pmu_users, ..Load::default() }, ..bench.context(&spec) },
        )
        .map(|plan| plan.attach)
    };
    let (stat, four) =
        ("stat /system.slice", "record /db -e '{cycles,instructions,branches,branch-misses}:S'");
    assert_eq!(beside(stat, stat).unwrap(), Attach::Shared);
    assert_eq!(
        beside(stat, "stat /system.slice -e cache-misses,cache-references").unwrap(),
        Attach::Cgroup
    );
    assert_eq!(beside(four, stat).unwrap(), Attach::Cgroup);
    let pinned = "stat /db -e '{cycles,instructions,branches}:D'";
    assert_mentions(&beside(pinned, four).unwrap_err().message, &["beside those of `first`"]);
    assert_mentions(&beside(stat, four).unwrap_err().message, &["beside those of `first`"]);
}

#[test]
fn a_threads_own_group_is_not_left_behind_those_of_a_cpu() {
    let model = models::named("Zen 2");
    let four = "-e '{cycles,instructions,branches,branch-misses}:S'";
    let old = Bench::new(Kernel::boot(&model, (5, 10)));
    assert!(
        old.run(&format!("record /db {} --attach tasks", four.replace(":S", "")))
            .unwrap()
            .displaces_counters
    );

    let bench = Bench::new(Kernel::boot(&model, NEWEST));
    let attach_beside = |other: &str| {
        let demands =
            bench.run(&format!("stat {other} -e cycles,instructions")).unwrap().plan.demands;
        let load = Load {
            pmu_users: vec![PmuUser { name: "other".into(), demands, gives_way: false }],
            ..Load::default()
        };
        let spec = spec_of(&format!("record /db {four}")).unwrap();
        plan(&spec, &PlanContext { load, ..bench.context(&spec) }).unwrap().attach
    };
    assert_eq!(["/db", "/api"].map(attach_beside), [Attach::Cgroup, Attach::Tasks]);
}

#[test]
fn events_that_can_use_only_some_counters_take_turns_for_those() {
    let five = "L1-dcache-loads,L1-dcache-load-misses,LLC-loads,LLC-load-misses,dTLB-load-misses";
    let stat = run_on("Ice Lake-SP", NEWEST, &format!("stat /system.slice -e {five}")).unwrap();
    assert_eq!(stat.attach, Attach::Cgroup);
    let group = record("Ice Lake-SP", NEWEST, &format!("-e '{{cycles,{five}}}:S'")).unwrap();
    assert_eq!(group.event_set.groups.len(), 2);
}

#[test]
fn two_declared_sessions_that_count_do_not_both_pin_their_counters() {
    let model = models::named("Zen 4");
    let bench = Bench::new(Kernel::boot(&model, NEWEST));
    let demands = Bench::declared(&bench.kernel, &bench.host, &bench.config, "counters").demands;
    let pmu_users = vec![PmuUser { name: "counters".into(), demands, gives_way: true }];
    let spec =
        spec_of("stat /system.slice -e branches,branch-misses,cache-references,cache-misses")
            .unwrap();
    let attach = |declared| {
        let load = Load { pmu_users: pmu_users.clone(), ..Load::default() };
        plan(&spec, &PlanContext { load, declared, ..bench.context(&spec) }).unwrap().attach
    };
    assert_eq!([true, false].map(attach), [Attach::Cgroup, Attach::Shared]);
}

#[test]
fn a_group_has_the_same_members_in_a_recording_on_each_core_type() {
    let plan =
        record("Alder Lake", NEWEST, "-e '{cycles,L1-dcache-load-misses,instructions}:S'").unwrap();
    let lengths: Vec<_> =
        plan.schema.samplers().map(|it| it.reads.iter().flatten().count()).collect();
    assert_eq!(lengths, [2, 3]);
    assert_eq!(plan.schema.members_read()[0], [0, 2, 1]);
}
