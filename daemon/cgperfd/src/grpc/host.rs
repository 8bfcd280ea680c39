//! What the API tells of the host.

use cgperf_kernel::cgroup::{CgroupError, Hierarchy, Layout};
use cgperf_kernel::event::catalogue;
use cgperf_kernel::{Host, Pmu};
use cgperf_proto as api;

use crate::auth::Caller;
use crate::error::Error;
use crate::plan::{TopDown, memory_events};
use crate::sessions::Sessions;
use crate::source::Bpf;

fn capabilities(host: &Host, hierarchy: Option<&CgroupError>, bpf: &Bpf) -> Vec<api::Capability> {
    let (may, has) = (host.privileges, host.features);
    let unless = |available: bool, why: &str| (!available).then(|| why.to_owned());
    let any_core = |test: fn(&Pmu) -> bool| host.core_pmus().any(test);
    let precise =
        any_core(|pmu| pmu.cap("max_precise") > Some(0)) || host.pmus.iter().any(Pmu::is_ibs);
    let free = host.capacities.iter().map(|(pmu, capacity)| format!("; {pmu} has {capacity}"));
    let hardware_events =
        format!("cycles, instructions, cache and raw events{}", free.collect::<String>());
    let all = [
        ("cgroups", "sessions on any cgroup", hierarchy.map(ToString::to_string)),
        (
            "profiling",
            "perf events on other processes",
            unless(may.profile, "the daemon lacks CAP_PERFMON; run it as root"),
        ),
        (
            "all_processes",
            "names and stacks of every process",
            unless(
                !host.has_own_pid_namespace,
                "the daemon has its own pid namespace, and shows what is outside as [outside]; \
                 run it in the host's",
            ),
        ),
        (
            "hardware_events",
            &hardware_events,
            unless(
                any_core(|_| true),
                "this host has no PMU (most virtual machines hide it); use cpu-clock",
            ),
        ),
        (
            "precise_events",
            "the modifiers p and P",
            unless(
                precise,
                "the host has neither PEBS nor IBS; samples can land some instructions late",
            ),
        ),
        (
            "precise_memory_events",
            "data sources and latencies",
            memory_events(host).err().map(|it| it.message),
        ),
        (
            "topdown",
            "stat --topdown and --preset topdown",
            TopDown::of(host).err().map(|it| it.message),
        ),
        (
            "arm_spe",
            "--preset spe",
            unless(
                host.pmus.iter().any(Pmu::is_spe),
                "it needs an Arm CPU with SPE and the arm_spe_pmu module (most cloud VMs don't \
                 expose it); recordings can be imported",
            ),
        ),
        (
            "branch_stacks",
            "-b, -j and --call-graph lbr",
            unless(
                any_core(Pmu::records_branches),
                "no PMU here records branches; recordings that have them can be imported",
            ),
        ),
        (
            "branch_counters",
            "-j counter",
            unless(
                any_core(|pmu| pmu.branch_counters().is_some()),
                "they need a recent Intel CPU and Linux 6.8",
            ),
        ),
        (
            "tracepoints",
            "events such as sched:sched_switch",
            unless(
                host.tracefs.is_some(),
                "tracefs cannot be read; mount it at /sys/kernel/tracing",
            ),
        ),
        (
            "inherited_groups",
            "`tasks` mode for {...}:S groups",
            unless(
                has.inherited_reads,
                "they need Linux 6.12; such groups are read at each context switch instead",
            ),
        ),
        (
            "shared_counting",
            "counts for many cgroups from one group a CPU",
            unless(
                has.cgroup_switches,
                "it needs Linux 5.13; each counting session opens its own events instead",
            ),
        ),
        (
            "exact_loss",
            "lost samples counted by the kernel for each event",
            unless(
                has.exact_loss,
                "it needs Linux 6.0; losses are taken from the rings' notices instead",
            ),
        ),
        (
            "page_sizes",
            "--data-page-size and --code-page-size",
            unless(has.page_sizes, "they need Linux 5.11"),
        ),
        (
            "kernel_filters",
            "--filter runs as BPF, before the ring",
            bpf.filters().err().map(|why| format!("{why}; filters run in the daemon instead")),
        ),
        (
            "stack_capture",
            "Python's and JavaScript's functions, and stacks of any depth",
            bpf.capture(host)
                .err()
                .map(|why| format!("{why}; the kernel copies a fixed part of each stack instead")),
        ),
        (
            "bpf_census",
            "--preset waits and `threads` with short waits, and the stacks of runnable threads",
            bpf.census(host).err().map(|why| format!("{why}; threads are read from /proc instead")),
        ),
        (
            "kernel_symbols",
            "names for kernel frames",
            unless(
                may.see_kernel_addresses,
                "kallsyms hides its addresses; grant CAP_SYSLOG, with kernel.kptr_restrict below 2",
            ),
        ),
        (
            "user_symbols",
            "names for the frames of every user's processes",
            unless(
                may.inspect_other_users,
                "the daemon lacks CAP_SYS_PTRACE, so only its own user's get names",
            ),
        ),
        (
            "vendor_events",
            "names such as mem_load_retired.l3_miss",
            unless(
                host.vendor_events.iter().next().is_some(),
                "no event table is loaded; set event_tables in the config",
            ),
        ),
    ];
    let describe = |(name, gives, obstacle): (&str, &str, Option<String>)| api::Capability {
        name: name.into(),
        available: obstacle.is_none(),
        detail: obstacle.unwrap_or(gives.into()),
    };
    all.map(describe).into()
}

