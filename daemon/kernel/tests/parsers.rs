use cgperf_kernel::cgroup::{Hierarchy, Layout};
use cgperf_kernel::event::resolve;
use cgperf_kernel::{CpuList, Host, Processor};
use cgperf_record::{AttrFlags, CpuId, Rate};
use proptest::collection::{btree_set, vec};
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;

const V2: &str = "30 1 0:26 / /sys/fs/cgroup rw - cgroup2 none rw\n";
const UNIFIED: &str = "30 1 0:26 / /sys/fs/cgroup/unified rw - cgroup2 none rw\n";
const CPU: &str = "31 1 0:27 / /sys/fs/cgroup/cpu rw - cgroup none rw,cpu,cpuacct\n";
const PERF: &str = "32 1 0:28 / /sys/fs/cgroup/perf_event rw - cgroup none rw,perf_event\n";

#[test]
fn each_kind_of_host_is_recognised() {
    let layout = |mounts: &[&str]| {
        Hierarchy::from_mountinfo(&mounts.concat()).ok().map(|found| found.layout())
    };
    let found =
        [layout(&[V2]), layout(&[CPU, UNIFIED]), layout(&[UNIFIED, CPU, PERF]), layout(&[CPU])];
    assert_eq!(found, [Some(Layout::V2), Some(Layout::Hybrid), Some(Layout::V1), None]);
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 1000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn a_group_means_the_same_however_it_is_spaced_and_cased(
        members in vec((select(vec![("cpu-clock", 0), ("faults", 2), ("cs", 3), ("major-faults", 6)]), 1..1000_u64, any::<bool>()), 2..5),
        space in "[ \t]{0,2}",
    ) {
        let written = members.iter().map(|((name, _), period, shout)| format!("{space}{}/period={period}/{space}", if *shout { name.to_uppercase() } else { name.to_string() }));
        let groups = resolve(&format!("{{{}}}:uS", written.collect::<Vec<_>>().join(",")), &Host::default()).unwrap();
        prop_assert!(groups.len() == 1 && groups[0].leader_reads && groups[0].members.len() == members.len());
        for (event, ((_, config), period, _)) in groups[0].members.iter().zip(members) {
            let attr = &event.placements[0].attr;
            prop_assert_eq!((attr.config[0], event.settings.rate), (config, Some(Rate::Period(period))));
            prop_assert!(attr.flags.contains(AttrFlags::EXCLUDE_KERNEL));
        }
    }

    #[test]
    fn any_event_text_resolves_or_is_refused_with_a_remedy(text in "(cs|cycles|r1|period|name|[{},:/=*'upS0 é]|\\PC){0,10}") {
        prop_assert!(resolve(&text, &Host::default()).err().is_none_or(|error| error.to_string().contains("; ")));
    }

    #[test]
    fn a_processor_is_read_from_among_any_other_lines(family: u8, model: u8, junk in "(model name|flags|:|\t| |\n|0x|\\PC){0,12}") {
        let cpuinfo = format!("vendor_id\t: GenuineIntel\ncpu family\t: {family}\nmodel name\t: x\nmodel\t\t: {model}\n{junk}");
        prop_assert_eq!(Processor::from_cpuinfo(&cpuinfo), Processor::Intel { family: family.into(), model: model.into() });
        prop_assert_eq!(Processor::from_cpuinfo(&junk), Processor::Unknown);
    }

    #[test]
    fn a_cpu_list_round_trips(cpus in btree_set(0..40_u32, 0..20), junk in "[0-9,\\- x]{0,8}") {
        let list: CpuList = cpus.into_iter().map(CpuId).collect();
        prop_assert_eq!(list.to_string().parse::<CpuList>().unwrap(), list);
        prop_assert!(!junk.contains('x') || junk.parse::<CpuList>().is_err());
    }

    #[test]
    fn no_path_leaves_the_hierarchy(typed in "(/sys/fs/cgroup|/|\\.|\\.\\.|a| ){0,8}", junk in "(cgroup2| - | |/|\\PC){0,20}") {
        let hierarchy = Hierarchy::from_mountinfo(&format!("{V2}{junk}")).unwrap();
        if let Ok(path) = hierarchy.parse_path(&typed) {
            let directory = hierarchy.mount().directory_of(&path);
            prop_assert!(directory.starts_with("/sys/fs/cgroup") && directory.iter().all(|part| part != ".."));
        }
    }
}
