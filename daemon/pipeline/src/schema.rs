//! What it takes to make sense of a session's records, whether they are live or recorded.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use cgperf_kernel::event::{Software, generic_name};
use cgperf_profile::{Event, Text};
use cgperf_record::registers::RegisterSet;
use cgperf_record::tracepoint::{Field, Format};
use cgperf_record::{
    Address, Attr, BranchCounters, BranchFilter, PmuType, Privilege, Rate, Sample,
    SampleFields as F, Scale, Tid, Words,
};

/// Fields that become keys of their own.
const DETAIL_FIELDS: F = F::ADDR
    .union(F::PHYS_ADDR)
    .union(F::DATA_PAGE_SIZE)
    .union(F::CODE_PAGE_SIZE)
    .union(F::WEIGHT)
    .union(F::WEIGHT_STRUCT)
    .union(F::DATA_SRC)
    .union(F::TRANSACTION)
    .union(F::REGS_USER)
    .union(F::REGS_INTR);

/// An event as users know it. On a hybrid CPU it has a layout for each core type.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NamedEvent {
    pub name: Text,
    pub is_time: bool,
    /// Its own name among perf's generic ones, by which ratios find it under any spelling.
    pub generic_name: String,
    /// Its PMU and config words.
    pub attr: Attr,
    pub tracepoint: Option<Format>,
    /// Its sums are multiplied by this. Single samples keep the kernel's counts.
    pub scale: Option<Scale>,
    /// Some core types lack it, so it cannot be divided by an event that all have.
    pub is_partial: bool,
}

impl NamedEvent {
    pub fn scaled(&self, count: u64) -> u64 {
        self.scale.as_ref().map_or(count, |scale| scale.apply(count))
    }
}

/// An attr whose records reach the pipeline.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct EventLayout {
    /// As it lays out records, which for branch counters depends on its whole group.
    pub attr: Attr,
    /// An index into the events; `None` for one that samples only to read its group.
    pub event: Option<usize>,
    /// The event of each value in its samples' group read.
    pub reads: Vec<Option<usize>>,
    /// The packing of branch counters, and the event in each slot.
    pub branch_counters: Option<(BranchCounters, Vec<usize>)>,
    /// Whether its raw payload has a format.
    pub is_tracepoint: bool,
    /// Its stack copies are unwound, and these fields are then discarded.
    pub unwinding: Option<F>,
    /// A BPF program writes a copy of the stack before each sample. One without has only its chain.
    pub has_companions: bool,
    /// Its chains are the kernel's walk along frame pointers, which stops after this many frames.
    pub frame_pointer_limit: Option<u16>,
    pub off_cpu: Option<OffCpuRole>,
    pub growth: Option<GrowthRole>,
    /// Samples of the idle task are kept only if they are in [`Schema::interrupt_code`].
    pub drops_idle_loop: bool,
    /// The events that stop when the kernel says that it has throttled this one.
    pub stops_with: Vec<usize>,
}

/// An event's part in timing how long threads are off the CPU.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum OffCpuRole {
    /// Its samples are those that a census makes, of threads that it finds off the CPU.
    Census,
    /// It samples each switch, and tells of each return.
    Leaves,
    /// This field of its payload is the thread that was woken.
    Wakes(cgperf_record::tracepoint::Field),
}

/// An event's part in finding who keeps memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GrowthRole {
    /// It samples page faults.
    Touches,
    /// It is a watchpoint, which is opened when an analysis asks for one.
    Writes,
}

impl EventLayout {
    pub fn of_census() -> Self {
        Self {
            attr: cgperf_record::census::attr(),
            event: Some(0),
            has_companions: true,
            off_cpu: Some(OffCpuRole::Census),
            ..Self::default()
        }
    }

    pub fn is_census(&self) -> bool {
        self.off_cpu == Some(OffCpuRole::Census)
    }

    pub fn has_detail(&self) -> bool {
        self.kept_fields().intersects(DETAIL_FIELDS) && self.growth.is_none() || self.is_tracepoint
    }

    pub fn kept_fields(&self) -> F {
        self.attr.fields - self.unwinding.unwrap_or_default()
    }

    /// The layout of its samples once they have been unwound.
    pub fn kept_attr(&self) -> Attr {
        let fields = self.kept_fields();
        let (has_registers, has_stack) =
            (fields.contains(F::REGS_USER), fields.contains(F::STACK_USER));
        Attr {
            fields,
            user_registers: self.attr.user_registers * u64::from(has_registers),
            user_stack_bytes: self.attr.user_stack_bytes * u32::from(has_stack),
            ..self.attr.clone()
        }
    }

