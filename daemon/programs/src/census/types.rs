//! Where the running kernel keeps what the census reads of a task.

use cgperf_bpf::Btf;

use super::CensusProgram;
use crate::{KernelTypes, explain_failed_trial};

#[derive(Clone, Copy)]
pub(super) enum Throttling {
    /// From Linux 6.18, a flag of the task.
    OfTask(i16),
    /// Its run queue, and that one's count of throttled ancestors.
    OfQueue(i16, i16),
    Absent,
}

/// Byte offsets, in a task unless said otherwise.
#[derive(Clone, Copy)]
pub struct CensusTypes {
    pub(super) iterator: u32,
    pub(super) of_task: KernelTypes,
    pub(super) tid: i16,
    pub(super) pid: i16,
    pub(super) flags: i16,
    pub(super) state: i16,
    pub(super) on_cpu: i16,
    pub(super) cpu: i16,
    /// The voluntary ones, and the others.
    pub(super) switches: [i16; 2],
    pub(super) runs: i16,
    pub(super) last_arrival: i16,
    pub(super) last_queued: i16,
    /// Each with its bit.
    pub(super) in_iowait: (i16, u8),
    pub(super) in_memstall: Option<(i16, u8)>,
    pub(super) throttling: Throttling,
    /// In an `mm_struct`.
    pub(super) map_lock: Option<i16>,
    /// The members that lead from a task to its cgroup's id.
    pub(super) to_v2_cgroup: [i16; 4],
    pub(super) to_v1_cgroup: [i16; 5],
}

impl CensusTypes {
    fn from_btf(bytes: &[u8], architecture: &str) -> Option<Self> {
        let btf = Btf::parse(bytes)?;
        let task = btf.find_struct("task_struct")?;
        let offset = |name, member| btf.find_struct(name)?.offset_of(member);
        let in_queue = || task.offset_of("se.cfs_rq").zip(offset("cfs_rq", "throttle_count"));
        let throttling = match task.offset_of("throttled") {
            Some(flag) => Throttling::OfTask(flag),
            None => in_queue().map_or(Throttling::Absent, |it| Throttling::OfQueue(it.0, it.1)),
        };
        let (set, node) = (task.offset_of("cgroups")?, offset("cgroup", "kn")?);
        let id = offset("kernfs_node", "id")?;
        let controller = btf.enum_value("cgroup_subsys_id", "perf_event_cgrp_id")? as i16;
        let of_controller = offset("css_set", "subsys")? + 8 * controller;
        Some(Self {
            iterator: btf.function_id("bpf_iter_task")?,
            of_task: KernelTypes::from_btf(bytes, architecture)?,
            tid: task.offset_of("pid")?,
            pid: task.offset_of("tgid")?,
            flags: task.offset_of("flags")?,
            state: task.offset_of("__state")?,
            on_cpu: task.offset_of("on_cpu")?,
            cpu: task.offset_of("thread_info.cpu")?,
            switches: [task.offset_of("nvcsw")?, task.offset_of("nivcsw")?],
            runs: task.offset_of("sched_info.pcount")?,
            last_arrival: task.offset_of("sched_info.last_arrival")?,
            last_queued: task.offset_of("sched_info.last_queued")?,
            in_iowait: task.bit_of("in_iowait")?,
            in_memstall: task.bit_of("in_memstall"),
            throttling,
            map_lock: offset("mm_struct", "mmap_lock.count"),
            to_v2_cgroup: [set, offset("css_set", "dfl_cgrp")?, node, id],
            to_v1_cgroup: [set, of_controller, offset("cgroup_subsys_state", "cgroup")?, node, id],
        })
    }

    /// Finds out by loading the program whether this kernel can run it. The error says what it lacks.
    pub fn probe(btf: &[u8], architecture: &str) -> Result<Self, String> {
        let types = Self::from_btf(btf, architecture)
            .ok_or("this kernel's types are not ones that the daemon knows")?;
        CensusProgram::load(types, true).map(|_| types).map_err(explain_failed_trial)
    }
}
