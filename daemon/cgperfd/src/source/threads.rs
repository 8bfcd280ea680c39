//! Keeps each thread of a target covered by exactly one inherited group.
//!
//! A thread that we attach to, and all that descends from it, is a family. Fork records say who
//! belongs to which. A child copies its parent's events early in its fork and is announced late,
//! so one announced just after we attached may have all of them, some or none. If such a child
//! lives on, its family is closed, which removes every copy, and each member is attached anew.

use std::sync::Arc;

use crate::procfs;
use cgperf_kernel::{Scope, now};
use cgperf_record::{Tid, Timestamp};
use hashbrown::{HashMap, HashSet};

use super::follower::Coverage;
use super::{OwnerId, Part, Source, Target};
use crate::error::{Cause, Error};
use crate::tracker::{Lineage, LineageQueue};

/// How long a doubtful child has to exit by itself.
const GRACE_NS: u64 = 20_000_000;
/// A fork copies page tables at no less than this many bytes of memory a nanosecond.
const FORK_BYTES_PER_NS: u64 = 1;

struct Family {
    root: Tid,
    /// When its last event was opened.
    opened: Timestamp,
    /// A fork by its root that is announced after this has copied every event.
    certain_from: Timestamp,
}

pub struct ThreadCoverage {
    source: Arc<Source>,
    target: Target,
    lineage: Arc<LineageQueue>,
    max_families: usize,
    families: HashMap<OwnerId, Family>,
    members: HashMap<Tid, OwnerId>,
    /// Members that may lack events, and when their family's doubt began.
    doubtful: HashMap<Tid, Timestamp>,
    /// The last scan found a thread in the middle of being born.
    awaits_birth: bool,
}

impl ThreadCoverage {
    pub fn new(source: &Arc<Source>, target: &Target, max_descriptors: usize) -> Self {
        let each: usize = source
            .event_set
            .groups
            .iter()
            .map(|group| group.cpus.len() * group.members.len())
            .sum();
        let (families, members, doubtful, awaits_birth) = Default::default();
        Self {
            source: source.clone(),
            target: target.clone(),
            lineage: source.tracker.listeners.for_lineage(),
            max_families: max_descriptors / each.max(1),
            families,
            members,
            doubtful,
            awaits_birth,
        }
    }

    fn close(&mut self, family: OwnerId) {
        self.source.detach(family);
        self.families.remove(&family);
        self.members.retain(|_, known| *known != family);
        self.doubtful.retain(|tid, _| self.members.contains_key(tid));
    }

    fn follow_lineage(&mut self) {
        self.source.tracker.catch_up();
        let news = std::mem::take(&mut *self.lineage.lock());
        for news in news {
            match news {
                Lineage::Fork { parent, child, time } => self.add_child(parent, child, time),
                Lineage::Exit(tid) => {
                    self.members.remove(&tid);
                    self.doubtful.remove(&tid);
                }
                Lineage::Busy(tid, time) => self.settle(tid, time),
                Lineage::Gap => self
                    .families
                    .keys()
                    .copied()
                    .collect::<Vec<_>>()
                    .into_iter()
                    .for_each(|id| self.close(id)),
            }
        }
    }

    /// The thread was in no fork at `time`.
    fn settle(&mut self, tid: Tid, time: Timestamp) {
        let family = self.members.get(&tid).and_then(|id| self.families.get_mut(id));
        if let Some(family) = family.filter(|family| family.root == tid && time > family.opened) {
            family.certain_from = family.certain_from.min(time);
        }
    }

    fn add_child(&mut self, parent: Tid, child: Tid, time: Timestamp) {
        let Some(&id) = self.members.get(&parent) else { return };
        if let Some(own) = self.members.get(&child).copied() {
            // It was attached before it was announced, and may be covered twice.
            self.close(own);
        }
        let Some(family) = self.families.get(&id) else { return };
        let doubt = (family.root == parent && time <= family.certain_from).then_some(time);
        if let Some(since) = doubt.or(self.doubtful.get(&parent).copied()) {
            self.doubtful.insert(child, since);
        }
        self.members.insert(child, id);
        self.settle(parent, time);
    }

