//! What each thread of a target is doing now: one census, through the pipeline, into a table.

use std::sync::Arc;

use cgperf_kernel::now;
use cgperf_pipeline::{Aggregator, NamedSample, NamedTask, OneThread, Resolver, Sink, Sums};
use cgperf_profile::{Counts, Key, Row, Stack, Table, Value};
use cgperf_proto as api;
use cgperf_record::{Tid, Timestamp};
use hashbrown::{HashMap, HashSet};

use super::Environment;
use super::worker::sum_limits;
use crate::error::{Cause, Error};
use crate::loader::Lookup;
use crate::plan::Plan;
use crate::source::{Attachment, Findings, InputHooks};

const WAITS_FOR: Key = Key::fixed("waits_for");
const DEADLOCK: Key = Key::fixed("deadlock");

struct Thread {
    task: Arc<NamedTask>,
    stack: Stack,
    holder: Option<Tid>,
}

#[derive(Default)]
struct Threads {
    by_tid: HashMap<Tid, Thread>,
    missed: u64,
}

impl Sink for Threads {
    fn is_open(&self) -> bool {
        true
    }

    fn sample(&mut self, named: &NamedSample<'_>, _: &mut Resolver) {
        let thread =
            Thread { task: named.task.clone(), stack: named.stack.clone(), holder: named.holder };
        self.by_tid.insert(named.origin.task.tid, thread);
    }

    fn missed(&mut self, samples: u64) {
        self.missed += samples;
    }
}

/// For each thread that is in a cycle of waits, the lowest tid there.
fn deadlocks(holders: &HashMap<Tid, Tid>) -> HashMap<Tid, Tid> {
    let (mut found, mut visited) = (HashMap::new(), HashSet::new());
    for &start in holders.keys() {
        let followed = std::iter::successors(Some(start), |tid| holders.get(tid).copied());
        let path: Vec<_> = followed.take_while(|&tid| visited.insert(tid)).collect();
        let next = path.last().and_then(|last| holders.get(last));
        let cycle = &path[path.iter().position(|tid| Some(tid) == next).unwrap_or(path.len())..];
        let lowest = cycle.iter().copied().min();
        found.extend(cycle.iter().copied().zip(lowest.into_iter().cycle()));
    }
    found
}

fn table_of(threads: &HashMap<Tid, Thread>, findings: &Findings) -> Table {
    let lasting = threads.iter().filter(|(tid, _)| findings.lasting_waiters.contains(*tid));
    let deadlocks = deadlocks(&lasting.filter_map(|(tid, it)| Some((*tid, it.holder?))).collect());
    let keys = [
        Key::PID,
        Key::TID,
        Key::COMM,
        Key::CGROUP,
        Key::WAIT_KIND,
        WAITS_FOR,
        DEADLOCK,
        Key::STACK,
    ];
    let number = |tid: Option<Tid>| tid.map_or(Value::Absent, |tid| Value::Number(tid.0.into()));
    let mut sorted: Vec<_> = threads.iter().collect();
    sorted.sort_by_key(|(tid, thread)| (thread.task.pid, **tid));
    let row = |(tid, thread): (&Tid, &Thread)| {
        let is_running = findings.running.contains(tid);
        let cell = |key: &Key| match key {
            _ if *key == Key::WAIT_KIND && is_running => Value::Absent,
            _ if *key == WAITS_FOR => number(thread.holder),
            _ if *key == DEADLOCK => number(deadlocks.get(tid).copied()),
            _ if *key == Key::STACK => {
                // The kernel's frames of a running thread are those of its making way for the census.
                let frames =
                    thread.stack.frames().iter().filter(|it| !(is_running && it.is_kernel()));
                Value::Stack(Stack::new(&frames.cloned().collect::<Vec<_>>()))
            }
            _ => thread.task.labels.get(key).cloned().unwrap_or(Value::Absent),
        };
        Row {
            cells: keys.iter().map(cell).collect(),
            own: Counts { samples: 1, values: Vec::new() },
            total: None,
        }
    };
    Table { rows: sorted.into_iter().map(row).collect(), keys: keys.into(), ..Table::default() }
}

/// `open` takes the census that the plan has. The session has only notes.
pub fn dump_threads(
    env: &Environment,
    plan: &Plan,
    open: impl FnOnce(InputHooks) -> Result<Attachment, Error>,
) -> Result<(Table, api::Session), Error> {
    let _files = env.loader.holds.add_reader(|| ());
    let hooks = InputHooks {
        owner: None,
        windows: None,
        wants_each_sample: true,
        wants_credentials: false,
    };
    let mut attachment = open(hooks)?;
    let mut census = attachment
        .census
        .take()
        .ok_or_else(|| Cause::Internal.at("", crate::error::INTERNAL_ERROR))?;

    let schema = Arc::new(plan.schema.clone());
    let mut sums = Sums::new(&schema, None, sum_limits(&schema, &env.config().limits));
    let resolver = Resolver::new(
        Lookup::live(&env.loader),
        attachment.source.tracker.processes.clone(),
        &schema,
    );
    let (mut aggregator, mut threads) =
        (Aggregator::new(resolver, Box::new(OneThread)), Threads::default());
    let batch = census.take(aggregator.spare_batch());
    aggregator.begin_round(vec![batch], now(), &mut sums, &mut threads);
    aggregator.advance(Timestamp::MAX, Timestamp::MAX, &mut sums, &mut threads);
    aggregator.close(now(), &mut sums, &mut threads);

    let mut notes = census.notes(false);
    notes.extend(sums.remarks.sentences());
    notes.extend(plan.census.iter().filter(|it| !it.uses_bpf).map(|it| {
        let lacking = if it.avoids_quotas {
            "that can run, or are under a CPU quota,"
        } else {
            "that can run"
        };
        format!(
            "Without BPF, threads {lacking} have no stack. `perfctl info` says why there is none."
        )
    }));
    if threads.missed > 0 {
        notes.push(format!(
            "{} threads are missing for want of memory. Raise limits.session_memory.",
            threads.missed
        ));
    }
    Ok((
        table_of(&threads.by_tid, &census.findings()),
        api::Session { notes, ..api::Session::default() },
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_threads_of_a_cycle_are_in_its_deadlock() {
        let waits = [(1, 2), (2, 3), (3, 4), (4, 2), (5, 5), (6, 7), (8, 4), (10, 9), (9, 10)];
        let found = deadlocks(&waits.into_iter().map(|(a, b)| (Tid(a), Tid(b))).collect());
        let mut found: Vec<_> = found.into_iter().map(|(a, b)| (a.0, b.0)).collect();
        found.sort();
        assert_eq!(found, [(2, 2), (3, 2), (4, 2), (5, 5), (9, 9), (10, 9)]);
    }
}
