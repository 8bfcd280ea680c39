//! Open groups, and the running totals of what they have counted.

use std::time::Instant;

use cgperf_kernel::PerfEvent;
use cgperf_kernel::cgroup::CgroupPath;
use cgperf_pipeline::Schema;
use cgperf_record::{CpuId, EventId};
use hashbrown::{HashMap, HashSet};

use crate::plan::{EventSet, Role};

/// The kernel refuses a group whose read would be larger.
const MAX_READ_BYTES: usize = 16 << 10;

#[derive(Clone, Copy, Debug, Default)]
pub struct EventTotal {
    pub count: u64,
    pub enabled_ns: u64,
    pub running_ns: u64,
    /// How often its pinned group was found to have lost its place on some CPU's PMU.
    pub evictions: u64,
}

/// None of its numbers ever goes down.
#[derive(Clone, Debug, Default)]
pub struct Totals {
    pub events: Vec<EventTotal>,
    pub samples_lost: u64,
    pub readings_lost: u64,
    /// What the events that only read a group have counted.
    pub readings_taken: u64,
    pub filtered: u64,
    /// Records of companions that found their ring full.
    pub unwritten: u64,
    pub skipped: u64,
    pub skipped_at_most: u64,
    /// By layout, how many periods its events have counted, where those are fixed.
    pub overflows: HashMap<usize, u64>,
    /// For counting: what each cgroup's own events, or else threads', have counted and nobody has taken.
    pub untaken: HashMap<Option<CgroupPath>, Vec<u64>>,
}

impl Totals {
    /// What has been counted since `baseline`, on top of `earlier`.
    pub fn rebased(mut self, baseline: &Self, earlier: &Self) -> Self {
        for ((now, base), earlier) in
            self.events.iter_mut().zip(&baseline.events).zip(&earlier.events)
        {
            now.count = now.count - base.count + earlier.count;
            now.enabled_ns = now.enabled_ns - base.enabled_ns + earlier.enabled_ns;
            now.running_ns = now.running_ns - base.running_ns + earlier.running_ns;
            now.evictions = now.evictions - base.evictions + earlier.evictions;
        }
        let rebase = |field: fn(&Self) -> u64| field(&self) - field(baseline) + field(earlier);
        Self {
            samples_lost: rebase(|it| it.samples_lost),
            readings_lost: rebase(|it| it.readings_lost),
            readings_taken: rebase(|it| it.readings_taken),
            filtered: rebase(|it| it.filtered),
            unwritten: rebase(|it| it.unwritten),
            skipped: rebase(|it| it.skipped),
            skipped_at_most: rebase(|it| it.skipped_at_most),
            overflows: HashMap::new(),
            events: self.events,
            untaken: HashMap::new(),
        }
    }
}

pub struct OpenGroup {
    /// An index into the layout's groups.
    pub group: usize,
    pub cpu: CpuId,
    events: Vec<PerfEvent>,
    /// As last read: the enabled and running times, and each member's count and losses.
    times: (u64, u64),
    values: Vec<(u64, u64)>,
    /// When it was last read, or found evicted.
    seen: Instant,
    is_evicted: bool,
}

impl OpenGroup {
    pub fn new(group: usize, cpu: CpuId, events: Vec<PerfEvent>) -> Self {
        Self {
            group,
            cpu,
            values: vec![(0, 0); events.len()],
            times: (0, 0),
            events,
            seen: Instant::now(),
            is_evicted: false,
        }
    }

    /// Returns the nanoseconds since it was last seen.
    fn mark_seen(&mut self) -> u64 {
        std::mem::replace(&mut self.seen, Instant::now()).elapsed().as_nanos() as u64
    }

    pub fn leader(&self) -> &PerfEvent {
        &self.events[0]
    }
}

pub struct Owner {
    pub groups: Vec<OpenGroup>,
    pub layouts: HashSet<EventId>,
    is_thread: bool,
    cgroup: Option<CgroupPath>,
}

fn rise(last: &mut u64, now: Option<u64>) -> u64 {
    let rise = now.unwrap_or(0).saturating_sub(*last);
    *last += rise;
    rise
}

/// What one interval would have counted, had the group been on the PMU throughout.
fn scaled(count: u64, enabled: u64, running: u64) -> u64 {
    match running {
        1.. if running < enabled => {
            (u128::from(count) * u128::from(enabled) / u128::from(running)) as u64
        }
        _ => count,
    }
}

impl Owner {
    pub fn new(is_thread: bool, cgroup: Option<CgroupPath>) -> Self {
        Self { groups: Vec::new(), layouts: HashSet::new(), is_thread, cgroup }
    }

