//! What each feature must show of a workload whose answer is known.

use std::collections::BTreeSet;

use cgperf_profile::{Counts, Ratio};
use cgperf_proto::{self as api, CallGraph, FilterPlace, SessionSpec};

use super::trial::Seen;
use super::workload::{COUNTED_TURNS, FAULTS, Layout, THREADS};
use crate::arguments::Work;

/// A program's own doings, such as reading the signal to begin, can fault too.
const STRAY_FAULTS: u64 = 50;
const LEAST_SAMPLES: usize = 10;
const FREQUENCY: u64 = 499;
/// A comparison and its branch can retire as one, at the comparison's address.
const FUSED_BYTES: u64 = 4;

pub struct Verdict {
    pub passed: bool,
    pub got: String,
}

pub struct Check {
    pub name: &'static str,
    /// The capability without which it is absent.
    pub needs: &'static str,
    pub expected: &'static str,
    pub work: Work,
    /// It is given the names of the host's PMUs.
    pub spec: fn(&Layout, &[String]) -> SessionSpec,
    pub judge: fn(&Seen) -> Verdict,
}

pub const CHECKS: [Check; 14] = [
    Check {
        name: "software_counts",
        needs: "profiling",
        expected: "2,000 to 2,050 page faults",
        work: Work::Faults,
        spec: |_, _| counting("page-faults"),
        judge: count_of_faults,
    },
    Check {
        name: "sampling",
        needs: "profiling",
        expected: "80% of the clock's samples in the loop",
        work: Work::Spin,
        // On a busy host, interrupts take any share of the loop's time.
        spec: |_, _| SessionSpec { frequency: Some(FREQUENCY), ..sampling("cpu-clock:u") },
        judge: samples_in_loop,
    },
    Check {
        name: "group_reads",
        needs: "profiling",
        expected: "1,000 faults in one thread and 5,000 in the other, or up to 50 more",
        work: Work::TwoThreads,
        spec: |_, _| sampling("{cpu-clock,page-faults}:S"),
        judge: faults_by_thread,
    },
    Check {
        name: "kernel_filter",
        needs: "kernel_filters",
        expected: "the faults of 1,000 pages kept, and of 1,000 filtered",
        work: Work::Faults,
        spec: |layout, _| half_of_the_faults(layout, FilterPlace::Kernel),
        judge: filtered_faults,
    },
    Check {
        name: "daemon_filter",
        needs: "profiling",
        expected: "the faults of 1,000 pages kept, and of 1,000 filtered",
        work: Work::Faults,
        spec: |layout, _| half_of_the_faults(layout, FilterPlace::Daemon),
        judge: filtered_faults,
    },
    Check {
        name: "cycles",
        needs: "hardware_events",
        expected: "0.2 to 8 cycles a nanosecond",
        work: Work::Spin,
        spec: |_, _| counting("cycles,task-clock"),
        judge: clock_rate,
    },
    Check {
        name: "instructions",
        needs: "hardware_events",
        expected: "a whole number of instructions, from 2 to 16, in each turn of a loop",
        work: Work::CountedSpin,
        // Pinned, since a count that was scaled is an estimate.
        spec: |_, _| counting("instructions:uD"),
        judge: instructions_per_turn,
    },
    Check {
        name: "hardware_group_reads",
        needs: "hardware_events",
        expected: "1,000 faults in one thread and 5,000 in the other, or up to 50 more",
        work: Work::TwoThreads,
        spec: |_, _| SessionSpec { period: Some(10_000_019), ..sampling("{cycles,page-faults}:S") },
        judge: faults_by_thread,
    },
    Check {
        name: "precise_ip",
        needs: "precise_events",
        expected: "80% of the samples on the loop's branch, or with IBS in the loop",
        work: Work::Spin,
        spec: |_, pmus| {
            let event = if has(pmus, "ibs_op") { "cycles:pp" } else { "taken-branches:upp" };
            SessionSpec { frequency: Some(FREQUENCY), ..sampling(event) }
        },
        judge: samples_on_branch,
    },
    Check {
        name: "branch_stacks",
        needs: "branch_stacks",
        expected: "80% of the branches going back within the loop",
        work: Work::Spin,
        spec: |_, _| SessionSpec {
            events: Vec::new(),
            branch_filter: vec!["any,u".into()],
            branches_optional: true,
            ..sampling("")
        },
        judge: |seen| most(branches(seen).map(|branch| is_loops_branch(seen, branch)), "branches"),
    },
    Check {
        name: "branch_counters",
        needs: "branch_counters",
        expected: "80% of the loop's turns with a count of one branch",
        work: Work::Spin,
        spec: |_, _| SessionSpec {
            branch_filter: vec!["any,u,counter".into()],
            frequency: Some(FREQUENCY),
            ..sampling("{branches,branch-misses}:uS")
        },
        judge: one_branch_a_turn,
    },
    Check {
        name: "memory",
        needs: "precise_memory_events",
        expected: "80% of the loop's accesses in its table, and half with a latency",
        work: Work::Chase,
        spec: |_, pmus| {
            let is_spe = has(pmus, "arm_spe");
            let (period, frequency) =
                (is_spe.then_some(1 << 16), (!is_spe).then_some(2 * FREQUENCY));
            SessionSpec {
                data: true,
                weight: true,
                period,
                frequency,
                ..sampling("memory-accesses")
            }
        },
        judge: accesses_in_table,
    },
    Check {
        name: "arm_spe",
        needs: "arm_spe",
        expected: "80% of the records in the loop",
        work: Work::Spin,
        spec: |_, _| sampling("arm_spe/jitter=1/"),
        judge: samples_in_loop,
    },
    Check {
        name: "topdown",
        needs: "topdown",
        expected: "shares that sum to 0.8 to 1.2, most of all back-end bound",
        work: Work::Chase,
        spec: |_, _| counting("topdown"),
        judge: bound_by_memory,
    },
];