    /// Its samples' periods are not what their event sums.
    pub fn has_other_values(&self) -> bool {
        self.reads_group() || self.is_summed_by_analysis()
    }

    /// An analysis chooses the rows of its samples.
    pub fn is_summed_by_analysis(&self) -> bool {
        self.off_cpu.is_some() || self.growth.is_some()
    }

    pub fn is_spe(&self) -> bool {
        self.attr.pmu == PmuType::DECODED_SPE
    }

    pub fn has_weights(&self) -> bool {
        self.attr.fields.intersects(F::WEIGHT | F::WEIGHT_STRUCT)
    }

    pub fn has_accesses(&self) -> bool {
        let has_addresses = self.attr.fields.intersects(F::ADDR | F::PHYS_ADDR);
        self.has_weights() || has_addresses && self.growth.is_none()
    }

    pub fn copies_stacks(&self) -> bool {
        self.unwinding.is_some() || self.has_companions
    }

    pub fn reads_group(&self) -> bool {
        self.attr.fields.contains(F::READ)
    }

    /// Its samples are summed one at a time by the session's worker, not by the collector.
    pub fn is_summed_singly(&self) -> bool {
        self.has_detail() || self.has_other_values() || self.unwinding.is_some()
    }

    /// Whether the user's part of its chains is left to the kernel's walk along frame pointers.
    pub fn walks_frame_pointers(&self) -> bool {
        self.attr.fields.contains(F::CALLCHAIN)
            && self.unwinding.is_none()
            && !self.is_census()
            && !self.stacks_from_branches()
    }

    /// Where a sample was, unless `chain` starts there. A precise event's chain starts at the
    /// interrupt, some instructions later.
    #[inline]
    pub fn leaf_beside(&self, sample: &Sample<'_>, chain: &[u8]) -> Option<(Privilege, Address)> {
        let ip = sample.ip?;
        // A chain starts with a marker.
        let is_in_chain =
            Words::new(chain).get(1).is_some_and(|first| first == ip.0 || !self.is_hardware());
        (!is_in_chain).then_some((sample.privilege, ip))
    }

    fn is_hardware(&self) -> bool {
        !matches!(self.attr.pmu, PmuType::SOFTWARE | PmuType::TRACEPOINT | PmuType::BREAKPOINT)
    }

    /// It samples occurrences in the kernel's own code, such as faults or context switches.
    pub fn is_software_occurrence(&self) -> bool {
        self.attr.pmu == PmuType::SOFTWARE && !Software::is_clock(&self.attr)
    }

    pub fn stacks_from_branches(&self) -> bool {
        self.attr.branch_filter.contains(BranchFilter::CALL_STACK)
    }

    pub fn records_branches(&self) -> bool {
        self.attr.fields.contains(F::BRANCH_STACK) && !self.stacks_from_branches()
    }

