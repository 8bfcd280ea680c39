//! The size of the rings, and what the plan costs in all.

use bytesize::ByteSize;
use cgperf_kernel::CpuList;
use cgperf_kernel::event::Software;
use cgperf_proto::{Attach, Cost};
use cgperf_record::{PmuType, Rate, SampleFields as F};

use super::attach::{CLONE_TIME, events_per_owner};
use super::{Member, Planner, Role};
use crate::error::{Cause, Error};

const SMALLEST_RING: u64 = 64 << 10;
/// For an event whose rate only the workload knows.
const BURST_RING: u64 = 8 << 20;
/// Over all CPUs.
const COPY_RINGS: u64 = 8 << 20;
/// It has credit for the deepest stack.
const COMPANION_RING: u64 = 512 << 10;
const TYPICAL_COMPANION_BYTES: u64 = 8 << 10;
const READER_RING: u64 = 1 << 20;
/// If every operation were sampled.
const SPE_BYTES_A_SECOND: u64 = 64 * 8_000_000_000;
/// `struct perf_event` with its slab and context overhead.
const EVENT_KERNEL_BYTES: u64 = 1400;
const TYPICAL_STACK_WORDS: u64 = 48;
const TYPICAL_BRANCH_WORDS: u64 = 4 * 32;

/// For each CPU. A large host can do with smaller ones, since each CPU has less of the news.
pub fn sideband_ring_bytes(cpus: &CpuList) -> usize {
    ((8 << 20) / cpus.len().next_power_of_two()).clamp(64 << 10, 256 << 10)
}

/// For each CPU, of the ring that tells at once of news in profiled cgroups.
pub fn prompt_ring_bytes() -> usize {
    rustix::param::page_size().max(16 << 10)
}

/// What is locked once for all sessions.
pub fn tracker_ring_bytes(host: &cgperf_kernel::Host) -> u64 {
    (host.cpus.len() * (sideband_ring_bytes(&host.cpus) + prompt_ring_bytes() + 2 * host.page_size))
        as u64
}

impl Member {
    fn record_bytes(&self, group_size: usize) -> u64 {
        let attr = &self.attr;
        let words = [
            (F::CALLCHAIN, TYPICAL_STACK_WORDS),
            (F::BRANCH_STACK, TYPICAL_BRANCH_WORDS),
            (F::READ, 3 * group_size as u64),
            (F::RAW, 16),
            (F::REGS_USER, attr.user_registers.count_ones().into()),
            (F::REGS_INTR, attr.interrupt_registers.count_ones().into()),
        ];
        let long =
            words.iter().filter(|(field, _)| attr.fields.contains(*field)).map(|(_, words)| words);
        8 * (1 + u64::from(attr.fields.bits().count_ones()) + long.sum::<u64>())
            + u64::from(attr.user_stack_bytes)
    }

    /// Enough for a second of records.
    fn ring_bytes(&self, group_size: usize, rings: u64) -> u64 {
        let each = self.record_bytes(group_size);
        match (self.role, self.attr.rate) {
            (Role::Counts(_), _) | (_, Rate::Never) => 0,
            // It reads once in a thread's life.
            (Role::Reads, _) if self.attr.pmu == PmuType::TRACEPOINT && !self.hears_wakeups() => 0,
            (Role::Reads, _) => {
                READER_RING / if self.attr.fields.contains(F::READ) { 1 } else { 4 }
            }
            (_, Rate::Period(period)) if self.is_spe() => SPE_BYTES_A_SECOND / period,
            _ if self.companion.is_some() => self.frequency().map_or(BURST_RING, |hertz| {
                let second = hertz.saturating_mul(each + TYPICAL_COMPANION_BYTES);
                previous_power_of_two(COPY_RINGS / rings)
                    .clamp(second / 8, second)
                    .max(COMPANION_RING)
            }),
            // Stack copies are large. Each wake-up costs as much as ten samples, so a small host holds a
            // second of them, and a large one, whose CPUs share their wake-ups, an eighth.
            _ if self.unwinding.is_some() => self.frequency().map_or(BURST_RING, |hertz| {
                let second = hertz.saturating_mul(each);
                previous_power_of_two(COPY_RINGS / rings).clamp(second / 8, second)
            }),
            (_, Rate::Frequency(hertz)) => hertz.saturating_mul(each),
            (_, Rate::Period(period)) if Software::is_clock(&self.attr) => {
                1_000_000_000 / period * each
            }
            (_, Rate::Period(_)) => BURST_RING,
        }
        .min(BURST_RING)
    }
}