    pub fn disable(&self) {
        // It fails only for an event that the kernel has already taken away.
        self.groups.iter().for_each(|open| drop(open.leader().disable()));
    }

    /// The kernel never tries such a group again by itself.
    pub fn enable_evicted(&self) {
        // If it still does not fit, the next read finds that.
        self.groups
            .iter()
            .filter(|open| open.is_evicted)
            .for_each(|open| drop(open.leader().enable()));
    }

    /// Adds what has been counted since the last call.
    pub fn read(&mut self, event_set: &EventSet, schema: &Schema, totals: &mut Totals) {
        let scale = schema.counting;
        let (mut buffer, mut rises) =
            ([0; MAX_READ_BYTES], vec![EventTotal::default(); totals.events.len()]);
        let is_host_wide = !self.is_thread && self.cgroup.is_none();
        for open in &mut self.groups {
            let group = &event_set.groups[open.group];
            let read = match open.events[0].read(&mut buffer) {
                Ok(Some(read)) => read,
                Ok(None) => {
                    // Its own clock has stopped too. Only a host-wide group is known to be wanted all the time.
                    let missed = open.mark_seen();
                    let missed = if is_host_wide { missed } else { 0 };
                    open.is_evicted = true;
                    for event in group.members.iter().filter_map(|member| member.role.event()) {
                        totals.events[event].evictions += 1;
                        totals.events[event].enabled_ns += missed;
                    }
                    continue;
                }
                // A clone is being made or torn down. The next read has its counts.
                Err(_) => continue,
            };
            let (mut enabled, running) = (
                rise(&mut open.times.0, read.enabled_ns),
                rise(&mut open.times.1, read.running_ns),
            );
            if !group.has_hardware() {
                enabled = running;
            }
            let since_seen = open.mark_seen();
            if std::mem::take(&mut open.is_evicted) && is_host_wide {
                // The rest was before its eviction, and has been added already.
                enabled = enabled.min(since_seen);
            }
            let mut layout = event_set.first_layout(open.group);
            for ((member, value), last) in
                group.members.iter().zip(read.values()).zip(&mut open.values)
            {
                let (count, lost) =
                    (rise(&mut last.0, Some(value.count)), rise(&mut last.1, value.lost));
                if let Some(period) = member.fixed_period() {
                    let overflows = last.0 / period - (last.0 - count) / period;
                    *totals.overflows.entry(layout).or_default() += overflows;
                }
                layout += usize::from(member.role.writes());
                if member.role == Role::Reads {
                    totals.readings_taken += count;
                    totals.readings_lost += lost;
                }
                let Some(event) = member.role.event() else { continue };
                totals.samples_lost += lost;
                let sum = &mut rises[event];
                sum.running_ns += running;
                // On each CPU or core type, a thread's event is enabled for its time on all of them.
                if self.is_thread && group.has_hardware() {
                    sum.count += count;
                    // Its time on a core type that lacks the event is no time to make up for.
                    let is_partial = schema.events[event].is_partial;
                    sum.enabled_ns =
                        if is_partial { sum.running_ns } else { sum.enabled_ns.max(enabled) };
                } else {
                    sum.count += if scale { scaled(count, enabled, running) } else { count };
                    sum.enabled_ns += enabled;
                }
            }
        }
        let has_own_counts = scale && !is_host_wide;
        for (event, rise) in rises.iter().enumerate() {
            let count = if scale && self.is_thread {
                scaled(rise.count, rise.enabled_ns, rise.running_ns)
            } else {
                rise.count
            };
            if has_own_counts && count > 0 {
                totals
                    .untaken
                    .entry(self.cgroup.clone())
                    .or_insert_with(|| vec![0; rises.len()])[event] += count;
            }
            let total = &mut totals.events[event];
            total.count += count;
            total.enabled_ns += rise.enabled_ns;
            total.running_ns += rise.running_ns;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_interval_is_scaled_by_its_own_times_alone() {
        // Scaling the totals would give 2000 and then 1466: a counter that goes backwards.
        let (mut last, mut sum) = ([0; 3], Vec::new());
        for now in [[1000, 100, 50], [1100, 200, 150], [1100, 300, 150]] {
            let [count, enabled, running] = [0, 1, 2].map(|at| rise(&mut last[at], Some(now[at])));
            sum.push(sum.last().unwrap_or(&0) + scaled(count, enabled, running));
        }
        assert_eq!(sum, [2000, 2100, 2100]);
    }
}