fn has(pmus: &[String], prefix: &str) -> bool {
    pmus.iter().any(|pmu| pmu.starts_with(prefix))
}

fn counting(events: &str) -> SessionSpec {
    SessionSpec { events: vec![events.into()], counting: true, ..SessionSpec::default() }
}

/// Addresses are judged and not names, so that a stripped `perfctl` does as well.
fn sampling(events: &str) -> SessionSpec {
    SessionSpec {
        events: vec![events.into()],
        call_graph: CallGraph::None.into(),
        symbols_only: true,
        ..SessionSpec::default()
    }
}

fn half_of_the_faults(Layout { data, .. }: &Layout, place: FilterPlace) -> SessionSpec {
    let filter = format!("addr >= {}, addr < {}", data.start, data.start.midpoint(data.end));
    SessionSpec { filter, filter_in: place.into(), data: true, ..sampling("minor-faults") }
}

fn value(seen: &Seen, counts: &Counts, event: &str) -> u64 {
    let column = seen.table.events.iter().position(|known| *known.name == *event);
    column.map_or(0, |column| counts.weight(Some(column)))
}

fn total(seen: &Seen, event: &str) -> u64 {
    value(seen, &seen.table.sum(), event)
}

/// Passes if four fifths hold, of enough to tell.
fn most(outcomes: impl Iterator<Item = bool>, what: &str) -> Verdict {
    let outcomes: Vec<_> = outcomes.collect();
    let (held, all) = (outcomes.iter().filter(|&&held| held).count(), outcomes.len());
    Verdict {
        passed: all >= LEAST_SAMPLES && 5 * held >= 4 * all,
        got: format!("{held} of {all} {what}"),
    }
}

fn is_about(found: u64, faults: u64) -> bool {
    (faults..=faults + STRAY_FAULTS).contains(&found)
}

fn count_of_faults(seen: &Seen) -> Verdict {
    let faults = total(seen, "page-faults");
    Verdict { passed: is_about(faults, FAULTS), got: format!("{faults} page faults") }
}

fn is_in_loop(seen: &Seen, sample: &api::Sample) -> bool {
    seen.layout.code.contains(&sample.ip())
}

/// From the first in the loop to the last. On a slow host, the program's way there and back takes
/// any share of its time.
fn while_looping(seen: &Seen) -> &[api::Sample] {
    let first = seen.samples.iter().position(|sample| is_in_loop(seen, sample));
    let last = seen.samples.iter().rposition(|sample| is_in_loop(seen, sample));
    match first.zip(last) {
        Some((first, last)) if last - first >= seen.samples.len() / 4 => {
            &seen.samples[first..=last]
        }
        _ => &seen.samples,
    }
}

fn samples_in_loop(seen: &Seen) -> Verdict {
    most(while_looping(seen).iter().map(|sample| is_in_loop(seen, sample)), "samples")
}

fn faults_by_thread(seen: &Seen) -> Verdict {
    let (mut passed, mut parts) = (true, Vec::new());
    for (name, faults) in THREADS {
        let row = seen
            .table
            .rows
            .iter()
            .find(|row| row.cells.iter().any(|cell| cell.to_string() == name));
        let counts = row.map(|row| row.own.clone()).unwrap_or_default();
        let found = value(seen, &counts, "page-faults");
        passed &= is_about(found, faults) && counts.samples > 0 && counts.weight(Some(0)) > 0;
        parts.push(format!("{found} faults in {} samples", counts.samples));
    }
    Verdict { passed, got: parts.join(", and ") }
}