    /// Only between two of all the taken branches is there a basic block.
    pub fn records_every_branch(&self) -> bool {
        use BranchFilter as B;
        let some = B::ANY_CALL | B::ANY_RETURN | B::IND_CALL | B::IND_JUMP | B::CALL | B::COND;
        let filter = self.attr.branch_filter;
        self.records_branches()
            && (filter.contains(B::ANY) || !filter.intersects(some | B::ABORT_TX))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Schema {
    pub events: Vec<NamedEvent>,
    pub layouts: Vec<EventLayout>,
    /// It takes no samples.
    pub counting: bool,
    /// As `uname -m` prints it.
    pub architecture: String,
    pub symbols_only: bool,
    /// Stacks keep the frames of a runtime's own machinery.
    pub runtime_frames: bool,
    /// Its samples number threads as the daemon's pid namespace does, and BPF programs as the host's.
    pub has_own_pid_namespace: bool,
    pub nodes: cgperf_record::NodeMap,
    /// The kernel's functions under which it does the work of interrupts.
    pub interrupt_code: Arc<[Range<u64>]>,
    /// The kernel's timer tick, which ends any throttling.
    pub tick: Duration,
}

impl Schema {
    pub fn registers(&self) -> RegisterSet {
        RegisterSet::of(&self.architecture)
    }

    /// Whether a sample found its CPU with nothing to do. The idle task also does the work of interrupts.
    pub fn is_idle_loop(&self, sample: &Sample<'_>) -> bool {
        if sample.task.is_none_or(|(_, tid)| tid != Tid(0)) {
            return false;
        }
        let mut frames = sample.call_chain.unwrap_or_default().frames();
        !frames.any(|(_, code)| {
            self.interrupt_code.iter().any(|range| range.contains(&code.for_lookup().0))
        })
    }

    pub fn columns(&self) -> Vec<Event> {
        let column = |event: &NamedEvent| Event {
            name: event.name.clone(),
            is_time: event.is_time,
            is_secondary: false,
        };
        self.events.iter().map(column).collect()
    }

    /// Those of an event's tracepoint.
    pub fn fields_of(&self, event: Option<usize>) -> &[Field] {
        let format = event.and_then(|event| self.events.get(event)?.tracepoint.as_ref());
        format.map_or(&[], |format| &format.fields)
    }

    pub fn fields(&self) -> Vec<&Field> {
        self.events.iter().flat_map(|event| &event.tracepoint).flat_map(|it| &it.fields).collect()
    }

    pub fn samplers(&self) -> impl Iterator<Item = &EventLayout> {
        self.layouts.iter().filter(|layout| layout.event.is_some())
    }

    /// For each event, those whose values its samples carry on any core type.
    pub fn members_read(&self) -> Vec<Vec<usize>> {
        let mut members = vec![Vec::new(); self.events.len()];
        for layout in &self.layouts {
            let Some(known) = layout.event.map(|event| &mut members[event]) else { continue };
            for event in layout.reads.iter().flatten() {
                if !known.contains(event) {
                    known.push(*event);
                }
            }
        }
        members
    }

    /// It sums the time of threads that are off the CPU, in either way.
    pub fn is_of_waits(&self) -> bool {
        self.samplers().any(|layout| layout.off_cpu.is_some())
    }

    /// Its reports are of the memory that has been kept, and not of its events.
    pub fn is_of_growth(&self) -> bool {
        self.samplers().any(|layout| layout.growth.is_some())
    }

    /// It times each switch.
    pub fn is_off_cpu(&self) -> bool {
        self.samplers().any(|layout| layout.off_cpu == Some(OffCpuRole::Leaves))
    }

    /// It has no events in the kernel, and only a census.
    pub fn is_census(&self) -> bool {
        self.is_of_waits() && !self.is_off_cpu()
    }

    /// Those of the records that the kernel writes, which come before a census's.
    pub fn kernel_layouts(&self) -> impl Iterator<Item = &EventLayout> {
        self.layouts.iter().filter(|layout| !layout.is_census())
    }

    /// Whether its samples tell of each cgroup whose threads run, or wait to.
    pub fn sees_every_cgroup(&self) -> bool {
        self.samplers().any(|layout| layout.is_census() || Software::is_clock(&layout.attr))
    }

    /// Whether its samples come with the frames of interpreters.
    pub fn has_companions(&self) -> bool {
        self.is_census() || self.kernel_layouts().any(|layout| layout.has_companions)
    }

    /// Whether the event's values come from group reads, and not from periods.
    pub fn is_read(&self, event: usize) -> bool {
        self.samplers().any(|layout| layout.reads.contains(&Some(event)))
    }

    /// Whether its sums have no sampling error. A group's are exact by thread, but not by code.
    pub fn is_exact(&self, by_code: bool) -> bool {
        let is_exact = |layout: &EventLayout| {
            layout.attr.rate == Rate::Period(1) || layout.reads_group() && !by_code
        };
        self.is_off_cpu() || self.samplers().all(is_exact)
    }

    /// The index of a new event, whose name is made unique: with `modifiers`, or else a number.
    pub fn add_event(
        &mut self,
        name: &str,
        modifiers: &str,
        attr: &Attr,
        tracepoint: Option<Format>,
    ) -> usize {
        let is_free = |name: &String| self.events.iter().all(|known| *known.name != *name);
        let modified = (!modifiers.is_empty()).then(|| format!("{name}:{modifiers}"));
        let numbered = (2..).map(|number| format!("{name}#{number}"));
        let mut names = [name.to_owned()].into_iter().chain(modified).chain(numbered);
        let name = names.find(is_free).unwrap_or_default().into();
        let (is_time, generic_name) = (Software::is_clock(attr), generic_name(attr));
        self.events.push(NamedEvent {
            name,
            is_time,
            generic_name,
            attr: attr.clone(),
            tracepoint,
            scale: None,
            is_partial: false,
        });
        self.events.len() - 1
    }
}
