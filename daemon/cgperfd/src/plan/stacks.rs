//! Whether stacks are copied and unwound, and how much of them.

use std::time::Duration;

use cgperf_kernel::event::Software;
use cgperf_proto::{Attach, CallGraph};
use cgperf_record::{Rate, SampleFields as F};
use cgperf_unwind::Architecture;

use super::{Member, Planner, TargetKind};

/// Samples a second on a CPU, up to which copying stacks costs it about a thousandth of its time.
pub(super) const CHEAP_RATE: u64 = 250;
/// perf's default.
const HIGHEST_RATE: u64 = 4000;
/// What the daemon takes to unwind one stack.
const UNWIND_TIME: Duration = Duration::from_micros(10);
/// How long a ring must be able to go unread.
const RING_TIME: Duration = Duration::from_millis(100);
/// Enough for the deepest stacks of interpreters.
const COPY_BYTES: u32 = 32 << 10;
const SMALLER_COPIES: [u32; 3] = [16 << 10, 8 << 10, 4 << 10];
/// For an event whose rate only the workload knows.
const BURST_COPY_BYTES: u32 = 8 << 10;

impl Member {
    /// Samples a second on a busy CPU, where that is known beforehand.
    pub fn frequency(&self) -> Option<u64> {
        match self.attr.rate {
            Rate::Frequency(hertz) => Some(hertz),
            Rate::Period(period) if Software::is_clock(&self.attr) => {
                Some(1_000_000_000_u64.div_ceil(period))
            }
            _ => None,
        }
    }

    pub(super) fn has_stack(&self) -> bool {
        self.attr.fields.contains(F::CALLCHAIN)
    }
}

impl Planner<'_> {
    /// How many CPUs the target can keep busy.
    fn target_cpus(&self) -> f64 {
        let target = &self.context.target;
        let usable = target.cpuset.as_ref().unwrap_or(&self.context.host.cpus).len() as f64;
        if target.kind == TargetKind::Thread {
            1.0
        } else {
            usable.min(target.quota_cpus.unwrap_or(usable))
        }
    }

    fn check_unwinding_time(&self, rate: u64) -> Result<(), &'static str> {
        if rate > HIGHEST_RATE {
            return Err("the rate is above 4,000 Hz");
        }
        // One thread unwinds all of a session's stacks.
        let allowed_cpus = self.context.limits.cpu.map_or(1.0, |cpus| cpus.min(1.0));
        let needed_cpus = UNWIND_TIME.as_secs_f64() * rate as f64 * self.target_cpus();
        if rate > CHEAP_RATE && needed_cpus > allowed_cpus {
            return Err("unwinding at this rate on all of the target's CPUs would take more than \
                        one CPU or limits.cpu");
        }
        Ok(())
    }

    /// The largest copy that can be unwound at this rate, or why none can.
    fn affordable_copy(&self, rate: Option<u64>) -> Result<u32, &'static str> {
        let rate = rate.ok_or(
            "such an event can come too fast to unwind; for code without frame pointers, use \
             --call-graph dwarf with a period such as -c 101",
        )?;
        if rate <= CHEAP_RATE {
            return Ok(COPY_BYTES);
        }
        self.check_unwinding_time(rate)?;
        let room = self.largest_ring() as f64 / (RING_TIME.as_secs_f64() * rate as f64);
        let fitting =
            [COPY_BYTES].into_iter().chain(SMALLER_COPIES).find(|&bytes| f64::from(bytes) <= room);
        fitting.ok_or(
            "the rings, which limits.ring_memory bounds, could not hold copies of stacks at this \
             rate",
        )
    }

    pub(super) fn add_unwinding(&mut self) {
        let (spec, registers) = (self.spec, self.schema.registers().mask);
        let busiest = |cpu| {
            let members = self
                .groups
                .iter()
                .filter(|group| group.cpus.contains(cpu))
                .flat_map(|group| &group.members);
            members.filter(|member| member.has_stack()).map(Member::frequency).sum::<Option<u64>>()
        };
        let rate = self
            .context
            .host
            .cpus
            .iter()
            .map(busiest)
            .try_fold(0, |most, rate| Some(rate?.max(most)));
        let is_plain = self.samplers().all(|member| {
            !member.attr.fields.contains(F::BRANCH_STACK)
                && [0, registers].contains(&member.attr.user_registers)
        });
        if Architecture::of(&self.schema.architecture).is_none()
            || !self.members().any(Member::has_stack)
        {
            return;
        }
        let is_auto = matches!(spec.call_graph(), CallGraph::Auto | CallGraph::Unspecified);
        // A shared event's program would copy stacks for the bursts of every other cgroup too.
        let burdens_others = spec.attach() == Attach::Shared && !self.is_for_whole_host();
        let has_time = rate.map_or(!burdens_others, |rate| self.check_unwinding_time(rate).is_ok());
        if is_auto && has_time && self.add_companions() {
            return;
        }
        // Threads leave the CPU in the C library, where frame pointers lead nowhere.
        let call_graph =
            if is_auto && self.is_off_cpu() { CallGraph::Dwarf } else { spec.call_graph() };
        let usual_bytes = match call_graph {
            CallGraph::Dwarf if rate.is_some() => COPY_BYTES,
            CallGraph::Dwarf => BURST_COPY_BYTES,
            CallGraph::Auto | CallGraph::Unspecified if is_plain => {
                match self.affordable_copy(rate) {
                    Ok(bytes) => bytes,
                    Err(why) => {
                        return self
                            .note(format!("Stacks are walked by frame pointer, since {why}."));
                    }
                }
            }
            _ => return,
        };
        let bytes = spec.user_stack_bytes.or(spec.unwind_bytes).unwrap_or(usual_bytes);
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

    /// See [`F::SPARE_WORD`]. It is kept or discarded with the stack copy.
    pub(super) fn add_spare_word(&mut self) {
        let mut added = F::empty();
        for member in self.groups.iter_mut().flat_map(|group| &mut group.members) {
            if !member.attr.fields.contains(F::STACK_USER) {
                continue;
            }
            added = F::SPARE_WORD;
            member.attr.fields |= added;
            if let Some(discarded) = &mut member.unwinding
                && discarded.contains(F::STACK_USER)
            {
                *discarded |= added;
            }
        }
        let reason =
            "some kernels drop the last word of a sample with a stack copy, and this one is empty";
        self.imply(&mut F::empty(), added, reason);
    }
}