fn filtered_faults(seen: &Seen) -> Verdict {
    let data = &seen.layout.data;
    let kept: BTreeSet<_> =
        seen.samples.iter().filter_map(|sample| sample.detail.as_ref()?.addr).collect();
    let strays = kept
        .iter()
        .filter(|address| !(data.start..data.start.midpoint(data.end)).contains(address))
        .count();
    let filtered = seen.session.accounting.as_ref().map_or(0, |it| it.filtered);
    Verdict {
        passed: kept.len() as u64 == FAULTS / 2 && strays == 0 && is_about(filtered, FAULTS / 2),
        got: format!("{} kept, {strays} of them wrongly, and {filtered} filtered", kept.len()),
    }
}

fn clock_rate(seen: &Seen) -> Verdict {
    let rate = total(seen, "cycles") as f64 / total(seen, "task-clock") as f64;
    Verdict { passed: (0.2..=8.0).contains(&rate), got: format!("{rate:.2} cycles a nanosecond") }
}

fn instructions_per_turn(seen: &Seen) -> Verdict {
    let each = total(seen, "instructions") as f64 / COUNTED_TURNS as f64;
    let passed = (2.0..=16.0).contains(&each.round()) && (each - each.round()).abs() < 0.01;
    Verdict { passed, got: format!("{each:.4} instructions") }
}

fn samples_on_branch(seen: &Seen) -> Verdict {
    if seen.session.events.iter().any(|event| event == "cycles") {
        return samples_in_loop(seen);
    }
    // x86's `jne`, a little way back.
    let Some(offset) = seen.code.windows(2).position(|bytes| matches!(bytes, [0x75, 0xe0..=0xfd]))
    else {
        return Verdict {
            passed: false,
            got: "the loop's branch was not found in the program's memory".into(),
        };
    };
    let branch = seen.layout.code.start + offset as u64;
    let on_branch = branch - FUSED_BYTES..=branch;
    most(while_looping(seen).iter().map(|sample| on_branch.contains(&sample.ip())), "samples")
}

/// Those that ran.
fn branches(seen: &Seen) -> impl Iterator<Item = &api::Branch> {
    let stacks = seen.samples.iter().filter_map(|sample| sample.detail.as_ref()?.branches.as_ref());
    stacks
        .flat_map(|stack| &stack.entries)
        .filter(|it| it.from != 0 && it.speculation() != "wrong_path")
}

fn is_loops_branch(seen: &Seen, branch: &api::Branch) -> bool {
    seen.layout.code.contains(&branch.from)
        && (seen.layout.code.start..branch.from).contains(&branch.to)
}

fn one_branch_a_turn(seen: &Seen) -> Verdict {
    let turns = branches(seen).filter(|branch| is_loops_branch(seen, branch));
    most(
        turns
            .map(|branch| branch.counters.iter().any(|count| count.event == 0 && count.value == 1)),
        "turns",
    )
}

fn accesses_in_table(seen: &Seen) -> Verdict {
    let of_loop = seen.samples.iter().filter(|sample| is_in_loop(seen, sample));
    let accesses: Vec<_> =
        of_loop.filter_map(|sample| sample.detail.as_deref()).filter(|it| it.addr() != 0).collect();
    let inside =
        most(accesses.iter().map(|access| seen.layout.data.contains(&access.addr())), "accesses");
    let timed = accesses
        .iter()
        .filter(|access| access.weight.first().is_some_and(|&cycles| cycles > 0))
        .count();
    Verdict {
        passed: inside.passed && 2 * timed >= accesses.len(),
        got: format!("{}, and {timed} with a latency", inside.got),
    }
}

fn bound_by_memory(seen: &Seen) -> Verdict {
    let shares = crate::render::topdown::shares(&seen.table);
    let largest = shares.iter().max_by(|a, b| a.1.total_cmp(&b.1));
    let sum: f64 = shares.iter().map(|(_, share)| share).sum();
    let got: Vec<_> = shares.iter().map(|(name, share)| format!("{name} {share:.2}")).collect();
    Verdict {
        passed: (0.8..=1.2).contains(&sum)
            && largest.is_some_and(|(name, _)| *name == Ratio::BACKEND_BOUND),
        got: got.join(", "),
    }
}
