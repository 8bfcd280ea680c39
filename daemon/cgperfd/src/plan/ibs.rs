//! AMD's instruction-based sampling, a PMU of its own that is also what makes `cycles:p` precise.

use cgperf_kernel::event::Event;
use cgperf_kernel::{Host, Pmu, Scope};
use cgperf_record::{Attr, AttrFlags as A, PmuType, Rate, SampleFields as F, Tid};

use super::precision::Obstacle;
use super::{Group, Planner};
use crate::error::{Cause, Error};

pub(super) const IBS_OP: &str = "ibs_op";
const PERIOD_STEP: u64 = 16;
/// Of `ibs_op`. Older kernels take shorter ones, which the hardware does not keep.
const SHORTEST_PERIOD: u64 = 144;
const HIGHEST_PRECISION: u8 = 2;
const RAW_CYCLES: u64 = 0x76;
const RAW_OPERATIONS: u64 = 0xc1;
/// `cnt_ctl`: the period is in operations, not cycles.
const COUNTS_OPERATIONS: u64 = 1 << 19;
const LEVELS: A = A::EXCLUDE_USER.union(A::EXCLUDE_KERNEL).union(A::EXCLUDE_HV);
const OF_MEMORY: F =
    F::ADDR.union(F::PHYS_ADDR).union(F::DATA_SRC).union(F::WEIGHT).union(F::WEIGHT_STRUCT);

pub(super) fn check_tells_of_memory(host: &Host) -> Result<(), Error> {
    let message = "this kernel's IBS driver reports no addresses, data sources or latencies; use Linux 6.1 or later, or `-e \
                   minor-faults -d` for data addresses";
    host.kernel_is_at_least(6, 1)
        .then_some(())
        .ok_or_else(|| Cause::Precondition.at("spec.events", message))
}

fn obstacle(group: &Group, position: usize, event: &Event, ibs: &Pmu) -> Option<Obstacle> {
    let member = &group.members[position];
    let obstacles = [
        (!member.role.writes(), "IBS only samples", "count `cycles` instead"),
        (
            member.attr.fields.contains(F::BRANCH_STACK),
            "IBS records no branches",
            "sample those with an event that is not precise",
        ),
        (
            group.members.iter().filter(|it| it.pmu.is_some()).count() > 1,
            "IBS cannot be in a group with other hardware events",
            "sample it by itself",
        ),
        (
            event.modifiers.contains(['G', 'H']),
            "IBS cannot tell guests from the host",
            "leave out G and H",
        ),
        (
            member.attr.flags.intersects(LEVELS) && !ibs.formats.contains_key("swfilt"),
            "before Linux 6.14 IBS cannot tell the user's code from the kernel's",
            "leave out u, k and h, and use --filter 'ip < 0x8000000000000000'",
        ),
    ];
    let found = obstacles.into_iter().find(|(applies, ..)| *applies);
    found.map(|(_, cause, remedy)| Obstacle { cause: cause.into(), remedy })
}

impl Planner<'_> {
    /// The kernel would do this too, but then refuse the event for leaving out guests.
    pub(super) fn forward_to_ibs(
        &mut self,
        group: &mut Group,
        position: usize,
        event: &Event,
        ibs: &Pmu,
    ) -> Result<Result<(), Obstacle>, Error> {
        let attr = &group.members[position].attr;
        let config = match (attr.pmu, attr.config[0]) {
            (PmuType::HARDWARE, 0) | (PmuType::RAW, RAW_CYCLES) => 0,
            (PmuType::RAW, RAW_OPERATIONS) => COUNTS_OPERATIONS,
            _ => {
                let cause =
                    "AMD's CPUs are precise only through IBS, which samples cycles or operations"
                        .into();
                return Ok(Err(Obstacle { cause, remedy: "use `cycles:p` or `rc1:p`" }));
            }
        };
        let precision =
            if event.settings.is_most_precise { HIGHEST_PRECISION } else { attr.precision };
        if precision > HIGHEST_PRECISION {
            return Ok(Err(Obstacle {
                cause: "IBS goes up to `pp`".into(),
                remedy: "write `P` for the highest level that opens",
            }));
        }
        if let Some(obstacle) = obstacle(group, position, event, ibs) {
            return Ok(Err(obstacle));
        }

        let member = &mut group.members[position];
        member.pmu = Some(ibs.name.clone());
        member.attr =
            Attr { pmu: ibs.kind, config: [config, 0, 0, 0, 0], precision, ..member.attr.clone() };
        self.note(format!("`{}` is sampled with IBS.", event.name));
        self.settle_ibs(group, position, event, ibs).map(Ok)
    }

    pub(super) fn settle_ibs(
        &mut self,
        group: &mut Group,
        position: usize,
        event: &Event,
        ibs: &Pmu,
    ) -> Result<(), Error> {
        if let Some(obstacle) = obstacle(group, position, event, ibs) {
            return Err(obstacle.refuse(&event.name));
        }
        let attr = &mut group.members[position].attr;
        attr.flags -= A::EXCLUDE_GUEST;
        if let Some(format) = ibs.formats.get("swfilt").filter(|_| attr.flags.intersects(LEVELS)) {
            format.store(1, &mut attr.config);
        }

        // The driver would round it, and each sample would then stand for more than it does.
        let Rate::Period(asked) = attr.rate else { return Ok(()) };
        let least = if ibs.name == IBS_OP { SHORTEST_PERIOD } else { PERIOD_STEP };
        if asked < least {
            return Err(Cause::Precondition.at(
                "spec.period",
                format!("IBS cannot sample with a period of {asked}; give -c {least} or more"),
            ));
        }
        let period = asked - asked % PERIOD_STEP;
        attr.rate = Rate::Period(period);
        if period != asked {
            self.note(format!(
                "The period is {period}, since IBS counts in steps of {PERIOD_STEP}."
            ));
        }
        Ok(())
    }

    pub(super) fn check_ibs_fields(&self) -> Result<(), Error> {
        let asks = self
            .samplers()
            .any(|it| it.pmu.as_deref() == Some(IBS_OP) && it.attr.fields.intersects(OF_MEMORY));
        if asks { check_tells_of_memory(self.context.host) } else { Ok(()) }
    }

    /// Before Linux 6.2 the driver takes neither a cgroup's events nor a thread's.
    pub(super) fn has_host_wide_ibs(&self) -> bool {
        let (host, trials) = (self.context.host, self.context.trials);
        let used = self
            .members()
            .filter_map(|member| host.pmu(member.pmu.as_deref()?))
            .find(|pmu| pmu.is_ibs());
        let (Some(ibs), Some(cpu)) = (used, host.cpu_for_trials(&host.cpus)) else { return false };
        let plain = Attr {
            pmu: ibs.kind,
            rate: Rate::Period(1 << 16),
            flags: A::DISABLED,
            ..Attr::default()
        };
        trials.refusal(&[plain], Scope::Thread(Tid(0)), cpu).is_some()
    }
}
