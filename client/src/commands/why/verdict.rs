//! The largest change, in a sentence, and the command that looks closer.

use cgperf_profile::WaitKind;

use super::facts::{Facts, Memory, OF_WAITS, Range, Riser};
use super::measure::Measure;
use crate::render::{self, bytes};

/// Less growth is a cache that fills, or a heap that breathes.
const LEAST_GROWTH_BYTES: u64 = 8 << 20;
const LEAST_GROWTH_PART: f64 = 0.1;
/// Growth is weighed against what there was, or at least against this.
const SMALL_SERVICE_BYTES: u64 = 64 << 20;
const LEAST_CHANGE_OF_IPC: f64 = 0.2;
/// A function is named if it has this part of a change.
const LEAST_PART_OF_CHANGE: f64 = 0.3;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    Cpu,
    Wait(WaitKind),
    MemoryGrowth,
    Ipc,
}

impl Cause {
    pub fn name(self) -> &'static str {
        match self {
            Self::Cpu => "cpu",
            Self::Wait(kind) => kind.name(),
            Self::MemoryGrowth => "memory_growth",
            Self::Ipc => "ipc",
        }
    }
}

#[derive(Default)]
pub struct Verdict {
    /// `None` if nothing has changed.
    pub cause: Option<Cause>,
    pub function: Option<String>,
    pub sentence: String,
    pub command: Option<String>,
}

impl Memory {
    /// Much faster than it did before.
    pub fn has_grown(&self) -> bool {
        let growth = self.during.saturating_sub(self.before);
        growth >= LEAST_GROWTH_BYTES.max((self.before as f64 * LEAST_GROWTH_PART) as u64)
            && growth >= 2 * self.before.saturating_sub(self.earlier)
    }
}

pub fn has_changed([before, during]: [f64; 2]) -> bool {
    (during - before).abs() >= LEAST_CHANGE_OF_IPC * before
}

/// How much a rise counts, where 1 is a thread. Threads that are held up by something else, or that have
/// less to do, pile up in some kinds, and those count for less.
fn weight_of(kind: WaitKind, facts: &Facts) -> f64 {
    let [quota_before, quota_during] = facts.quotas.map(|it| it.unwrap_or(f64::INFINITY));
    match kind {
        // Its own appetite is what makes it wait.
        WaitKind::RunQueue if facts.cpu.has_risen() => 0.0,
        WaitKind::Throttled if facts.cpu.has_risen() && quota_during >= quota_before => 0.0,
        WaitKind::Throttled => 2.0,
        WaitKind::Poll | WaitKind::Condition | WaitKind::Other => 0.5,
        WaitKind::Sleep => 0.1,
        _ => 1.0,
    }
}

fn largest_rise(facts: &Facts) -> Option<Cause> {
    let waits = facts.waits.iter().filter(|(_, it)| it.has_risen());
    let mut rises: Vec<_> =
        waits.map(|(&kind, it)| (Cause::Wait(kind), it.rise() * weight_of(kind, facts))).collect();
    rises.extend(facts.cpu.has_risen().then(|| (Cause::Cpu, facts.cpu.rise())));
    rises.extend(facts.memory.filter(Memory::has_grown).map(|it| {
        let part = (it.during - it.before) as f64 / it.before.max(SMALL_SERVICE_BYTES) as f64;
        (Cause::MemoryGrowth, part.min(1.0))
    }));
    rises.into_iter().max_by(|a, b| a.1.total_cmp(&b.1)).map(|(cause, _)| cause)
}

/// Where nothing has risen as a whole.
fn largest_other_change(facts: &Facts) -> Option<Cause> {
    let has_moved =
        |it: &Riser| it.kind.is_none() && it.rise() >= LEAST_PART_OF_CHANGE * facts.cpu.during;
    let falls = facts.waits.iter().filter(|(_, it)| it.has_changed);
    let of_waits =
        falls.min_by(|a, b| a.1.rise().total_cmp(&b.1.rise())).map(|(&kind, _)| Cause::Wait(kind));
    let of_cpu =
        (facts.cpu.has_changed || facts.functions.iter().any(has_moved)).then_some(Cause::Cpu);
    of_cpu.or(facts.ipc.filter(|&ipc| has_changed(ipc)).map(|_| Cause::Ipc)).or(of_waits)
}

fn awaited(kind: WaitKind) -> &'static str {
    match kind {
        WaitKind::Throttled => "throttled by its CPU quota",
        WaitKind::RunQueue => "waiting for a CPU on the run queue",
        WaitKind::Memory => "stalled for memory",
        WaitKind::Disk => "waiting for a disk",
        WaitKind::Lock => "waiting for a lock",
        WaitKind::Network => "waiting for a peer on the network",
        WaitKind::Pipe => "waiting on a pipe",
        WaitKind::Poll => "waiting in a poll",
        WaitKind::Condition => "waiting on a condition",
        WaitKind::Sleep => "in a sleep",
        WaitKind::Idle | WaitKind::Other => "in other waits",
    }
}

fn course(measure: Measure) -> String {
    let verb = if measure.rise() > 0.0 { "rose" } else { "fell" };
    format!("{verb} from {:.2} to {:.2}", measure.before, measure.during)
}

/// As a shell takes it.
fn quoted(word: &str) -> String {
    shlex::try_quote(word).map_or_else(|_| word.to_owned(), Into::into)
}

fn times(range: Range) -> [String; 2] {
    [range.since, range.until].map(|ns| render::exact_time(ns / 1_000_000))
}

fn diff_command(facts: &Facts, session: &str, options: &str) -> String {
    let [before, during] = facts.ranges.map(|range| times(range).join(".."));
    let subject = if session.is_empty() {
        facts.target.clone()
    } else {
        format!("{session}:{}", facts.target)
    };
    format!(
        "perfctl diff {} {}{options}",
        quoted(&format!("{subject}@{before}")),
        quoted(&format!("@{during}"))
    )
}

