//! CPUs that have nothing to do, and CPUs that must not be disturbed.

use cgperf_kernel::CpuList;
use cgperf_proto::{Attach, SessionSpec};
use cgperf_record::{AttrFlags, Rate, SampleFields as F};

use super::{PlanContext, Planner};

impl PlanContext<'_> {
    /// Only the root has the idle task, and runs on every CPU whatever their cpusets.
    pub(super) fn is_of_root(&self) -> bool {
        self.target.path.parent().is_none() && !self.target.kind.is_task()
    }
}

/// The CPUs on which a session opens nothing, as nobody asked it to interrupt them.
pub(super) fn spared_cpus(spec: &SessionSpec, context: &PlanContext<'_>) -> CpuList {
    if context.declared && context.is_of_root() && !spec.include_isolated {
        context.host.isolated.intersection(&context.host.cpus)
    } else {
        CpuList::default()
    }
}

impl Planner<'_> {
    /// The modifier `I`. The kernel's own flag drops the interrupts' work with the idle loop, does
    /// nothing on x86's counters, and is refused by Arm's.
    pub(super) fn leave_out_idle_loop(&mut self) {
        let context = self.context;
        // Outside its own pid namespace, the daemon sees every task as 0.
        let knows_idle_task = !context.host.has_own_pid_namespace;
        let mut notes = Vec::new();
        let members = self.groups.iter_mut().flat_map(|group| &mut group.members);
        for member in members.filter(|member| member.attr.flags.contains(AttrFlags::EXCLUDE_IDLE)) {
            let (samples, is_hardware) =
                (member.role.sampled_event().is_some(), member.pmu.is_some());
            let sees_interrupts =
                member.attr.fields.contains(F::CALLCHAIN) && !context.interrupt_code.is_empty();
            member.drops_idle_loop = context.is_of_root()
                && samples
                && knows_idle_task
                && (sees_interrupts || is_hardware);
            if member.drops_idle_loop || is_hardware {
                member.attr.flags -= AttrFlags::EXCLUDE_IDLE;
            }

            if is_hardware && !member.drops_idle_loop && (samples || self.spec.counting) {
                notes.push("The modifier I has no effect here, since a counter cannot tell the idle task from others.");
            } else if samples && !(sees_interrupts && member.drops_idle_loop) {
                notes.push(
                    "The modifier I also leaves out the interrupts' work on idle CPUs. Telling that from the idle loop takes \
                     stacks, the kernel's symbols and the host's pid namespace.",
                );
            }
        }
        notes.into_iter().filter(|_| context.is_of_root()).for_each(|note| self.note(note));
    }

    pub(super) fn note_isolated_cpus(&mut self, spared: &CpuList, attach: Attach) {
        let host = self.context.host;
        let disturbed = host.isolated.intersection(&host.cpus);
        if !spared.is_empty() {
            self.note(format!(
                "CPUs {spared} are isolated or nohz_full, and are left alone, so what runs there is missing. Set \
                 include_isolated to cover them."
            ));
        } else if !disturbed.is_empty() && (attach == Attach::Shared || self.context.is_of_root()) {
            self.note(format!("Its events are host-wide, so they also interrupt the isolated or nohz_full CPUs {disturbed}."));
        }
        let has_frequency = self
            .samplers()
            .any(|it| it.pmu.is_some() && matches!(it.attr.rate, Rate::Frequency(_)));
        if has_frequency && !host.tickless.is_empty() {
            self.note(format!(
                "A hardware event with a frequency restarts the timer tick on all nohz_full CPUs ({}); give a period with -c instead.",
                host.tickless
            ));
        }
    }
}
