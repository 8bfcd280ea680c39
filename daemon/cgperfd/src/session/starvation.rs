//! Reads how long a session's cgroups, and those above them, are kept from a CPU.
//!
//! A cgroup takes its totals with it. So one with a quota is read in each round once it has run, and
//! more often while it is throttled. The others are read seldom, since a host has hundreds.

use std::time::{Duration, Instant};

use cgperf_history::{Pressure, Quota, Starvation, Starvations};
use cgperf_kernel::cgroup::{self, CgroupPath, Hierarchy, Throttling};
use cgperf_kernel::thread_cpu_time;
use cgperf_pipeline::gather::CgroupSelection;
use cgperf_proto as api;
use cgperf_record::CgroupId;
use hashbrown::{HashMap, HashSet};

use crate::source::{Part, Target};

/// How long a cgroup is read often once it has been throttled.
const ALERT_TIME: Duration = Duration::from_secs(5);
const SHORTEST_POLL: Duration = Duration::from_millis(100);
/// With many such cgroups, the time between polls grows by this for each.
const POLL_TIME_EACH: Duration = Duration::from_millis(25);
/// A search through the target's processes takes one part in so many of the time.
const SEARCH_REST: u32 = 10_000;
/// The totals of idle cgroups are checked for removal once there are this many.
const FEW_CGROUPS: usize = 1024;

/// A cgroup as it was last read.
#[derive(Clone, Default)]
struct Totals {
    id: Option<CgroupId>,
    throttled: Duration,
    periods: u64,
    pressure: Option<cgroup::Pressure>,
    has_quota: bool,
    /// Its descendants' throttling since then, and from before as far as its own did not match it.
    below: Duration,
    unmatched: Duration,
}

#[derive(Clone)]
pub struct StarvationMeter {
    target: Target,
    totals: HashMap<CgroupPath, Totals>,
    /// In which something has run since all were last read, with their ancestors.
    busy: HashSet<CgroupPath>,
    /// Those of them in which something ran in this round.
    active: HashSet<CgroupPath>,
    /// For a process or a thread: where it has been since all were last read.
    visited: HashSet<CgroupPath>,
    /// Until when each is read often.
    alert: HashMap<CgroupPath, Instant>,
    /// The target's counterparts for the CPU controller, with their ancestors.
    elsewhere: Vec<CgroupPath>,
    next_search: Instant,
    crowd: usize,
    rises: Starvations,
}

fn nanoseconds(time: Duration) -> u64 {
    time.as_nanos() as u64
}

fn quota_of(throttling: Option<&Throttling>) -> Quota {
    match throttling.and_then(|it| it.quota) {
        Some(quota) => Quota::Limited { runtime: quota.runtime, period: quota.period },
        None => Quota::Unlimited,
    }
}

impl Totals {
    fn read(hierarchy: &Hierarchy, path: &CgroupPath) -> Self {
        let throttling = hierarchy.throttling(path);
        Self {
            id: hierarchy.id_of(path),
            throttled: throttling.as_ref().map_or(Duration::ZERO, |it| it.time),
            periods: throttling.as_ref().map_or(0, |it| it.periods),
            pressure: hierarchy.cpu_pressure(path),
            has_quota: throttling.is_some_and(|it| it.quota.is_some()),
            ..Self::default()
        }
    }

    /// A pod and its container are often throttled at once, and that must count once.
    fn beyond_descendants(&mut self, rise: Duration) -> Duration {
        let below = std::mem::take(&mut self.below);
        let earlier = std::mem::replace(&mut self.unmatched, below.saturating_sub(rise));
        rise.saturating_sub(below + earlier)
    }
}

impl StarvationMeter {
    pub fn new(target: &Target) -> Self {
        let (totals, busy, active, visited, alert, rises) = Default::default();
        let mut meter = Self {
            target: target.clone(),
            totals,
            busy,
            active,
            visited,
            alert,
            elsewhere: Vec::new(),
            next_search: Instant::now(),
            crowd: FEW_CGROUPS,
            rises,
        };
        let hierarchy = &target.reach.hierarchy;
        // A cgroup that is not among these is made later, and starts from nothing.
        for path in
            hierarchy.subtree(&target.reach.path).into_iter().chain(target.reach.path.ancestry())
        {
            meter.totals.entry(path).or_insert_with_key(|path| Totals::read(hierarchy, path));
        }
        meter.read_all();
        meter
    }

    /// Only a cgroup in which something runs can be throttled.
    pub fn note_busy(&mut self, path: &CgroupPath) {
        if self.target.task().is_some() {
            self.visited.insert(path.clone());
        }
        if !self.active.contains(path) {
            self.active.extend(path.ancestry());
        }
    }

    fn is_profiled(&self, path: &CgroupPath) -> bool {
        match self.target.membership() {
            Some(membership) => membership.includes(path) == Some(true),
            None if self.target.task().is_some() => self.visited.contains(path),
            None => self.target.home.contains(path),
        }
    }

