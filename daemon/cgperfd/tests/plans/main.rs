//! Plans for hardware that is described to the planner through a made-up sysfs.

mod captures;

use cgperf_kernel::cgroup::CgroupPath;
use cgperf_kernel::event::VendorEvents;
use cgperf_kernel::{BranchUnit, Features, Host, Pmu, Privileges, Refused, Scope, Trials};
use cgperf_proto::{Attach, FilterPlace, SessionSpec};
use cgperf_record::{Attr, BranchFilter, CpuId, SampleFields};
use cgperfd::config::Config;
use cgperfd::plan::{Plan, PlanContext, Target, plan, with_preset};

const INTEL: &str = "cpu/type=4 cpu/format/event=config:0-7 cpu/format/umask=config:8-15 cpu/format/cmask=config:24-31 \
    cpu/format/ldlat=config1:0-15 cpu/events/mem-loads=event=0xcd,umask=0x1,ldlat=3 cpu/caps/branches=32 cpu/caps/max_precise=3";
const COUNTERS: &str = "cpu/caps/branch_counter_nr=4 cpu/caps/branch_counter_width=2";
const AMD: &str =
    "cpu/type=4 cpu/format/event=config:0-7,32-35 cpu/caps/branches=16 ibs_op/type=11";
const HYBRID: &str = "cpu_core/type=4 cpu_core/cpus=0-3 cpu_atom/type=7 cpu_atom/cpus=4-7";

/// These hosts have no drivers. `tests/hosts` has some that do.
struct OpensAnything;

impl Trials for OpensAnything {
    fn refusal(&self, _: &[Attr], _: Scope<'_>, _: CpuId) -> Option<Refused> {
        None
    }

    fn runs(&self, _: &[Attr], _: CpuId) -> bool {
        true
    }
}

fn context<'a>(host: &'a Host, config: &'a Config, target: Target) -> PlanContext<'a> {
    PlanContext { trials: &OpensAnything, ..PlanContext::new(host, &config.limits, target) }
}

fn host_with(files: &str) -> Host {
    let devices = tempfile::tempdir().unwrap();
    for (path, content) in files.split_whitespace().map(|file| file.split_once('=').unwrap()) {
        std::fs::create_dir_all(devices.path().join(path).parent().unwrap()).unwrap();
        std::fs::write(devices.path().join(path), content).unwrap();
    }
    Host {
        pmus: Pmu::read_all(devices.path()),
        branch_unit: if files.contains("ibs_op") { BranchUnit::AmdLbr } else { BranchUnit::Lbr },
        architecture: "x86_64".into(),
        kernel: "6.12.0".into(),
        cpus: "0-7".parse().unwrap(),
        page_size: 4096,
        features: Features {
            exact_loss: true,
            inherited_reads: true,
            cgroup_switches: true,
            page_sizes: true,
            weight_parts: true,
        },
        privileges: Privileges { profile: true, ..Privileges::default() },
        max_sample_rate: 100_000,
        max_stack: 127,
        max_descriptors: 1 << 20,
        ..Host::default()
    }
}

fn plan_spec(host: &Host, spec: &SessionSpec) -> Result<Plan, String> {
    let config = Config::default().with_built_ins().unwrap();
    let target = Target {
        path: CgroupPath::new("/db").unwrap(),
        threads: 10,
        has_children: false,
        cpuset: Some("2-5".parse().unwrap()),
        is_v2: true,
        ..Target::whole_host()
    };
    let context = context(host, &config, target);
    with_preset(spec, &config.presets)
        .and_then(|spec| plan(&spec, &context))
        .map_err(|error| error.message)
}

fn plan_on(host: &Host, yaml: &str) -> Result<Plan, String> {
    plan_spec(host, &serde_yaml::from_str(&format!("{{{yaml}}}")).unwrap())
}

