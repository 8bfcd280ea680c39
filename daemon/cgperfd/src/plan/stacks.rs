//! Whether stacks are copied and unwound, and how much of them.

use cgperf_kernel::event::Software;
use cgperf_proto::CallGraph;
use cgperf_record::{Rate, SampleFields as F};
use cgperf_symbols::Architecture;

use super::{Member, Planner};

/// Samples a second on a CPU, up to which copying stacks costs it about a thousandth of its time.
const CHEAP_RATE: u64 = 250;
/// Enough for the deepest stacks of interpreters.
const COPY_BYTES: u32 = 32 << 10;
/// For an event whose rate only the workload knows.
const BURST_COPY_BYTES: u32 = 8 << 10;

impl Member {
    /// Samples a second on a busy CPU, where that is known beforehand.
    pub(super) fn frequency(&self) -> Option<u64> {
        match self.attr.rate {
            Rate::Frequency(hertz) => Some(hertz),
            Rate::Period(period) if Software::is_clock(&self.attr) => {
                Some(1_000_000_000_u64.div_ceil(period))
            }
            _ => None,
        }
    }

    fn has_stack(&self) -> bool {
        self.attr.fields.contains(F::CALLCHAIN)
    }
}

impl Planner<'_> {
    pub(super) fn add_unwinding(&mut self) {
        let (spec, registers) = (self.spec, self.shape.registers().mask);
        let busiest = |cpu| {
            let members = self
                .groups
                .iter()
                .filter(|group| group.cpus.contains(cpu))
                .flat_map(|group| &group.members);
            members.filter(|member| member.has_stack()).map(Member::frequency).sum::<Option<u64>>()
        };
        let rate = self
            .world
            .host
            .cpus
            .iter()
            .map(busiest)
            .try_fold(0, |most, rate| Some(rate?.max(most)));
        let is_plain = self.samplers().all(|member| {
            !member.attr.fields.contains(F::BRANCH_STACK)
                && [0, registers].contains(&member.attr.user_registers)
        });
        let unwinds = match spec.call_graph() {
            CallGraph::Auto | CallGraph::Unspecified => {
                is_plain && rate.is_some_and(|rate| rate <= CHEAP_RATE)
            }
            chosen => chosen == CallGraph::Dwarf,
        };
        if !unwinds || Architecture::of(&self.shape.architecture).is_none() {
            return;
        }
        let bytes = spec.user_stack_bytes.or(spec.unwind_bytes).unwrap_or(if rate.is_some() {
            COPY_BYTES
        } else {
            BURST_COPY_BYTES
        });
        let mut added = F::empty();
        for member in self
            .groups
            .iter_mut()
            .flat_map(|group| &mut group.members)
            .filter(|member| member.has_stack())
        {
            added = (F::REGS_USER | F::STACK_USER) - member.attr.fields;
            member.unwinding = Some(added);
            member.attr.fields |= added;
            (member.attr.user_registers, member.attr.user_stack_bytes) = (registers, bytes);
        }
        self.imply(
            &mut F::empty(),
            added,
            "stacks are unwound from a copy, which is then discarded",
        );
    }
}
