//! What a session profiles, and who belongs to that as time goes on.

use std::sync::Arc;

use crate::procfs::{self, StartTime};
use cgperf_kernel::CpuList;
use cgperf_kernel::cgroup::{Cgroup, CgroupPath};
use cgperf_record::{Pid, Tid};
use parking_lot::Mutex;

use crate::discovery::Membership;
use crate::plan::{self, TargetKind};
use crate::tracker::Tracker;
use cgperf_pipeline::gather::CgroupSelection;
use cgperf_process::Family;

#[derive(Clone)]
pub struct Target {
    /// Nothing outside it is profiled.
    pub reach: Arc<Cgroup>,
    /// Where the target was at the start.
    pub home: CgroupPath,
    pub part: Part,
}

/// Which part of its reach a target is.
#[derive(Clone)]
pub enum Part {
    Whole,
    /// The cgroups with some labels, picked from the samples of shared events.
    Selected(Membership),
    /// Those whose labels name something, and which are few enough to have events of their own.
    Named(Arc<Matches>),
    Process(Task, Arc<Family>),
    Thread(Task),
}

#[derive(Clone, Copy)]
pub struct Task {
    pub pid: Pid,
    pub tid: Tid,
    pub started: StartTime,
}

/// The outermost cgroups that have some labels now.
pub struct Matches {
    pub membership: Membership,
    pub tops: Mutex<Vec<Arc<Cgroup>>>,
}

impl Matches {
    /// Returns whether any came or went.
    pub fn refresh(&self, reach: &Cgroup, tracker: &Tracker) -> bool {
        let mut known: Vec<_> =
            tracker.processes.table().cgroups.values().map(|known| known.path.clone()).collect();
        known.retain(|path| {
            reach.path.contains(path) && self.membership.includes(path) == Some(true)
        });
        known.sort();
        let mut tops = self.tops.lock();
        let mut has_changed = tops.extract_if(.., |top| top.is_removed()).count() > 0;
        for path in known {
            // Events on a cgroup and on its descendant would count the same thing twice.
            let overlaps =
                tops.iter().any(|top| top.path.contains(&path) || path.contains(&top.path));
            if !overlaps
                && reach.hierarchy.id_of(&path).is_some()
                && let Ok(cgroup) = reach.hierarchy.open(&path)
            {
                tops.push(Arc::new(cgroup));
                has_changed = true;
            }
        }
        has_changed
    }
}

impl Task {
    /// A process's first thread can exit before the others, and then stays as a zombie.
    fn has_exited(self, is_process: bool) -> bool {
        if !cgperf_kernel::thread_exists(self.pid, self.tid) {
            return true;
        }
        // What cannot be read just now is asked again in the next round.
        let is_another =
            StartTime::of(self.tid).is_ok_and(|now| now.is_some_and(|now| now != self.started));
        let is_zombie = procfs::status(self.tid).is_some_and(|status| status.is_zombie());
        is_another || is_zombie && !(is_process && procfs::threads(self.pid).len() > 1)
    }
}

impl Target {
    pub const CGROUP_REMOVED: &str = "its cgroup was removed";

    pub fn membership(&self) -> Option<&Membership> {
        match &self.part {
            Part::Selected(membership) => Some(membership),
            Part::Named(matches) => Some(&matches.membership),
            _ => None,
        }
    }

    pub fn task(&self) -> Option<Task> {
        match self.part {
            Part::Process(task, _) | Part::Thread(task) => Some(task),
            _ => None,
        }
    }

    /// Those whose subtrees hold it now.
    pub fn cgroups(&self) -> Vec<Arc<Cgroup>> {
        let hierarchy = &self.reach.hierarchy;
        match &self.part {
            Part::Whole | Part::Selected(_) => vec![self.reach.clone()],
            Part::Named(matches) => matches.tops.lock().clone(),
            Part::Process(task, _) | Part::Thread(task) => {
                let current = hierarchy
                    .path_of(Pid(task.tid.0))
                    .ok()
                    .filter(|path| self.reach.path.contains(path));
                hierarchy
                    .open(current.as_ref().unwrap_or(&self.home))
                    .map(Arc::new)
                    .into_iter()
                    .collect()
            }
        }
    }

    pub fn threads(&self) -> Vec<Tid> {
        match &self.part {
            Part::Process(_, family) => {
                family.members().into_iter().flat_map(procfs::threads).collect()
            }
            Part::Thread(task) => vec![task.tid],
            _ => self.cgroups().iter().flat_map(|cgroup| cgroup.threads()).collect(),
        }
    }

    /// `None` where no cpuset is sure to confine all that it may come to hold.
    pub fn cpuset(&self) -> Option<CpuList> {
        matches!(self.part, Part::Whole).then(|| self.reach.cpuset())?
    }

    pub fn for_planning(&self) -> plan::Target {
        let (hierarchy, cgroups) = (&self.reach.hierarchy, self.cgroups());
        let kind = match &self.part {
            Part::Process(..) => TargetKind::Process,
            Part::Thread(_) => TargetKind::Thread,
            Part::Named(matches)
                if !["unit", "pod"].iter().any(|label| matches.membership.selector.pins(label)) =>
            {
                TargetKind::Replicas
            }
            _ => TargetKind::Cgroup,
        };
        let quota_cpus = |cgroup: &Arc<Cgroup>| {
            let quotas = cgroup
                .path_for_cpu_controller()?
                .ancestry()
                .filter_map(|path| hierarchy.throttling(&path)?.quota);
            quotas.map(|quota| quota.runtime.div_duration_f64(quota.period)).reduce(f64::min)
        };
        let has_children = |cgroup: &Arc<Cgroup>| {
            cgroup.path.parent().is_none() || hierarchy.subtree(&cgroup.path).len() > 1
        };
        plan::Target {
            path: self.home.clone(),
            threads: self.threads().len(),
            has_children: cgroups.len() > 1 || cgroups.iter().any(has_children),
            cpuset: self.cpuset(),
            is_v2: hierarchy.mount().is_v2(),
            quota_cpus: cgroups.iter().map(quota_cpus).sum(),
            kind,
        }
    }

    /// Why nothing more can come of it, if that is so.
    pub fn end(&self) -> Option<&'static str> {
        match self.part {
            Part::Process(task, _) if task.has_exited(true) => Some("its process exited"),
            Part::Thread(task) if task.has_exited(false) => Some("its thread exited"),
            _ => self.reach.is_removed().then_some(Self::CGROUP_REMOVED),
        }
    }
}