#[test]
fn the_manuals_filters_are_planned_into_the_kernel() {
    let examples: Vec<_> = include_str!("../../../../docs/filters.md")
        .lines()
        .filter(|line| line.starts_with("perfctl start"))
        .collect();
    assert!(examples.len() >= 8);
    for example in examples {
        let value = |flag| example.split(' ').skip_while(|word| *word != flag).nth(1);
        let spec = SessionSpec {
            events: vec![value("-e").unwrap().into()],
            period: value("-c").map(|period| period.parse().unwrap()),
            data: example.contains(" -d "),
            filter: example.split('\'').nth(1).unwrap().into(),
            ..SessionSpec::default()
        };
        let plan =
            plan_spec(&host_with(if example.contains("ibs_op") { AMD } else { INTEL }), &spec)
                .unwrap();
        assert_eq!(plan.filter_in, FilterPlace::Kernel, "{example}");
        assert_eq!(
            plan.schema.layouts[0].attr.fields.contains(SampleFields::DATA_SRC),
            spec.filter.contains("mem_"),
            "{example}"
        );
    }
}

#[test]
fn a_hybrid_cpu_gets_the_event_on_each_core_type() {
    let plan = plan_on(&host_with(HYBRID), "events: instructions").unwrap();
    let placed: Vec<_> = plan
        .event_set
        .groups
        .iter()
        .map(|group| (group.cpus.to_string(), group.members[0].attr.config[0]))
        .collect();
    assert_eq!(
        (placed, plan.schema.events.len()),
        (vec![("4-7".into(), 7 << 32 | 1), ("0-3".into(), 4 << 32 | 1)], 1)
    );
}

#[test]
fn tasks_mode_opens_only_the_cpusets_cpus_and_states_its_cost() {
    let plan = plan_on(&host_with(INTEL), "preset: ipc").unwrap();
    assert_eq!(
        (plan.attach, plan.event_set.groups[0].cpus.to_string()),
        (Attach::Tasks, "2-5".into())
    );
    // Ten threads, four CPUs, two members and the context-switch reader; and on each CPU a ring and
    // the event through which stacks are written to it.
    assert_eq!(plan.cost.descriptors, 10 * 4 * 3 + 2 * 4);
    assert!(plan.cost.fork_ns > Some(0) && plan.cost.kernel_bytes > 0);
    for preset in ["cache", "branch-misses", "faults", "pgo"] {
        plan_on(&host_with(INTEL), &format!("preset: {preset}")).unwrap();
    }
}

#[test]
fn the_plan_refuses_what_the_driver_would() {
    let (plain, counting, amd) =
        (host_with(INTEL), host_with(&format!("{INTEL} {COUNTERS}")), host_with(AMD));
    let [brs, brbe] = [BranchUnit::AmdBrs, BranchUnit::ArmBrbe]
        .map(|branch_unit| Host { branch_unit, ..amd.clone() });
    let refused = [
        (&plain, "branch_filter: 'any,counter'", "has no branch counters"),
        (
            &counting,
            "events: '{cycles,cpu/branch-misses,branch_type=counter/}'",
            "leader, which records none",
        ),
        (&counting, "events: '{r1,r2,r3,r4,r5}', branch_filter: 'any,counter'", "the PMU has 4"),
        (
            &counting,
            "events: 'cpu/event=1,cmask=1/', branch_filter: 'any,counter'",
            "only an event and a umask",
        ),
        (
            &counting,
            "events: '{cycles,cpu/branches,branch_type=counter/}', call_graph: lbr",
            "call stacks",
        ),
        (&amd, "call_graph: lbr", "AMD's LBR has no branch filter"),
        (&brs, "events: cycles, branch_filter: any", "only for event 0xc4"),
        (&brbe, "branch_filter: in_tx", "BRBE has no branch filter"),
        (&plain, "events: cpu-clock, branch_filter: any", "records no branches"),
        (&plain, "events: 'cpu/event=0x100/'", "from 0 to 255"),
    ];
    for (host, spec, reason) in refused {
        let message = plan_on(host, spec).unwrap_err();
        assert!(message.contains(reason), "{spec}: {message}");
    }
    let plan = plan_on(&counting, "events: '{cpu/branch-instructions,branch_type=call/,cpu/branch-misses,branch_type=counter/}'").unwrap();
    let leader = &plan.schema.layouts[0];
    assert_eq!(
        (leader.attr.branch_filter, &leader.branch_counters.as_ref().unwrap().1),
        (BranchFilter::CALL | BranchFilter::COUNTERS, &vec![1])
    );
}