pub fn info(sessions: &Sessions, instance: String) -> api::GetHostInfoResponse {
    let (host, hierarchy) = (sessions.env.host.refreshed(), Hierarchy::find());
    let layout = |hierarchy: &Hierarchy| match hierarchy.layout() {
        Layout::V2 => "v2",
        Layout::Hybrid => "hybrid",
        Layout::V1 => "v1",
    };
    api::GetHostInfoResponse {
        version: env!("CARGO_PKG_VERSION").into(),
        instance,
        cpu_model: host.processor.to_string(),
        cpus: host.cpus.to_string(),
        cgroup_layout: hierarchy.as_ref().map_or("", layout).into(),
        cgroup_mount: hierarchy
            .as_ref()
            .map_or(String::new(), |hierarchy| hierarchy.mount().directory.display().to_string()),
        pmus: host.pmus.iter().map(|pmu| pmu.name.clone()).collect(),
        max_sample_rate: host.max_sample_rate,
        presets: sessions.config().presets.keys().cloned().collect(),
        capabilities: capabilities(&host, hierarchy.as_ref().err(), &sessions.bpf),
        host: sessions.env.host.name.clone(),
        kernel: host.kernel,
        architecture: host.architecture,
    }
}

pub fn events(host: &Host, pattern: &str) -> Vec<api::KnownEvent> {
    let named = catalogue(host).into_iter().map(|event| api::KnownEvent {
        name: event.name,
        kind: event.kind.into(),
        description: event.description,
        available: event.available,
    });
    let tracepoints = host.tracefs.iter().flat_map(|tracefs| tracefs.names());
    let tracepoints = tracepoints.map(|name| api::KnownEvent {
        name,
        kind: "tracepoint".into(),
        description: String::new(),
        available: true,
    });
    let pattern = pattern.trim().to_lowercase();
    named.chain(tracepoints).filter(|event| event.name.to_lowercase().contains(&pattern)).collect()
}

pub fn cgroups(
    sessions: &Sessions,
    caller: &Caller,
    target: &str,
) -> Result<Vec<api::KnownCgroup>, Error> {
    let targets = sessions.targets();
    let paths = targets.cgroups_matching(&targets.selector_for(caller, target, None)?)?;
    if paths.is_empty() && !target.trim().is_empty() {
        targets.check_exists(caller, target)?;
    }
    let hierarchy = Hierarchy::find().map_err(|error| Error::of_cgroup("cgroup", &error))?;
    let describe = |path| {
        let (id, processes) =
            (hierarchy.id_of(&path)?.0, hierarchy.processes_in(&path).len() as u64);
        let labels = sessions.env.catalog.labels_of(&path.to_string());
        let labels = labels
            .iter()
            .filter(|(key, _)| *key != cgperf_profile::Key::CGROUP)
            .map(|(key, value)| (key.to_string(), value.to_string()));
        Some(api::KnownCgroup { path: path.to_string(), id, processes, labels: labels.collect() })
    };
    Ok(paths.into_iter().filter_map(describe).collect())
}
