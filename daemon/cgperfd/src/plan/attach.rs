//! The choice among the three ways to attach, and what each adds to the groups.

use std::time::Duration;

use cgperf_kernel::CpuList;
use cgperf_kernel::event::Software;
use cgperf_proto::Attach;
use cgperf_record::{AttrFlags, Rate};

use super::stacks::CHEAP_RATE;
use super::{Group, Member, Part, Planner, TargetKind};
use crate::error::{Cause, Error};

/// Beyond this many sessions with cgroup events of their own, new ones share where they can.
const FEW_CGROUP_SESSIONS: usize = 4;
const LOW_FREQUENCY: u64 = 1000;
/// How often a task that is never switched out has its shared counters read.
const COUNTER_TIMER: Duration = Duration::from_millis(10);
/// Making and freeing one inherited event.
pub(super) const CLONE_TIME: Duration = Duration::from_micros(2);

impl Planner<'_> {
    pub(super) fn attach(&mut self, filtered: bool) -> Result<Attach, Error> {
        if self.spec.counting {
            return self.attach_counters();
        }
        let reads = self.groups.iter().any(Group::is_read);
        let is_task = self.context.target.kind.is_task();
        let attach = match self.spec.attach() {
            asked if self.has_host_wide_ibs() => self.attach_host_wide_ibs(asked)?,
            Attach::Unspecified if self.needs_own_call_records() => {
                match self.tasks_obstacle(reads) {
                    Some(why) => {
                        self.note(format!("`tasks` mode is not possible: {why}."));
                        Attach::Cgroup
                    }
                    None => Attach::Tasks,
                }
            }
            Attach::Unspecified if is_task && self.is_off_cpu() || self.is_growth() => {
                Attach::Cgroup
            }
            Attach::Unspecified if is_task => match self.tasks_obstacle(reads) {
                Some(why) => {
                    self.note(format!(
                        "Its samples are picked from those of wider events, which stand in for \
                         `tasks` mode: {why}."
                    ));
                    if !filtered && !reads && self.is_cheap_host_wide() {
                        Attach::Shared
                    } else {
                        Attach::Cgroup
                    }
                }
                None => Attach::Tasks,
            },
            Attach::Unspecified if reads => match self.tasks_obstacle(reads) {
                Some(why) => {
                    self.note(format!(
                        "A cgroup group that is read at each context switch stands in for `tasks` \
                         mode: {why}."
                    ));
                    Attach::Cgroup
                }
                None => Attach::Tasks,
            },
            Attach::Unspecified if !filtered && self.is_better_shared() => Attach::Shared,
            Attach::Unspecified => Attach::Cgroup,
            Attach::Tasks => match self.tasks_obstacle(reads) {
                Some(why) => {
                    let message =
                        format!("`tasks` mode is not possible: {why}; use --attach cgroup");
                    return Err(Cause::Precondition.at("spec.attach", message));
                }
                None => Attach::Tasks,
            },
            chosen => chosen,
        };
        if is_task && attach == Attach::Cgroup {
            self.note("It is profiled only while it stays in its cgroup.");
        }
        if attach != Attach::Tasks && self.needs_own_call_records() {
            self.note(
                "Outside `tasks` mode this kernel wipes the CPU's records of calls at each context switch, so many stacks \
                 are truncated. Linux 6.15 keeps them.",
            );
        }
        if attach != Attach::Tasks
            && self.schema.events.iter().any(|it| Part::of_column(&it.name).is_some())
        {
            self.note(
                "Outside `tasks` mode, what a thread counts just before its part of the group leaves the PMU goes to the \
                 thread that runs when that part comes back.",
            );
        }
        self.groups = self.groups_for(attach);
        if reads {
            self.note(
                "A sample carries all that its thread counted since its previous sample, so \
                 figures per function hold only for phases longer than the sampling period.",
            );
        }
        Ok(attach)
    }

    fn attach_host_wide_ibs(&mut self, asked: Attach) -> Result<Attach, Error> {
        const WHY: &str = "before Linux 6.2 IBS takes only host-wide events";
        if !matches!(asked, Attach::Unspecified | Attach::Shared) {
            return Err(Cause::Precondition.at("spec.attach", format!("{WHY}; leave out --attach")));
        }
        self.note(format!("Its samples are picked from those of the whole host, since {WHY}."));
        Ok(Attach::Shared)
    }

    pub(super) fn is_for_whole_host(&self) -> bool {
        let target = &self.context.target;
        target.path.parent().is_none() && target.kind == TargetKind::Cgroup
    }

    /// Shared events interrupt every cgroup, and copy the stacks of all.
    fn is_cheap_host_wide(&self) -> bool {
        let is_whole_host = self.is_for_whole_host();
        let is_cheap = |member: &Member| {
            let highest =
                if (member.unwinding.is_some() || member.companion.is_some()) && !is_whole_host {
                    CHEAP_RATE
                } else {
                    LOW_FREQUENCY
                };
            // A software event would run for every occurrence in every cgroup.
            let is_timed = member.pmu.is_some() || Software::is_clock(&member.attr);
            is_timed && matches!(member.attr.rate, Rate::Frequency(hertz) if hertz <= highest)
        };
        self.samplers().all(is_cheap)
    }

    fn is_better_shared(&self) -> bool {
        let many = self.context.load.cgroup_sessions >= FEW_CGROUP_SESSIONS;
        let whole_host = self.context.target.path.parent().is_none();
        let has_isolated_cpus = !self.context.host.isolated.is_empty();
        let lasting = self.spec.duration_ns.is_none()
            && (many || self.context.declared)
            && !has_isolated_cpus;
        (lasting || whole_host || self.context.target.kind == TargetKind::Replicas)
            && self.is_cheap_host_wide()
    }

    /// A group's counters are per CPU, or per thread and CPU. Reading them at each context switch
    /// tells threads apart in the first case, and in the second collects what a thread counted on
    /// a CPU that it leaves.
    fn groups_for(&self, attach: Attach) -> Vec<Group> {
        let mut groups = self.groups.clone();
        if let (Attach::Tasks, Some(cpuset)) = (attach, &self.context.target.cpuset) {
            groups.iter_mut().for_each(|group| group.cpus = group.cpus.intersection(cpuset));
            groups.retain(|group| !group.cpus.is_empty());
        }
        let is_inherited =
            attach == Attach::Tasks && self.context.target.kind != TargetKind::Thread;
        for group in &mut groups {
            if group.is_read() {
                let mut reader = self.reader(Software::ContextSwitches, 1);
                // Exit records say whose the last switch is, which no longer carries a tid.
                reader.attr.flags.set(AttrFlags::TASK, attach != Attach::Tasks);
                group.members.push(reader);
                group.members.extend(self.exit_reader().filter(|_| attach == Attach::Tasks));
            }
            for member in &mut group.members {
                member.attr.flags.set(AttrFlags::INHERIT, is_inherited);
            }
        }
        groups
    }

    /// A thread's events are gone by its last context switch, so they are read as it exits.
    fn exit_reader(&self) -> Option<Member> {
        let format = self.context.host.tracefs.as_ref()?.format("sched", "sched_process_exit")?;
        Some(self.tracepoint_reader(format.id, "sched:sched_process_exit"))
    }

    pub(super) fn note_unread_exits(&mut self) {
        if self.groups.iter().any(Group::is_read) && self.exit_reader().is_none() {
            self.note(
                "Without tracefs, what a thread counts just before it exits is [unattributed]; \
                 mount it at /sys/kernel/tracing and restart cgperfd.",
            );
        }
    }

    fn tasks_obstacle(&self, reads: bool) -> Option<String> {
        let (limits, threads) = (self.context.limits, self.context.target.threads);
        let groups = self.groups_for(Attach::Tasks);
        let events = events_per_owner(&groups);
        let (descriptors, fork_time) = (threads.max(1) * events, CLONE_TIME * events as u32);
        let (host, kind) = (self.context.host, self.context.target.kind);
        if host.has_own_pid_namespace && !kind.is_task() {
            Some("the daemon cannot see threads outside its pid namespace".into())
        } else if reads && !host.features.inherited_reads && kind != TargetKind::Thread {
            Some(
                "this kernel cannot read an inherited group in a sample, which needs Linux 6.12"
                    .into(),
            )
        } else if events == 0 {
            Some("no CPU of the cgroup's cpuset has these events".into())
        } else if !self.can_run(&groups, Attach::Tasks) && self.can_run(&groups, Attach::Cgroup) {
            Some(
                "other sessions' events come before a thread's own, and leave too few counters"
                    .into(),
            )
        } else if descriptors > limits.tasks_descriptors {
            let most = limits.tasks_descriptors;
            Some(format!(
                "{threads} threads need {descriptors} descriptors, and limits.tasks_descriptors \
                 is {most}"
            ))
        } else if fork_time > limits.tasks_fork_time {
            let most = limits.tasks_fork_time;
            Some(format!(
                "each fork would take {fork_time:?} longer, and limits.tasks_fork_time is {most:?}"
            ))
        } else {
            None
        }
    }

    /// Counters need no rings, so one set follows a thread to every CPU.
    fn attach_task_counters(&mut self) -> Result<Attach, Error> {
        if !matches!(self.spec.attach(), Attach::Unspecified | Attach::Tasks) {
            return Err(Cause::Precondition.at(
                "spec.attach",
                "only a process's own events can count it alone; leave out --attach, or use \
                 --cgroup-of",
            ));
        }
        let is_inherited = self.context.target.kind == TargetKind::Process;
        for group in &mut self.groups {
            group.cpus = CpuList::any();
            group
                .members
                .iter_mut()
                .for_each(|member| member.attr.flags.set(AttrFlags::INHERIT, is_inherited));
        }
        Ok(Attach::Tasks)
    }

    fn attach_counters(&mut self) -> Result<Attach, Error> {
        if self.context.target.kind.is_task() {
            return self.attach_task_counters();
        }
        let (target, features) = (&self.context.target, self.context.host.features);
        let merged = self.merged_for_sharing();
        let fits = self.can_run(&merged, Attach::Shared);
        let wanted = target.has_children
            || target.kind == TargetKind::Replicas
            || self.context.load.cgroup_sessions >= FEW_CGROUP_SESSIONS;
        let refuse = |message| Err(Cause::Precondition.at("spec.attach", message));
        let attach = match self.spec.attach() {
            Attach::Tasks => {
                return refuse(
                    "a cgroup is not counted thread by thread; use --attach cgroup or shared, or \
                     name a process with -p",
                );
            }
            Attach::Shared if !features.cgroup_switches => {
                return refuse(
                    "shared counting needs the cgroup-switches event of Linux 5.13; use --attach \
                     cgroup",
                );
            }
            Attach::Unspecified if wanted && fits && features.cgroup_switches => Attach::Shared,
            Attach::Unspecified => Attach::Cgroup,
            chosen => chosen,
        };
        if attach == Attach::Shared {
            self.groups = merged;
        } else if target.has_children {
            let remedy = if fits {
                "--attach shared tells them apart"
            } else {
                "the PMU has too few free counters for shared counting, but `perfctl record --by cgroup` tells them apart"
            };
            self.note(format!("In `cgroup` mode a count covers the descendants too, without saying which; {remedy}."));
        }
        Ok(attach)
    }

    /// One group for each core type, read whenever its CPU changes cgroup and on a timer.
    fn merged_for_sharing(&self) -> Vec<Group> {
        let host = self.context.host;
        let mut cpu_sets = vec![host.cpus.clone()];
        if host.core_pmus().count() > 1 && self.groups.iter().any(Group::has_hardware) {
            let of_core_type = host.core_pmus().filter_map(|pmu| pmu.cpus.as_ref());
            cpu_sets = of_core_type.map(|cpus| cpus.intersection(&host.cpus)).collect();
        }
        let merge = |cpus| {
            let here =
                self.groups.iter().filter(|group| !group.cpus.intersection(&cpus).is_empty());
            let mut members = vec![self.reader(Software::CgroupSwitches, 1)];
            members.extend(here.flat_map(|group| group.members.clone()));
            members.push(self.reader(Software::CpuClock, COUNTER_TIMER.as_nanos() as u64));
            let mut group = Group { cpus, members, branch_counters: None };
            group.put_slots_first(host);
            // Off the PMU, the group would miss switches and credit counts to the wrong cgroup.
            let pinned = group.has_hardware();
            group.members[0].attr.flags.set(AttrFlags::PINNED, pinned);
            group.settle_leadership();
            group
        };
        cpu_sets.into_iter().filter(|cpus| !cpus.is_empty()).map(merge).collect()
    }
}

/// How many events one cgroup, or one thread, has over all CPUs.
pub(super) fn events_per_owner(groups: &[Group]) -> usize {
    groups.iter().map(|group| group.cpus.len() * group.members.len()).sum()
}
