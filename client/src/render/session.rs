//! A session and its accounting, for people.

use std::collections::BTreeMap;
use std::io;

use cgperf_profile::{Counter, Event, printable};
use cgperf_proto::text::Named;
use cgperf_proto::{self as api, Attach};

use super::{Grid, bytes, count, seconds};

const GAPS_SHOWN: usize = 5;
/// Of the time.
const NOTABLE_PRESSURE: f64 = 0.1;
/// The start of the note that gives the range, which the first line has too.
const OF_HISTORY: &str = "From the history, ";

fn is_counting(session: &api::Session) -> bool {
    session.spec.as_ref().is_some_and(|spec| spec.counting)
}

/// Such as `process 812`, where it is not of whole cgroups.
pub fn task_of(session: &api::Session) -> Option<String> {
    let spec = session.spec.as_ref()?;
    spec.process
        .map(|pid| format!("process {pid}"))
        .or(spec.thread.map(|tid| format!("thread {tid}")))
}

/// What became of the samples. But for losses, a reason appears only when it applies.
pub fn accounting(session: &api::Session) -> String {
    let it = session.accounting.clone().unwrap_or_default();
    let takes_samples = !is_counting(session);
    let mut parts = Vec::new();
    if takes_samples || it.samples > 0 {
        parts.push(format!("{} samples", count(it.samples)));
    }
    for &counter in Counter::ALL {
        let is_expected =
            counter == if takes_samples { Counter::Lost } else { Counter::ReadingsLost };
        let (number, label) = (it.count(counter.name()), counter.facts().label);
        if !label.is_empty() && (is_expected || number > 0) {
            parts.push(format!("{} {label}", count(number)));
        }
    }
    parts.join(", ")
}

fn starvation(cpu: &api::Starvation, cgroup: &str) -> String {
    let holder = cpu.quota_cgroup.as_ref().filter(|holder| *holder != cgroup);
    let parts = [
        (!cpu.max.is_empty()).then(|| {
            format!(
                "cpu.max {}{}{}",
                cpu.max,
                cpu.quota_cpus.map_or(String::new(), |cpus| format!(" ({cpus:.2} CPUs)")),
                holder.map_or(String::new(), |path| format!(" on {path}"))
            )
        }),
        cpu.throttled_ns.map(|ns| format!("quota-throttled {}", seconds(ns))),
        cpu.pressure_some_ns.map(|ns| format!("pressure some {}", seconds(ns))),
        cpu.pressure_full_ns.map(|ns| format!("full {}", seconds(ns))),
    ];
    parts.into_iter().flatten().collect::<Vec<_>>().join(", ")
}

/// Whether it was kept from a CPU for long enough to act on.
fn is_starved(cpu: &api::Starvation, elapsed_ns: u64) -> bool {
    cpu.throttled_ns() > 0 || cpu.pressure_some_ns() as f64 > NOTABLE_PRESSURE * elapsed_ns as f64
}

fn memory(memory: &api::MemoryUse) -> String {
    let [first, last] =
        [memory.first, memory.last].map(|it| bytes(it.unwrap_or_default().anon_bytes));
    let course = if first == last { last } else { format!("{first} to {last}") };
    format!("{course} of anonymous memory")
}

/// The samples, the time, and for the history when that was and the memory then.
fn summary(session: &api::Session) -> String {
    let mut line = format!("{} in {}", accounting(session), seconds(session.elapsed_ns));
    if session.notes.iter().any(|note| note.starts_with(OF_HISTORY)) {
        line += &format!(" from {}", super::exact_time(session.start_unix_ns / 1_000_000));
    }
    line + &session.memory.as_ref().map_or(String::new(), |it| format!("; {}", memory(it)))
}

/// A line for each share of the time, which a group's members have in common.
fn partly_running(session: &api::Session, accounting: &api::Accounting) -> Vec<String> {
    let mut by_percent = BTreeMap::<u64, Vec<String>>::new();
    for (event, share) in &accounting.running {
        if *share < 0.995 && !accounting.not_counted.contains(event) {
            by_percent
                .entry((share * 100.0).round() as u64)
                .or_default()
                .push(format!("`{event}`"));
        }
    }
    let is_scaled = is_counting(session) && session.attach() != Attach::Shared;
    let effect = if is_scaled { "counts are scaled up" } else { "sums cover only that time" };
    let line = |(percent, events): (u64, Vec<String>)| {
        let (verb, whose) = if events.len() == 1 { ("was", "its") } else { ("were", "their") };
        format!(
            "{} {verb} on the PMU {percent}% of the time, and {whose} {effect}.",
            events.join(", ")
        )
    };
    by_percent.into_iter().map(line).collect()
}