    fn read(&mut self, path: &CgroupPath, with_pressure: bool) {
        let hierarchy = &self.target.reach.hierarchy;
        let (throttling, id) = (hierarchy.throttling(path), hierarchy.id_of(path));
        if id.is_none() && throttling.is_none() {
            self.totals.remove(path);
            self.alert.remove(path);
            return;
        }
        let mut rise = Starvation {
            quota: quota_of(throttling.as_ref()),
            is_above: !self.is_profiled(path),
            ..Starvation::default()
        };
        let last = self.totals.entry(path.clone()).or_default();
        if id.is_some() && last.id != id {
            *last = Totals { id, below: last.below, ..Totals::default() };
        }
        if let Some(now) = with_pressure.then(|| hierarchy.cpu_pressure(path)).flatten() {
            let (some, full) =
                last.pressure.replace(now).map_or(Default::default(), |it| (it.some, it.full));
            rise.pressure = Some(Pressure {
                some_ns: nanoseconds(now.some.saturating_sub(some)),
                full_ns: nanoseconds(now.full.saturating_sub(full)),
            });
        }
        let mut own = Duration::ZERO;
        if let Some(now) = throttling {
            let time = now.time.saturating_sub(std::mem::replace(&mut last.throttled, now.time));
            let periods =
                now.periods.saturating_sub(std::mem::replace(&mut last.periods, now.periods));
            own = last.beyond_descendants(time);
            rise.throttled_ns = nanoseconds(own);
            rise.throttled_periods = if own >= time / 2 { periods } else { 0 };
            last.has_quota = now.quota.is_some();
            if !time.is_zero() {
                self.alert.insert(path.clone(), Instant::now() + ALERT_TIME);
            }
        }
        for above in path.ancestry().skip(1).filter(|_| !own.is_zero()) {
            self.totals.entry(above).or_default().below += own;
        }
        self.rises.add(&path.to_string(), &rise);
    }

    fn read_each(&mut self, mut paths: Vec<CgroupPath>, with_pressure: bool) {
        // Children first.
        paths.sort_by(|a, b| b.cmp(a));
        paths.iter().for_each(|path| self.read(path, with_pressure));
    }

    /// Those that are being throttled.
    pub fn poll(&mut self) {
        let now = Instant::now();
        self.read_each(self.alert.keys().cloned().collect(), false);
        self.alert.retain(|path, until| {
            *until > now && self.totals.get(path).is_some_and(|it| it.has_quota)
        });
    }

    /// `None` while nothing needs it.
    pub fn poll_interval(&self) -> Option<Duration> {
        (!self.alert.is_empty())
            .then(|| SHORTEST_POLL.max(POLL_TIME_EACH * self.alert.len() as u32))
    }

    /// The busy ones that may have a quota. With a rare event, one can run on without further samples.
    pub fn read_limited(&mut self) {
        self.busy.extend(self.active.drain());
        let limited =
            self.busy.iter().filter(|path| self.totals.get(*path).is_none_or(|it| it.has_quota));
        self.read_each(limited.cloned().collect(), false);
    }

    /// Any of the busy ones may have been given a quota.
    pub fn review(&mut self) {
        self.busy.extend(self.active.drain());
        self.read_each(self.busy.iter().cloned().collect(), false);
        self.busy.retain(|path| self.totals.contains_key(path));
        self.forget_removed();
    }

    /// With separate hierarchies, the target's quota may be at another path.
    fn look_for_quotas_elsewhere(&mut self) {
        let (hierarchy, before) = (&self.target.reach.hierarchy, thread_cpu_time());
        self.elsewhere.clear();
        for cgroup in self.target.cgroups().iter().filter(|it| it.path.parent().is_some()) {
            let other = cgroup.path_for_cpu_controller().filter(|path| *path != cgroup.path);
            self.elsewhere.extend(other.iter().flat_map(CgroupPath::ancestry));
        }
        for path in &self.elsewhere {
            self.totals
                .entry(path.clone())
                .or_insert_with_key(|path| Totals::read(hierarchy, path));
        }
        self.next_search = Instant::now() + thread_cpu_time().saturating_sub(before) * SEARCH_REST;
    }

    /// The busy ones and the target's own, with their pressure.
    pub fn read_busy(&mut self) {
        if Instant::now() >= self.next_search {
            self.look_for_quotas_elsewhere();
        }
        let mut paths = std::mem::take(&mut self.busy);
        paths.extend(self.active.drain());
        paths.extend(self.elsewhere.iter().cloned());
        for cgroup in self.target.cgroups() {
            self.visited.insert(cgroup.path.clone());
            paths.extend(cgroup.path.ancestry());
        }
        self.read_each(paths.into_iter().collect(), true);
        self.visited.clear();
        self.forget_removed();
    }

    /// Also the target's descendants of which no sample has told.
    pub fn read_all(&mut self) {
        if matches!(self.target.part, Part::Whole | Part::Named(_)) {
            for cgroup in self.target.cgroups().iter().filter(|it| it.path.parent().is_some()) {
                self.busy.extend(self.target.reach.hierarchy.subtree(&cgroup.path));
            }
        }
        self.next_search = Instant::now();
        self.read_busy();
    }

    fn forget_removed(&mut self) {
        let hierarchy = &self.target.reach.hierarchy;
        if self.totals.len() > self.crowd {
            self.totals.retain(|path, it| it.id.is_none() || hierarchy.id_of(path).is_some());
            self.crowd = FEW_CGROUPS.max(2 * self.totals.len());
        }
    }

    /// What has been read since the last call.
    pub fn take(&mut self) -> Starvations {
        std::mem::take(&mut self.rises)
    }
}

/// As the API shows it. `None` where no cgroup was read.
pub fn describe_starvation(starvations: &Starvations) -> Option<api::Starvation> {
    let total = starvations.total()?;
    let max = match total.quota {
        Quota::Limited { runtime, period } => {
            format!("{} {}", runtime.as_micros(), period.as_micros())
        }
        Quota::Unlimited => "max".into(),
        Quota::Unknown => String::new(),
    };
    Some(api::Starvation {
        max,
        quota_cpus: total.quota.cpus(),
        quota_cgroup: total.quota.cpus().map(|_| total.quota_cgroup.to_string()),
        throttled_ns: Some(total.throttled_ns),
        throttled_periods: Some(total.throttled_periods),
        pressure_some_ns: total.pressure.map(|it| it.some_ns),
        pressure_full_ns: total.pressure.map(|it| it.full_ns),
    })
}
