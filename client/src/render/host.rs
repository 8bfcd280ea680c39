//! The host, for people.

use std::io;

use cgperf_proto as api;

use super::{Grid, count, print};

pub fn info(host: &api::GetHostInfoResponse) -> io::Result<()> {
    let facts = [
        ("host", host.host.clone()),
        ("daemon", format!("cgperfd {}", host.version)),
        ("kernel", format!("{} {}", host.kernel, host.architecture)),
        ("cpus", format!("{} {}", host.cpus, host.cpu_model)),
        ("cgroups", format!("{} {}", host.cgroup_layout, host.cgroup_mount)),
        ("pmus", host.pmus.join(", ")),
        ("max rate", format!("{} samples a second", count(host.max_sample_rate))),
        ("presets", host.presets.join(", ")),
    ];
    Grid::new(&[], facts.map(|(label, fact)| [label.into(), fact])).print()?;
    print("")?;
    let row = |it: &api::Capability| {
        [it.name.clone(), if it.available { "yes" } else { "no" }.into(), it.detail.clone()]
    };
    Grid::new(&["CAPABILITY", "HERE", "DETAIL"], host.capabilities.iter().map(row)).print()
}

pub fn events(events: &[api::KnownEvent]) -> io::Result<()> {
    let note = |event: &api::KnownEvent| {
        if event.available {
            event.description.clone()
        } else {
            "not on this host, which has no PMU".into()
        }
    };
    Grid::new(
        &["KIND", "EVENT", "NOTE"],
        events.iter().map(|event| [event.kind.clone(), event.name.clone(), note(event)]),
    )
    .print()
}

pub fn cgroups(cgroups: &[api::KnownCgroup]) -> io::Result<()> {
    let labels = |cgroup: &api::KnownCgroup| {
        let shown = cgroup.labels.iter().filter(|(name, _)| *name != "container_id");
        shown.map(|(name, value)| format!("{name}={value}")).collect::<Vec<_>>().join(",")
    };
    let rows =
        cgroups.iter().map(|cgroup| [count(cgroup.processes), cgroup.path.clone(), labels(cgroup)]);
    Grid { right_aligned: 1, ..Grid::new(&["PROCESSES", "CGROUP", "LABELS"], rows) }.print()
}