fn report_command(facts: &Facts, subject: &str, options: &str) -> String {
    let [since, until] = times(facts.ranges[1]).map(|time| quoted(&time));
    format!("perfctl report {} --since {since} --until {until}{options}", quoted(subject))
}

fn main_function(facts: &Facts, kind: Option<WaitKind>, rise: f64) -> Option<String> {
    let largest = facts.functions.iter().find(|it| it.kind == kind)?;
    (largest.rise() >= LEAST_PART_OF_CHANGE * rise && !largest.name.starts_with('['))
        .then(|| largest.name.clone())
}

fn of_cpu(facts: &Facts) -> Verdict {
    let function = main_function(facts, None, facts.cpu.rise().abs());
    let sentence = match (&function, facts.cpu.has_changed) {
        (Some(name), true) if facts.cpu.has_risen() => {
            format!("Its CPU use {} CPUs, above all in {name}.", course(facts.cpu))
        }
        (Some(name), false) => {
            format!("It used as much CPU as before, but much of that moved to {name}.")
        }
        (None, false) => "It used as much CPU as before, but in other code.".into(),
        (_, true) => format!("Its CPU use {} CPUs.", course(facts.cpu)),
    };
    Verdict { cause: None, function, sentence, command: Some(diff_command(facts, "", "")) }
}

fn of_wait(facts: &Facts, kind: WaitKind, measure: Measure) -> Verdict {
    let is_for_cpu = [WaitKind::Throttled, WaitKind::RunQueue].contains(&kind);
    let function = main_function(facts, Some(kind), measure.rise()).filter(|_| !is_for_cpu);
    let mut command = report_command(facts, &format!("{OF_WAITS}:{}", facts.target), "");
    let detail = match (kind, &function, facts.quotas[1], &facts.neighbour) {
        (_, Some(name), ..) => format!(", above all in {name}"),
        (WaitKind::Throttled, _, Some(cpus), _) => format!(", under a limit of {cpus:.2} CPUs"),
        (WaitKind::RunQueue, .., Some(it)) => {
            format!(
                ", while a noisy neighbour, {}, went from {:.2} to {:.2} CPUs",
                it.name, it.before, it.during
            )
        }
        _ => String::new(),
    };
    if kind == WaitKind::RunQueue {
        command = report_command(facts, "/", " --by service_name");
    }
    let Measure { before, during, .. } = measure;
    let sentence = format!(
        "On average {during:.2} of its threads were {}, {} from {before:.2}{detail}.",
        awaited(kind),
        if during > before { "up" } else { "down" }
    );
    Verdict { cause: None, function, sentence, command: Some(command) }
}

pub fn of(facts: &Facts) -> Verdict {
    let cause = largest_rise(facts).or_else(|| largest_other_change(facts));
    let plain = |sentence, command| Verdict { sentence, command, ..Verdict::default() };
    let verdict = match (cause, facts.memory, facts.ipc) {
        (Some(Cause::Cpu), ..) => of_cpu(facts),
        (Some(Cause::Wait(kind)), ..) => of_wait(facts, kind, facts.waits[&kind]),
        (Some(Cause::MemoryGrowth), Some(memory), _) => plain(
            format!(
                "Its anonymous memory grew from {} to {}.",
                bytes(memory.before),
                bytes(memory.during)
            ),
            Some(format!(
                "perfctl record {} --preset growth --duration 30s",
                quoted(&facts.target)
            )),
        ),
        (Some(Cause::Ipc), _, Some([before, during])) => plain(
            format!("Its instructions per cycle went from {before:.2} to {during:.2}."),
            Some(format!("perfctl record {} --preset cache --duration 30s", quoted(&facts.target))),
        ),
        _ => plain("In that range, nothing changed beyond noise.".into(), None),
    };
    Verdict { cause, ..verdict }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cause(cpu: [f64; 2], waits: &[(WaitKind, f64)], memory_mib: [u64; 3]) -> Option<Cause> {
        let measure =
            |[before, during]: [f64; 2]| Measure { before, during, has_changed: before != during };
        let [earlier, before, during] = memory_mib.map(|mib| mib << 20);
        let facts = Facts {
            target: "/a".into(),
            ranges: [Range { since: 0, until: 1 }; 2],
            cpu: measure(cpu),
            waits: waits.iter().map(|&(kind, during)| (kind, measure([0.0, during]))).collect(),
            quotas: [Some(2.0); 2],
            memory: Some(Memory { earlier, before, during, in_files: [0; 2], pressure: None }),
            ipc: None,
            new_builds: Vec::new(),
            functions: Vec::new(),
            neighbour: None,
            notes: Vec::new(),
        };
        of(&facts).cause
    }

    #[test]
    fn a_cause_leads_and_not_its_larger_effect() {
        use WaitKind::*;
        let flat = [100; 3];
        assert_eq!(cause([0.1, 2.0], &[(RunQueue, 6.0), (Throttled, 4.0)], flat), Some(Cause::Cpu));
        assert_eq!(cause([0.5, 0.4], &[(RunQueue, 6.0)], flat), Some(Cause::Wait(RunQueue)));
        assert_eq!(
            cause([0.5; 2], &[(Lock, 3.0), (Sleep, 4.0), (Condition, 4.0)], flat),
            Some(Cause::Wait(Lock))
        );
        assert_eq!(cause([0.1, 0.15], &[(Sleep, 1.0)], [100, 100, 150]), Some(Cause::MemoryGrowth));
        assert_eq!(cause([0.5; 2], &[], [100, 150, 200]), None);
    }
}