/// One line, and then one for each thing that a reader of the session's numbers must allow for.
pub fn footnotes(session: &api::Session) -> Vec<String> {
    let it = session.accounting.clone().unwrap_or_default();
    let mut lines = vec![summary(session)];
    let unattributed = it
        .unattributed
        .iter()
        .filter(|(event, number)| **number > 0 && *event != Event::RETAINED)
        .map(|(event, number)| format!("{} {event}", count(*number)))
        .collect::<Vec<_>>();
    lines.extend(
        (!unattributed.is_empty()).then(|| format!("Unattributed: {}", unattributed.join(", "))),
    );
    lines.extend(it.not_counted.iter().map(|event| match it.not_supported.contains(event) {
        true => format!("`{event}` is not supported on this host."),
        false => format!("`{event}` was not counted: its group never got on the PMU."),
    }));
    lines.extend(partly_running(session, &it));
    lines.extend(session.units.iter().map(|(event, unit)| format!("`{event}` is in {unit}.")));
    let cpu = session.cpu.as_ref().filter(|cpu| is_starved(cpu, session.elapsed_ns));
    lines.extend(cpu.map(|cpu| starvation(cpu, &session.cgroup)));
    let stalled = session.memory.and_then(|it| it.pressure_some_ns).filter(|&ns| ns > 0);
    lines.extend(stalled.map(|ns| format!("It stalled for memory for {}.", seconds(ns))));
    lines.extend(
        (session.state() == api::State::Failed)
            .then(|| format!("The session failed: {}.", session.reason)),
    );
    let gap = |gap: &api::Gap| {
        format!(
            "No samples for {} from {}: {}.",
            seconds(gap.end_unix_ns.saturating_sub(gap.start_unix_ns)),
            super::time(gap.start_unix_ns),
            gap.reason
        )
    };
    let earlier = session.gaps.len().saturating_sub(GAPS_SHOWN);
    lines.extend((earlier > 0).then(|| format!("{earlier} earlier gaps are in --json.")));
    lines.extend(session.gaps[earlier..].iter().map(gap));
    lines.extend(session.notes.iter().filter(|note| !note.starts_with(OF_HISTORY)).cloned());
    lines.iter().map(|line| printable(line).into_owned()).collect()
}

pub fn show(session: &api::Session) -> io::Result<()> {
    let it = session.accounting.clone().unwrap_or_default();
    let counted = it.counted.iter().map(|(event, number)| format!("{} {event}", count(*number)));
    let mut facts = vec![
        ("name", session.name.clone()),
        ("state", session.state().name().into()),
        ("reason", session.reason.clone()),
        ("cgroup", session.cgroup.clone()),
        ("only", task_of(session).unwrap_or_default()),
        ("owner", session.owner.clone()),
        ("events", session.events.join(", ")),
        ("attach", session.attach().name().into()),
        ("filter in", session.filter_in().name().into()),
        ("keys", session.keys.join(", ")),
        ("cpu", session.cpu.as_ref().map(|it| starvation(it, &session.cgroup)).unwrap_or_default()),
        ("counted", counted.collect::<Vec<_>>().join(", ")),
    ];
    facts.extend(it.streams.iter().map(|stream| {
        (
            "stream",
            format!(
                "{}: {} sent, {} dropped",
                stream.id,
                count(stream.sent),
                count(stream.dropped)
            ),
        )
    }));
    Grid::new(
        &[],
        facts
            .into_iter()
            .filter(|(_, fact)| !fact.is_empty())
            .map(|(label, fact)| [label.into(), fact]),
    )
    .print()?;
    super::print(format_args!("\n{}", footnotes(session).join("\n")))
}

/// How far back it goes, and how far with each sample's time.
fn reach(history: &api::StoredHistory) -> String {
    const SLOT_NS: u64 = 10_000_000;
    let from = format!("from {}", super::time(history.start_unix_ns));
    match history.reach.first().filter(|finest| finest.step_ns <= SLOT_NS) {
        Some(slots) if slots.start_unix_ns <= history.start_unix_ns => from,
        Some(slots) => format!("{from}, only sums before {}", super::time(slots.start_unix_ns)),
        None => format!("{from}, only sums"),
    }
}

pub fn list(hosts: &[(String, api::ListSessionsResponse)], names_hosts: bool) -> io::Result<()> {
    let mut rows = Vec::new();
    for (host, listed) in hosts {
        let history = |name: &str| {
            listed.histories.iter().find(|it| it.name == name).map_or(String::new(), reach)
        };
        for session in &listed.sessions {
            let it = session.accounting.clone().unwrap_or_default();
            let target = session
                .spec
                .as_ref()
                .map(|spec| &spec.cgroup)
                .filter(|target| !target.is_empty())
                .unwrap_or(&session.cgroup);
            let (state, attach, lost) = (
                session.state().name().into(),
                session.attach().name().into(),
                count(it.lost.saturating_add(it.source_lost)),
            );
            rows.push([
                host.clone(),
                session.name.clone(),
                state,
                attach,
                count(it.samples),
                lost,
                task_of(session).unwrap_or(target.clone()),
                session.events.join(","),
                history(&session.name),
            ]);
        }
        for stored in listed
            .histories
            .iter()
            .filter(|it| listed.sessions.iter().all(|session| session.name != it.name))
        {
            rows.push(
                [host, &stored.name, "gone", "", "", "", "", "", &history(&stored.name)]
                    .map(String::from),
            );
        }
    }
    let first = usize::from(!names_hosts);
    Grid::new(
        &["HOST", "NAME", "STATE", "ATTACH", "SAMPLES", "LOST", "TARGET", "EVENTS", "HISTORY"]
            [first..],
        rows.iter().map(|row| &row[first..]),
    )
    .print()
}
