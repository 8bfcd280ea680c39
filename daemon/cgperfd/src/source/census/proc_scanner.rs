//! Lists threads from their cgroups, and finds where they are from /proc.

use std::collections::BTreeMap;
use std::fs::File;
use std::sync::atomic::Ordering;
use std::time::Duration;

use cgperf_kernel::SystemCall;
use cgperf_kernel::cgroup::CgroupPath;
use cgperf_programs::census::{KernelCopy, Sighting, ThreadState};
use cgperf_record::companion::mix;
use cgperf_record::{CgroupId, Pid, Tid, WaitKind};
use hashbrown::HashMap;

use super::Shift;
use super::scanner::{Observer, Slices};
use crate::procfs::{self, SchedulerStats};

/// Further threads' files are opened for each read.
const MAX_OPEN_FILES: usize = 4096;
/// Less of a thread's time on a run queue waits for more.
const LEAST_QUEUED_NS: u64 = 2_000_000;

struct Followed {
    /// `None` for a thread of the kernel.
    pid: Option<Pid>,
    file: Option<File>,
    /// As far as it has been told of.
    queued_ns: Option<u64>,
    is_seen: bool,
}

/// A line of `/proc/TID/syscall`, other than `running`.
#[derive(Debug, PartialEq, Eq)]
struct Blocked {
    number: i64,
    arguments: [u64; 3],
    stack_pointer: u64,
    instruction: u64,
}

impl Blocked {
    fn parse(line: &str) -> Option<Self> {
        let mut fields = line.split_whitespace();
        let number = fields.next()?.parse().ok()?;
        let words = fields.map(|it| u64::from_str_radix(it.strip_prefix("0x")?, 16).ok());
        match words.collect::<Option<Vec<_>>>()?[..] {
            [stack_pointer, instruction] => {
                Some(Self { number, arguments: [0; 3], stack_pointer, instruction })
            }
            [a, b, c, _, _, _, stack_pointer, instruction] => {
                Some(Self { number, arguments: [a, b, c], stack_pointer, instruction })
            }
            _ => None,
        }
    }
}

pub struct ProcScanner<'a> {
    shift: &'a Shift,
    threads: HashMap<Tid, Followed>,
    /// Of each cgroup with those above it, when it was last read.
    throttled: HashMap<CgroupId, Duration>,
}

impl<'a> ProcScanner<'a> {
    pub fn new(shift: &'a Shift) -> Self {
        Self { shift, threads: HashMap::new(), throttled: HashMap::new() }
    }

    fn cgroups(&self) -> BTreeMap<CgroupPath, CgroupId> {
        let setup = &self.shift.setup;
        if setup.target.task().is_some() {
            return setup.target.cgroups().iter().map(|it| (it.path.clone(), it.id)).collect();
        }
        setup.tracker.catch_up();
        let mut known: Vec<_> = setup
            .tracker
            .processes
            .table()
            .cgroups
            .iter()
            .map(|(id, it)| (it.path.clone(), *id))
            .collect();
        // Of two with one path, the later has taken the other's place.
        known.sort_by_key(|(_, id)| id.0);
        known.into_iter().filter(|(path, id)| setup.wants_cgroup(*id, Some(path))).collect()
    }

    /// With how long it has been on a run queue since that was last told.
    fn look_at(&mut self, tid: Tid) -> Option<(Pid, SchedulerStats, u64)> {
        let has_room = self.threads.len() < MAX_OPEN_FILES;
        let thread = self.threads.entry(tid).or_insert_with(|| {
            let pid = procfs::status(tid).filter(|it| it.resident_bytes > 0).map(|it| it.pid);
            let file = (has_room && pid.is_some()).then(|| SchedulerStats::open(tid)).flatten();
            Followed { pid, file, queued_ns: None, is_seen: true }
        });
        thread.is_seen = true;
        let pid = thread.pid?;
        let stats = match &thread.file {
            Some(file) => SchedulerStats::read(file),
            None => SchedulerStats::open(tid).as_ref().and_then(SchedulerStats::read),
        };
        // Another thread may have its number by the next scan.
        thread.is_seen = stats.is_some();
        let (stats, told) = (stats?, thread.queued_ns.get_or_insert(stats?.queued_ns));
        let queued =
            Some(stats.queued_ns.saturating_sub(*told)).filter(|&ns| ns >= LEAST_QUEUED_NS);
        *told += queued.unwrap_or(0);
        Some((pid, stats, queued.unwrap_or(0)))
    }

