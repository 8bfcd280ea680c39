//! Which events get a BPF program that copies their stacks, and what programs can cost in samples.

use cgperf_kernel::event::Software;
use cgperf_programs::Depth;
use cgperf_proto::{Attach, FilterPlace};
use cgperf_record::{AttrFlags, BranchFilter, PmuType, Rate};

use super::stacks::CHEAP_RATE;
use super::{Member, Planner, Role};

impl Member {
    /// The kernel gives a clock a fixed period, whichever way its rate was asked for.
    pub fn fixed_period(&self) -> Option<u64> {
        match self.attr.rate {
            _ if !matches!(self.role, Role::Samples(_)) => None,
            Rate::Period(period) => Some(period.max(1)),
            Rate::Frequency(hertz) if Software::is_clock(&self.attr) => {
                Some((1_000_000_000 / hertz.max(1)).max(1))
            }
            _ => None,
        }
    }

    /// Whether its count says just how often it has overflowed. A timer or a PMU can be late, and
    /// the counts of inherited events are summed with their remainders.
    pub fn overflows_exactly(&self) -> bool {
        self.pmu.is_none()
            && !Software::is_clock(&self.attr)
            && !self.attr.flags.contains(AttrFlags::INHERIT)
    }

    /// A PMU's interrupts that take long make the kernel lower the whole host's highest rate.
    fn depth(&self) -> Depth {
        match self.frequency() {
            _ if self.pmu.is_none() => Depth::FULL,
            Some(hertz) => Depth::FULL.divided_by(hertz.div_ceil(CHEAP_RATE).max(1) as usize),
            None => Depth::FULL.divided_by(usize::MAX),
        }
    }
}

impl Planner<'_> {
    /// A tracepoint's program runs at each occurrence on the host, and has to tell which are sampled.
    fn tracepoint_obstacle(&self, member: &Member) -> Option<&'static str> {
        let (host, target) = (self.context.host, &self.context.target);
        let may_follow_threads = target.kind.is_task() || self.spec.attach() == Attach::Tasks;
        if member.attr.pmu != PmuType::TRACEPOINT {
            None
        } else if member.attr.rate != Rate::Period(1) {
            Some("it is not sampled at each occurrence")
        } else if !target.is_v2 {
            Some("BPF sees only v2 cgroups")
        } else {
            (host.has_own_pid_namespace && may_follow_threads)
                .then_some("the daemon has its own pid namespace")
        }
    }

    /// Returns whether stacks are left to programs. A fixed copy is for those who ask for one.
    pub(super) fn add_companions(&mut self) -> bool {
        let has_call_records =
            |it: &Member| it.attr.branch_filter.contains(BranchFilter::CALL_STACK);
        if self.spec.user_stack_bytes.or(self.spec.unwind_bytes).is_some()
            || self.members().any(has_call_records)
        {
            return false;
        }
        if let Some(why) = &self.context.capture_obstacle {
            self.note(format!("Python's and JavaScript's own functions are missing, since {why}."));
            return false;
        }
        let mut groups = std::mem::take(&mut self.groups);
        for member in
            groups.iter_mut().flat_map(|group| &mut group.members).filter(|it| it.has_stack())
        {
            match self.tracepoint_obstacle(member) {
                None => member.companion = Some(member.depth()),
                Some(why) => self.note(format!(
                    "Stacks of `{}` are walked by frame pointer, since {why}; for code without those, use --call-graph dwarf.",
                    member.name
                )),
            }
        }
        self.groups = groups;
        true
    }

    /// For programs whose missed samples the accounting can neither count nor bound.
    pub(super) fn note_unknown_skips(&mut self, filter_in: FilterPlace) {
        let has_program =
            |member: &&Member| member.companion.is_some() || filter_in == FilterPlace::Kernel;
        let is_unknown = |member: &Member| {
            member.fixed_period().is_none() || member.attr.pmu == PmuType::TRACEPOINT
        };
        if self.samplers().filter(has_program).any(is_unknown) {
            self.note(
                "A sample that interrupts other BPF work is dropped, which for this event cannot be \
                 counted. With --call-graph dwarf and --filter-in daemon, none is.",
            );
        }
    }
}