    fn cover_threads(&mut self) -> Result<u64, Error> {
        if let Part::Process(_, family) = &self.target.part {
            // Its events are its own, so no sample needs the pids of those that have exited.
            family
                .members()
                .into_iter()
                .filter(|&pid| !cgperf_kernel::thread_exists(pid, Tid::leader_of(pid)))
                .for_each(|pid| family.forget(pid));
        }

        // Listed first, so that each thread's fork record has been read by the time it is judged.
        let threads: HashSet<Tid> = self.target.threads().into_iter().collect();
        let listed = now();
        let elder: Vec<_> = self.members.iter().map(|(tid, id)| (*tid, *id)).collect();
        // A thread that execs can take over its leader's tid, and no record says so.
        let vanished: Vec<_> = elder
            .iter()
            .filter(|(tid, _)| !threads.contains(tid) && procfs::status(*tid).is_none())
            .collect();
        self.follow_lineage();

        let elder_tids: HashSet<_> = elder.iter().map(|(tid, _)| *tid).collect();
        let inside = self
            .members
            .iter()
            .filter(|(tid, _)| threads.contains(*tid) || !elder_tids.contains(*tid));
        let mut needed: HashSet<OwnerId> = inside.map(|(_, id)| *id).collect();
        let overdue = self
            .doubtful
            .iter()
            .filter(|(_, since)| since.0 + GRACE_NS < listed.0)
            .map(|(tid, _)| tid);
        for id in overdue
            .chain(vanished.iter().map(|(tid, _)| tid))
            .filter_map(|tid| self.members.get(tid))
        {
            needed.remove(id);
        }
        let spent: Vec<_> =
            self.families.keys().copied().filter(|id| !needed.contains(id)).collect();
        spent.into_iter().for_each(|id| self.close(id));

        self.awaits_birth = false;
        let uncovered: Vec<_> =
            threads.into_iter().filter(|tid| !self.members.contains_key(tid)).collect();
        uncovered.into_iter().map(|tid| self.attach(tid).map(u64::from)).sum()
    }

    fn attach(&mut self, tid: Tid) -> Result<bool, Error> {
        let Some(status) = procfs::status(tid) else { return Ok(false) };
        // A cgroup lists a thread before it is announced, for however long its parent is held up.
        // It runs only afterwards.
        let is_born = status.switches > 0
            || procfs::has_cpu_time(tid)
            || self.source.tracker.processes.table().saw_birth(tid);
        // So this, coming second, finds its fork record. Its own forks that are announced by now
        // are not in doubt: they did not copy these events.
        self.follow_lineage();
        if self.members.contains_key(&tid) {
            return Ok(false);
        }
        if !is_born {
            self.awaits_birth = true;
            return Ok(false);
        }
        if self.families.len() >= self.max_families {
            let instead =
                if self.source.schema.counting { "--cgroup-of" } else { "--attach cgroup" };
            let message = format!(
                "the target's threads need more than limits.tasks_descriptors; raise it, or use \
                 {instead}"
            );
            return Err(Cause::Limit.at("spec.attach", message));
        }
        let id = match self.source.attach(Scope::Thread(tid)) {
            Ok(id) => id,
            Err(error) if error.is_gone || procfs::status(tid).is_none_or(|it| it.is_zombie()) => {
                return Ok(false);
            }
            Err(error) => return Err(error.error),
        };
        let opened = now();
        let asleep = procfs::status(tid).is_some_and(|status| matches!(status.state, 'S' | 'T'));
        let longest_fork =
            Timestamp(opened.0 + GRACE_NS + status.resident_bytes / FORK_BYTES_PER_NS);
        self.families.insert(
            id,
            Family { root: tid, opened, certain_from: if asleep { now() } else { longest_fork } },
        );
        self.members.insert(tid, id);
        Ok(true)
    }
}

impl Coverage for ThreadCoverage {
    fn scan(&mut self) -> Result<u64, Error> {
        self.cover_threads()
    }

    fn follows_threads(&self) -> bool {
        true
    }

    fn is_settled(&self) -> bool {
        self.doubtful.is_empty() && !self.awaits_birth
    }
}
