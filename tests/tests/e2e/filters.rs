use cgperf_tests::{
    Rig, Scratch, Workload, assert_mentions, assert_within, kernel_is_at_least, number, skip,
    sum_where,
};

use crate::{lines_of, list, total};

/// Where a filter can run on this kernel.
fn places() -> &'static [&'static str] {
    if kernel_is_at_least(6, 3) { &["kernel", "daemon"] } else { &["daemon"] }
}

#[test]
fn an_address_range_keeps_exactly_its_pages() {
    let Some(rig) = Rig::start() else { return };
    for place in places() {
        let cgroup = Scratch::create();
        let mut workload = Workload::start(&cgroup, "region=300");
        let base: u64 = workload.line().parse().unwrap();
        let (workload, low, high) = (workload.paused(), base + 100 * 4096, base + 200 * 4096);
        rig.run(&format!("start {cgroup} --name {place} -e minor-faults -c 1 --filter 'addr >= {low:#x}, ADDR<{high}' --filter-in {place}"));
        workload.resume().finish();
        let session = rig.json(&format!("stop {place}"));
        let mut pages: Vec<_> = list(&rig.json(&format!("report {place} --by page"))["rows"])
            .iter()
            .map(|row| number(&row["page"]))
            .collect();
        pages.sort();
        assert!(pages.into_iter().eq((low..high).step_by(4096)));
        let accounting = &session["accounting"];
        assert_eq!(
            (&session["filter_in"], &accounting["samples"]),
            (&(*place).into(), &100.into())
        );
        assert_eq!(
            100 + number(&accounting["filtered"]),
            number(&accounting["counted"]["minor-faults"])
        );
    }
}

#[test]
fn a_page_size_filter_finds_just_the_huge_pages() {
    let Some(rig) = Rig::start() else { return };
    if std::fs::read_to_string("/sys/kernel/mm/transparent_hugepage/enabled")
        .is_ok_and(|modes| modes.contains("[never]"))
    {
        return skip("it needs transparent huge pages").unwrap_or(());
    }
    if !kernel_is_at_least(5, 12) {
        let cgroup = Scratch::create();
        let line = format!("start {cgroup} -e minor-faults --filter 'data_pgsz == 2M'");
        return assert_mentions(&rig.refusal(&line), &["Linux 5.12"]);
    }
    for place in places() {
        let cgroup = Scratch::create();
        rig.run(&format!("start {cgroup} --name {place} -e minor-faults -c 1 --filter 'data_pgsz == 2M' --filter-in {place}"));
        let base: u64 = Workload::run(&cgroup, "faults=500 huge=3").parse().unwrap();
        let mut pages: Vec<_> = list(&rig.json(&format!("report {place} --by addr"))["rows"])
            .iter()
            .map(|row| number(&row["addr"]))
            .collect();
        pages.sort();
        assert_eq!(pages, [0, 1, 2].map(|page| base + (page << 21)));
    }
}

#[test]
fn users_and_cgroups_select_the_same_samples_in_both_places() {
    let Some(rig) = Rig::start() else { return };
    for place in places() {
        let cgroup = Scratch::create();
        let (inner, other) = (cgroup.child("inner"), cgroup.child("other"));
        let deep = inner.child("deep");
        let filter = format!("uid == 4321 || gid == 1234, cgroup == {inner}");
        let workloads =
            [(&deep, 4321, 100), (&inner, 1234, 20), (&other, 4321, 3), (&inner, 7, 4000)].map(
                |(cgroup, user, faults)| {
                    Workload::start(cgroup, &format!("uid={user} pause faults={faults} pause"))
                        .paused()
                },
            );
        rig.run(&format!("start {cgroup} --name {place} -e minor-faults -c 1 --filter '{filter}' --filter-in {place}"));
        let _alive = workloads.map(|workload| workload.resume().paused());
        assert_eq!(
            sum_where(&rig.json(&format!("report {place}")), "function", "touch", "/samples"),
            120,
            "{place}"
        );
    }
}