impl Planner<'_> {
    /// The most that each CPU's ring can have.
    pub(super) fn largest_ring(&self) -> u64 {
        let allowed = previous_power_of_two(
            self.context.limits.ring_memory.0 / self.context.host.cpus.len().max(1) as u64,
        );
        self.spec.ring_bytes.map_or(allowed.min(BURST_RING), u64::next_power_of_two)
    }

    pub(super) fn cost(&mut self, attach: Attach) -> Result<Cost, Error> {
        let cpus: CpuList = self.groups.iter().flat_map(|group| group.cpus.iter()).collect();
        // SPE has a ring for its own bytes too, and holds both itself.
        let is_spe = self.groups.iter().any(super::Group::is_spe);
        let rings = cpus.len() as u64 * if is_spe { 2 } else { 1 };
        let ring_bytes = self.ring_bytes(rings)?;
        let rings = if ring_bytes == 0 { 0 } else { rings };
        let threads = (attach == Attach::Tasks).then_some(self.context.target.threads as u64);
        let each = events_per_owner(&self.groups);
        let outputs =
            if self.members().any(|member| member.companion.is_some()) { rings } else { 0 };
        let descriptors =
            each as u64 * threads.unwrap_or(1) + outputs + if is_spe { 0 } else { rings };
        let most = self.context.host.max_descriptors;
        if descriptors > most {
            let message = format!(
                "the session needs {descriptors} descriptors and the daemon may have {most}; \
                 raise its LimitNOFILE, or name fewer events"
            );
            return Err(Cause::Limit.at("spec.events", message));
        }
        Ok(Cost {
            descriptors,
            ring_bytes,
            locked_bytes: rings * (ring_bytes + self.context.host.page_size as u64),
            kernel_bytes: descriptors * EVENT_KERNEL_BYTES,
            fork_ns: threads.map(|_| CLONE_TIME.as_nanos() as u64 * each as u64),
            threads,
        })
    }

    fn ring_bytes(&mut self, rings: u64) -> Result<u64, Error> {
        let (host, rings) = (self.context.host, rings.max(1));
        let members = self
            .groups
            .iter()
            .flat_map(|group| group.members.iter().map(|member| (member, group.members.len())));
        let Some(largest_record) = members
            .clone()
            .filter(|(member, _)| member.role.writes())
            .map(|(member, size)| member.record_bytes(size))
            .max()
        else {
            return Ok(0);
        };
        let page = host.page_size as u64;
        let least = (8 * largest_record)
            .max(if self.members().any(Member::is_spe) { 4 * page } else { page })
            .next_power_of_two();
        let wanted = match self.spec.ring_bytes {
            Some(asked) => asked.max(least).next_power_of_two(),
            None => {
                let for_rate: u64 =
                    members.map(|(member, size)| member.ring_bytes(size, rings)).sum();
                let allowed = previous_power_of_two(self.context.limits.ring_memory.0 / rings);
                for_rate
                    .next_power_of_two()
                    .min(BURST_RING)
                    .min(allowed)
                    .max(SMALLEST_RING)
                    .max(least)
            }
        };
        let (total, limit) = (ByteSize(wanted * rings), self.context.limits.ring_memory);
        if self.spec.ring_bytes.is_some() && total > limit {
            let message = format!(
                "{rings} rings of that size take {total} and limits.ring_memory is {limit}; ask \
                 for less, or raise the limit"
            );
            return Err(Cause::Limit.at("spec.ring_bytes", message));
        }
        let Some(lockable) = host.privileges.lockable_bytes.filter(|_| host.privileges.profile)
        else {
            return Ok(wanted);
        };
        let free =
            lockable.saturating_sub(self.context.load.locked_bytes + tracker_ring_bytes(host));
        let fitting = previous_power_of_two((free / rings).saturating_sub(page));
        if fitting >= wanted {
            return Ok(wanted);
        }
        let (free, remedy) = (ByteSize(free), "raise its LimitMEMLOCK or grant it CAP_IPC_LOCK");
        if self.spec.ring_bytes.is_some() || fitting < SMALLEST_RING.max(least) {
            let message = format!(
                "the rings need {total} of locked memory and the daemon may lock only {free} \
                 more; {remedy}"
            );
            return Err(Cause::Limit.at("spec.ring_bytes", message));
        }
        self.note(format!(
            "Each ring has {} instead of {}, since the daemon may lock only {free} more; {remedy}.",
            ByteSize(fitting),
            ByteSize(wanted)
        ));
        Ok(fitting)
    }
}

fn previous_power_of_two(bytes: u64) -> u64 {
    bytes.checked_ilog2().map_or(0, |exponent| 1 << exponent)
}