#[test]
fn a_vendors_name_resolves_from_its_table() {
    let tables = tempfile::tempdir().unwrap();
    let table = r#"[{"EventName": "MEM_LOAD_RETIRED.L3_MISS", "EventCode": "0xD1", "UMask": "0x20", "CounterMask": "0"}]"#;
    std::fs::write(tables.path().join("cache.json"), format!("\u{feff}{table}\r\n")).unwrap();
    let host = Host {
        vendor_events: VendorEvents::load(tables.path()).unwrap().into(),
        ..host_with(INTEL)
    };
    let plan = plan_on(&host, "events: mem_load_retired.l3_miss:pp").unwrap();
    assert_eq!(
        (plan.schema.layouts[0].attr.config[0], &*plan.schema.events[0].name),
        (0x20d1, "mem_load_retired.l3_miss")
    );
}

fn spe_pmu(number: u32, cpus: &str) -> String {
    let files = format!(
        "type={} cpumask={cpus} caps/min_interval=1024 format/ts_enable=config:0 format/pa_enable=config:1 format/jitter=config:16 \
        format/load_filter=config:33 format/store_filter=config:34 format/min_latency=config2:0-11",
        10 + number
    );
    files.split_whitespace().map(|file| format!("arm_spe_{number}/{file} ")).collect()
}

#[test]
fn spe_is_opened_on_each_pmu_that_has_it_and_shared_however_it_is_spelt() {
    let host = host_with(&(spe_pmu(0, "0-3") + &spe_pmu(1, "4-5")));
    let plan = plan_on(
        &host,
        "events: 'arm_spe/load_filter=1,min_latency=50/', period: 5000, phys_data: true",
    )
    .unwrap();
    let opened = plan.event_set.groups.iter().filter(|group| group.is_spe()).map(|group| {
        let attr = &group.members[0].attr;
        (group.cpus.to_string(), attr.pmu.0, attr.config[0], attr.config[2], attr.rate_word())
    });
    assert_eq!(
        opened.collect::<Vec<_>>(),
        [("0-3".into(), 10, 1 << 33 | 3, 50, 4864), ("4-5".into(), 11, 1 << 33 | 3, 50, 4864)]
    );
    assert!(
        plan.notes.join(" ").contains("period is 4864")
            && plan.notes.join(" ").contains("CPUs 6-7")
    );
    let same = plan_on(&host, "events: 'ARM_SPE/min_latency=50,ts_enable,pa_enable,load_filter,period=4864/', filter: 'spe_event == retired'").unwrap();
    assert_eq!(
        (same.event_set, same.attach, same.filter_in),
        (plan.event_set, Attach::Shared, FilterPlace::Daemon)
    );

    let refused = [
        ("frequency: 99", "no frequency"),
        ("period: 512", "from 1024"),
        ("attach: cgroup", "one owner"),
        ("events: 'arm_spe//,cpu-clock'", "only event"),
        ("call_graph: fp", "no call stack"),
        ("filter: 'data_pgsz == 4K'", "do not have"),
    ];
    for (spec, reason) in refused {
        let message = plan_on(&host, &format!("preset: spe, {spec}")).unwrap_err();
        assert!(message.contains(reason), "{spec}: {message}");
    }
    assert!(
        plan_on(&host, "events: cpu-clock, filter: 'spe_op == load'")
            .unwrap_err()
            .contains("only Arm SPE")
    );
}