#[test]
fn the_plan_says_where_a_filter_runs_and_never_falls_back_unasked() {
    let Some(rig) = Rig::start() else { return };
    let cgroup = Scratch::create();
    let start = format!("start {cgroup} -e cpu-clock --filter 'cpu == 0' --dry-run");
    assert_eq!(rig.json(&start)["filter_in"], places()[0]);
    assert_eq!(rig.json(&format!("{start} --attach shared"))["filter_in"], "daemon");
    assert_mentions(
        &rig.refusal(&format!("{start} --attach shared --filter-in kernel")),
        &["share its events", "--filter-in daemon"],
    );
    if !kernel_is_at_least(6, 3) {
        assert_mentions(&rig.run(&start), &["The filter runs in the daemon", "Linux 6.3"]);
        assert_mentions(&rig.refusal(&format!("{start} --filter-in kernel")), &["Linux 6.3"]);
    }
    assert_mentions(
        &rig.refusal(&format!("start {cgroup} -e cpu-clock --filter 'cpu == 0, weight > 1'")),
        &["cannot supply", "\n            ^^^^^^"],
    );
    assert_mentions(
        &rig.refusal(&format!("start {cgroup} --filter 'cgroup == {cgroup}/typo'")),
        &["there is no cgroup", "^^^"],
    );
}

#[test]
fn a_streams_filter_narrows_that_stream_alone() {
    let Some(rig) = Rig::start() else { return };
    let cgroup = Scratch::create();
    let both =
        [70, 30].map(|faults| Workload::start(&cgroup, &format!("pause faults={faults}")).paused());
    rig.run(&format!("start {cgroup} --name s -e page-faults -c 1"));
    let readers = [
        rig.subscribe("s", &format!("--filter 'pid == {}'", both[1].pid()), 1),
        rig.subscribe("s", "", 2),
    ];
    assert_mentions(&rig.refusal("stream s --filter 'addr > 0'"), &["do not have `addr`"]);
    drop(both.map(|workload| workload.resume().finish()));
    rig.run("stop s");
    let touches = readers.map(|reader| {
        lines_of(&reader.finish().0)
            .iter()
            .filter(|sample| sample["stack"][0]["function"] == "touch")
            .count()
    });
    assert_eq!(touches, [30, 100]);
}

#[test]
fn the_counts_of_rejected_samples_go_to_no_kept_one() {
    let Some(rig) = Rig::start() else { return };
    let cgroup = Scratch::create();
    let workload = Workload::start(
        &cgroup,
        "pause pin=1 faults=20000 compute=50 pin=0 faults=5000 compute=50",
    )
    .paused();
    rig.run(&format!("start {cgroup} --name s --preset faults --filter 'cpu == 0'"));
    workload.resume().finish();
    let report = rig.json("report s --by cpu,function");
    assert_within(1.0, sum_where(&report, "function", "[filtered]", "/values/page-faults"), 20_000);
    assert_within(2.0, sum_where(&report, "cpu", 0, "/values/page-faults"), 5000);
    assert_within(1.0, total(&report, "/values/page-faults"), 25_000);
}

/// No event here can supply the terms of memory, so this goes to the verifier without the daemon.
#[test]
fn the_verifier_accepts_every_term_and_operator() {
    use cgperf_filter::{Ancestor, Filter, KernelLayout, TERMS, Target};
    use cgperf_kernel::bpf::ProgramKind;
    use cgperf_programs::{Job, Tallies};

    let layout =
        KernelLayout::from_btf(&std::fs::read("/sys/kernel/btf/vmlinux").unwrap_or_default());
    assert_eq!(layout.is_some(), kernel_is_at_least(6, 3));
    let (Some(layout), true) = (layout, cgperf_tests::has_root()) else { return };
    let (tallies, cgroups) =
        (Tallies::new(1, 1).unwrap(), [Ancestor { level: 1, id: Default::default() }; 64]);
    let target = Target { layout: &layout, attr: &Default::default(), cgroups: &cgroups };
    let comparisons = TERMS.iter().flat_map(|term| {
        let operators = ["==", "!=", ">", ">=", "<", "<=", "&"]
            .into_iter()
            .take(if term.name == "cgroup" { 2 } else { 7 });
        operators.map(|operator| {
            format!(
                "{} {operator} {}",
                term.name,
                term.constants.first().map_or("1", |(name, _)| name)
            )
        })
    });
    let longest = [["mem_lvl > l1"; 64].join(" || "), ["mem_lvl != l2 || uid > 1"; 32].join(",")];
    for text in comparisons.chain(longest) {
        let filter = Filter::parse(&text).unwrap();
        Job {
            tallies: &tallies,
            layout: 0,
            cgroups: None,
            filter: Some((&filter, &target)),
            copying: None,
        }
        .load(ProgramKind::PerfEvent)
        .unwrap_or_else(|error| panic!("{text}: {error}"));
    }
}
