//! What `--dry-run` prints.

use std::io;

use bytesize::ByteSize;
use cgperf_proto::text::Named;
use cgperf_proto::{self as api};

use super::{Grid, seconds};

fn member_lines(member: &api::PlannedEvent) -> Vec<(&'static str, String)> {
    let words = member.config.iter().enumerate().filter(|(index, word)| *index == 0 || **word != 0);
    let words = words.map(|(index, word)| {
        format!("config{} {word:#x}", if index == 0 { String::new() } else { index.to_string() })
    });
    let rate = member
        .sample_freq
        .map(|hertz| format!("{hertz} Hz"))
        .or(member.sample_period.map(|period| format!("period {period}")));
    let parts: Vec<_> =
        [format!("type {}", member.r#type)].into_iter().chain(words).chain(rate).collect();
    let nonzero = |value: u64, text: String| if value == 0 { String::new() } else { text };
    vec![
        ("  event", format!("{} ({}): {}", member.name, member.role, parts.join(", "))),
        ("    sample_type", member.sample_type.join("|")),
        ("    read_format", member.read_format.join("|")),
        ("    flags", member.flags.join(", ")),
        ("    precise_ip", nonzero(member.precise_ip.into(), member.precise_ip.to_string())),
        ("    branch_sample_type", member.branch_sample_type.join("|")),
        (
            "    sample_regs_user",
            nonzero(member.sample_regs_user, format!("{:#x}", member.sample_regs_user)),
        ),
        (
            "    sample_regs_intr",
            nonzero(member.sample_regs_intr, format!("{:#x}", member.sample_regs_intr)),
        ),
        (
            "    sample_stack_user",
            nonzero(member.sample_stack_user.into(), member.sample_stack_user.to_string()),
        ),
    ]
}

pub fn print(plan: &api::Plan) -> io::Result<()> {
    let mut lines = vec![
        ("cgroup", plan.cgroup.clone()),
        ("attach", plan.attach().name().into()),
        ("filter in", plan.filter_in().name().into()),
    ];
    for group in &plan.groups {
        lines.push(("group", format!("on CPUs {}", group.cpus)));
        lines.extend(group.members.iter().flat_map(member_lines));
    }
    lines.extend(
        plan.implied
            .iter()
            .map(|implied| ("implied", format!("{}, because {}", implied.field, implied.reason))),
    );
    let cost = plan.cost.unwrap_or_default();
    let (locked, ring, kernel) =
        (ByteSize(cost.locked_bytes), ByteSize(cost.ring_bytes), ByteSize(cost.kernel_bytes));
    lines.push((
        "cost",
        format!(
            "{} descriptors, {locked} locked ({ring} a ring), about {kernel} of kernel memory",
            cost.descriptors
        ),
    ));
    let per_fork = cost.threads.zip(cost.fork_ns);
    lines.extend(per_fork.map(|(threads, ns)| {
        (
            "cost",
            format!("that is for {threads} threads; each fork takes about {} longer", seconds(ns)),
        )
    }));
    lines.extend(plan.notes.iter().map(|note| ("note", note.clone())));
    Grid::new(
        &[],
        lines
            .into_iter()
            .filter(|(_, text)| !text.is_empty())
            .map(|(label, text)| [label.into(), text]),
    )
    .print()
}