#[test]
fn the_memory_preset_takes_what_the_host_has() {
    for (sysfs, pmu) in [(INTEL, "cpu"), (AMD, "ibs_op"), (&spe_pmu(0, "0-7"), "arm_spe_0")] {
        let plan = plan_on(&host_with(sysfs), "preset: memory").unwrap();
        assert_eq!(plan.event_set.groups[0].members[0].pmu.as_deref(), Some(pmu));
        assert!(
            plan.schema.layouts[0].has_weights()
                && plan.schema.layouts[0]
                    .attr
                    .fields
                    .contains(SampleFields::DATA_SRC | SampleFields::PHYS_ADDR)
        );
    }
    assert!(plan_on(&host_with(HYBRID), "preset: memory").unwrap_err().contains("minor-faults"));
}

#[test]
fn without_bpf_auto_unwinds_wherever_the_rings_and_one_cpu_allow() {
    let copy_bytes = |cpus: &str, quota_cpus, rate: &str| {
        let (host, config) =
            (Host { cpus: cpus.parse().unwrap(), ..host_with(INTEL) }, Config::default());
        let target = Target { quota_cpus, ..Target::whole_host() };
        let mut context = context(&host, &config, target);
        context.capture_obstacle = Some("there is no BTF".into());
        let plan = plan(&serde_yaml::from_str(rate).unwrap(), &context).unwrap();
        let bytes = plan.event_set.groups[0].members[0].attr.user_stack_bytes;
        assert_eq!(bytes == 0, plan.notes.iter().any(|note| note.contains("frame pointer")));
        bytes >> 10
    };
    assert_eq!(
        ["frequency: 999", "frequency: 4000", "frequency: 4001", "period: 1"]
            .map(|rate| copy_bytes("0-7", None, rate)),
        [32, 16, 0, 0]
    );
    assert_eq!(copy_bytes("0-63", None, "frequency: 999"), 8);
    assert_eq!([None, Some(4.0)].map(|quota| copy_bytes("0-63", quota, "frequency: 2000")), [0, 4]);
}

#[test]
fn an_event_has_a_program_only_where_its_stacks_need_one() {
    let has_program = |spec: &str| {
        let plan = plan_on(&host_with(INTEL), spec).unwrap();
        let layout = &plan.schema.layouts[0];
        assert!(!layout.has_companions || layout.attr.user_stack_bytes == 0, "{spec}");
        layout.has_companions
    };
    for spec in ["events: cycles", "frequency: 4000", "events: page-faults", "preset: ipc"] {
        assert!(has_program(spec), "{spec}");
    }
    for spec in [
        "frequency: 4001",
        "call_graph: fp",
        "call_graph: dwarf",
        "call_graph: none",
        "events: page-faults, attach: shared",
    ] {
        assert!(!has_program(spec), "{spec}");
    }
}

#[test]
fn only_clocks_and_hardware_events_have_a_frequency_by_default() {
    use cgperf_record::Rate::{Frequency, Period};
    let rate = |event| {
        plan_on(&host_with(INTEL), &format!("events: {event}")).unwrap().schema.layouts[0].attr.rate
    };
    assert_eq!(
        ["cycles", "task-clock", "page-faults", "context-switches"].map(rate),
        [Frequency(99), Frequency(99), Period(1), Period(1)]
    );
}

#[test]
fn a_process_with_many_threads_is_sampled_host_wide_only_at_a_low_rate() {
    let (host, config) = (host_with(INTEL), Config::default());
    let attach = |spec: &str| {
        let target = Target {
            threads: 5000,
            kind: cgperfd::plan::TargetKind::Process,
            ..Target::whole_host()
        };
        let context = context(&host, &config, target);
        plan(&serde_yaml::from_str(spec).unwrap(), &context).unwrap().attach
    };
    assert_eq!(
        ["frequency: 99", "frequency: 999", "events: page-faults"].map(attach),
        [Attach::Shared, Attach::Cgroup, Attach::Cgroup]
    );
}
