//! The BPF programs of a source's events.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use cgperf_filter::{Ancestor, Filter, KernelLayout, Target};
use cgperf_kernel::bpf::{Map, ProgramKind};
use cgperf_kernel::cgroup::Cgroup;
use cgperf_kernel::{CLOCK, PerfEvent, Scope, possible_cpus};
use cgperf_programs::{Capturer, Copying, Depth, Job, Tallies};
use cgperf_record::companion::output_attr;
use cgperf_record::{Attr, AttrFlags, CpuId, PmuType};

use crate::plan::{Member, Plan, Role};

/// A tracepoint's program tests each. Samples of further ones are walked by frame pointer.
const MAX_CGROUPS: usize = 16;

pub struct KernelFilter<'a> {
    pub filter: &'a Filter,
    pub layout: &'a KernelLayout,
    pub cgroups: Vec<Ancestor>,
}

/// What a plan's programs are made from.
pub struct Inputs<'a> {
    pub filter: Option<KernelFilter<'a>>,
    pub capturer: Option<&'a Capturer>,
    /// Those whose subtrees the events are on. It is empty for the host's.
    pub cgroups: Vec<Arc<Cgroup>>,
}

pub struct Programs {
    pub tallies: Arc<Tallies>,
    /// For each layout, the program that each of its events gets.
    by_layout: Vec<Option<OwnedFd>>,
    /// A tracepoint's program is attached once, to an event that is never enabled.
    _on_tracepoints: Vec<PerfEvent>,
    _output_map: Map,
    pub outputs: Vec<(CpuId, PerfEvent)>,
}

/// A probe that was made through tracefs looks like a tracepoint, and takes another kind of program.
fn attach_to_tracepoint(job: &Job<'_>, attr: &Attr, cpu: CpuId) -> io::Result<PerfEvent> {
    let idle =
        Attr { pmu: attr.pmu, config: attr.config, flags: AttrFlags::DISABLED, ..Attr::default() };
    let holder = PerfEvent::open(&idle, Scope::Host, cpu, None)?;
    let attach = |kind| holder.set_program(job.load(kind)?.as_fd());
    attach(ProgramKind::Tracepoint).or_else(|_| attach(ProgramKind::Probe))?;
    Ok(holder)
}

fn map_of(cgroups: &[Arc<Cgroup>]) -> io::Result<(Map, usize)> {
    let cgroups = &cgroups[..cgroups.len().min(MAX_CGROUPS)];
    let map = Map::of_cgroups(cgroups.len())?;
    (0..).zip(cgroups).try_for_each(|(index, cgroup)| map.set(index, cgroup.as_fd()))?;
    Ok((map, cgroups.len()))
}

impl Programs {
    /// `None` if the plan needs none.
    pub fn load(plan: &Plan, inputs: &Inputs<'_>) -> io::Result<Option<Self>> {
        if inputs.filter.is_none() && inputs.capturer.is_none() {
            return Ok(None);
        }
        let (cpus, ring) = (plan.event_set.cpus(), plan.event_set.ring_bytes);
        let tallies = Arc::new(Tallies::new(plan.schema.layouts.len(), possible_cpus().end())?);
        let output_map = Map::of_perf_events(cpus.end())?;
        let mut outputs = Vec::new();
        for cpu in cpus.iter().filter(|_| inputs.capturer.is_some()) {
            let event = PerfEvent::open(&output_attr(CLOCK), Scope::Host, cpu, None)?;
            output_map.set(cpu.0, event.as_fd())?;
            outputs.push((cpu, event));
        }
        let (mut by_layout, mut on_tracepoints) = (Vec::new(), Vec::new());
        for (layout, member) in plan.event_set.writers().enumerate() {
            let Member { attr, role, .. } = member;
            let copying = inputs.capturer.zip(member.companion).map(|(capturer, depth)| {
                // A burst must leave room for its samples. A ring is drained once a quarter is full.
                let has_bursts = member.frequency().is_none();
                let credit = if has_bursts { ring / 2 } else { ring / 4 * 3 };
                let depth = Depth { bytes: depth.bytes.min(credit - ring / 4), ..depth };
                Copying { capturer, outputs: &output_map, depth, credit, has_bursts }
            });
            let filtered = inputs.filter.as_ref().filter(|_| matches!(role, Role::Samples(_)));
            let target =
                filtered.map(|it| Target { layout: it.layout, attr, cgroups: &it.cgroups });
            let filter = filtered.map(|it| it.filter).zip(target.as_ref());
            let job = Job { tallies: &tallies, layout, cgroups: None, filter, copying };
            by_layout.push(match (filter, copying) {
                (None, None) => None,
                _ if attr.pmu == PmuType::TRACEPOINT => {
                    let cgroups = (!inputs.cgroups.is_empty())
                        .then(|| map_of(&inputs.cgroups))
                        .transpose()?;
                    let job =
                        Job { cgroups: cgroups.as_ref().map(|(map, count)| (map, *count)), ..job };
                    on_tracepoints.push(attach_to_tracepoint(
                        &job,
                        attr,
                        cpus.iter().next().unwrap_or_default(),
                    )?);
                    None
                }
                _ => Some(job.load(ProgramKind::PerfEvent)?),
            });
        }

        Ok(Some(Self {
            tallies,
            by_layout,
            _on_tracepoints: on_tracepoints,
            _output_map: output_map,
            outputs,
        }))
    }

    pub(super) fn of(&self, layout: usize) -> Option<BorrowedFd<'_>> {
        Some(self.by_layout.get(layout)?.as_ref()?.as_fd())
    }
}