    /// `None` for a thread that is running, or that could be.
    fn copy(&self, pid: Pid, tid: Tid, runs: u64) -> Option<KernelCopy> {
        let setup = &self.shift.setup;
        let may_hang = self.shift.avoids(pid)
            || setup.plan.avoids_quotas && setup.target.reach.hierarchy.is_under_quota(tid);
        self.shift.busy_with.store(pid.0, Ordering::Relaxed);
        let line = (!may_hang).then(|| procfs::read(tid, "syscall")).flatten();
        self.shift.busy_with.store(0, Ordering::Relaxed);
        let mut copy = KernelCopy { runs, ..KernelCopy::default() };
        let Some(line) = line else {
            return procfs::status(tid)
                .filter(|it| it.state != 'R' && !it.is_zombie())
                .map(|_| copy);
        };
        let Blocked { number, arguments, stack_pointer, instruction } =
            Blocked::parse(&String::from_utf8_lossy(&line))?;
        // A 32-bit program has other numbers and registers, and a zombie has none.
        if let Some(cpu) = setup.architecture.filter(|_| stack_pointer > u32::MAX.into()) {
            copy.call = Some(SystemCall { number, arguments });
            copy.registers = vec![0; 1 + cpu.saved_stack_pointer().max(cpu.saved_instruction())];
            copy.registers[cpu.saved_stack_pointer()] = stack_pointer;
            copy.registers[cpu.saved_instruction()] = instruction;
        }
        Some(copy)
    }

    /// Since it was last asked, by its own quota and those above.
    fn throttled_ns(&mut self, path: &CgroupPath, id: CgroupId) -> u64 {
        let hierarchy = &self.shift.setup.target.reach.hierarchy;
        let total =
            path.ancestry().filter_map(|it| hierarchy.throttling(&it)).map(|it| it.time).sum();
        let before = self.throttled.insert(id, total).unwrap_or(total);
        total.saturating_sub(before).as_nanos() as u64
    }

    fn scan_cgroup(
        &mut self,
        (path, cgroup): (&CgroupPath, CgroupId),
        slices: &mut Slices<'_>,
        observer: &mut impl Observer,
    ) {
        let target = &self.shift.setup.target;
        let tids = match target.task() {
            Some(_) => target.threads(),
            None => target.reach.hierarchy.threads_in(path),
        };
        let (mut queued, is_new) =
            (Vec::new(), !tids.is_empty() && !self.throttled.contains_key(&cgroup));
        for tid in tids {
            let Some((pid, stats, queued_ns)) = self.look_at(tid) else { continue };
            let key = mix([tid.0.into(), stats.runs, stats.running_ns, cgroup.0]);
            let mut sighting = Sighting { pid, tid, cgroup, state: ThreadState::Blocked, key };
            queued.extend((queued_ns > 0).then_some((sighting, queued_ns)));
            let copy = observer.wants_copy(&sighting).then(|| self.copy(pid, tid, stats.runs));
            if matches!(copy, Some(None)) {
                sighting.state = ThreadState::Running;
            }
            observer.observe(&sighting, copy.flatten());
            slices.rest_if_due();
        }
        let total: u64 = queued.iter().map(|(_, ns)| ns).sum();
        let throttled = if total > 0 || is_new { self.throttled_ns(path, cgroup) } else { 0 };
        // Which of them the quota held back is not known, so each has the same share.
        for (sighting, ns) in queued {
            let part =
                (u128::from(ns) * u128::from(throttled.min(total)) / u128::from(total)) as u64;
            for (kind, ns) in [(WaitKind::Throttled, part), (WaitKind::RunQueue, ns - part)] {
                if ns > 0 {
                    observer.observe_past(&sighting, kind, ns);
                }
            }
        }
    }

    pub fn scan(&mut self, slices: &mut Slices<'_>, observer: &mut impl Observer) {
        let cgroups = self.cgroups();
        for (path, &id) in &cgroups {
            self.scan_cgroup((path, id), slices, observer);
            slices.rest_if_due();
        }
        self.threads.retain(|_, thread| std::mem::take(&mut thread.is_seen));
        if self.throttled.len() > 2 * cgroups.len() {
            self.throttled.retain(|id, _| cgroups.values().any(|known| known == id));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_is_read_whole_or_not_at_all() {
        let line = "202 0x7f10 0x80 0x2 0x0 0x0 0x0 0x7ffd0 0x7f55\n";
        let blocked = Blocked {
            number: 202,
            arguments: [0x7f10, 0x80, 2],
            stack_pointer: 0x7ffd0,
            instruction: 0x7f55,
        };
        assert_eq!(Blocked::parse(line), Some(blocked));
        assert_eq!(
            Blocked::parse("-1 0x10 0x20\n").map(|it| (it.number, it.instruction)),
            Some((-1, 0x20))
        );
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..500 {
            let mut fields: Vec<_> = line.split(' ').collect();
            fields[random.usize(..9)] = ["running", "", "0x", "0x1 0x2", "é"][random.usize(..5)];
            assert_eq!(Blocked::parse(&fields.join(" ")), None, "{fields:?}");
        }
    }
}
