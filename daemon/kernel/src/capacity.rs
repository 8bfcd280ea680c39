//! How many events a PMU counts at once, beside what others, such as the NMI watchdog, have pinned.
//!
//! A group is checked against an empty PMU as it opens, so one can open and never run.

use cgperf_record::{Attr, AttrFlags, PmuType, Rate, ReadFormat};

use crate::event::{resolve, supported_form};
use crate::{Host, Pmu, Processor, Refused, Scope, Trials};

const MOST_COUNTERS: usize = 32;
/// The first that the PMU has fills its general counters.
const FILLERS: [&str; 5] =
    ["branch-misses", "branches", "cache-misses", "stalled-cycles-frontend", "cycles"];
const WITH_FIXED_COUNTERS: [(Need, &str); 3] = [
    (Need::Cycles, "cycles"),
    (Need::Instructions, "instructions"),
    (Need::RefCycles, "ref-cycles"),
];
const INTEL_ANY_THREAD: u64 = 1 << 21;
const INTEL_SLOTS: u64 = 0x400;
/// One that every driver takes.
const ANY_PERIOD: Rate = Rate::Period(1 << 20);

/// The counter that an event needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Need {
    General,
    /// These three take a fixed counter where one is free, and else a general one.
    Cycles,
    Instructions,
    RefCycles,
    /// Intel's `slots`, which has one counter of its own.
    Slots,
    /// A top-down event that is read from that counter too.
    PartOfSlots,
}

impl Need {
    pub fn of(attr: &Attr, pmu: &Pmu, processor: Processor) -> Self {
        let config = attr.config[0];
        let has_slots = pmu.aliases.contains_key("slots");
        match (attr.pmu, processor) {
            (PmuType::HARDWARE, _) => match config as u32 {
                0 => Self::Cycles,
                1 => Self::Instructions,
                9 => Self::RefCycles,
                _ => Self::General,
            },
            (PmuType::HW_CACHE, _) => Self::General,
            _ if has_slots && config == INTEL_SLOTS => Self::Slots,
            _ if has_slots && config & !0x700 == 0x8000 => Self::PartOfSlots,
            (_, Processor::Intel { .. }) => match config & !INTEL_ANY_THREAD {
                0x3c => Self::Cycles,
                0xc0 => Self::Instructions,
                0x300 => Self::RefCycles,
                _ => Self::General,
            },
            (_, Processor::Arm { .. }) if config == 0x11 => Self::Cycles,
            _ => Self::General,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Capacity {
    pub general: usize,
    /// The fixed counters that are free.
    pub fixed: Vec<Need>,
}

/// `name` as it counts on `pmu`, if it does.
fn counter(name: &str, pmu: &Pmu, host: &Host, trials: &dyn Trials) -> Option<Attr> {
    let event = resolve(name, host).ok()?.pop()?.members.pop()?;
    let placement = event.placements.iter().find(|at| at.pmu.as_ref() == Some(&pmu.name))?;
    let attr = supported_form(placement, host, trials)?;
    Some(Attr { read_format: ReadFormat::TOTAL_TIME_RUNNING, ..attr })
}

impl Capacity {
    /// `None` where nothing can be counted. The groups that it tries are not pinned, so they take
    /// no one's place for more than a turn.
    pub fn measure(pmu: &Pmu, host: &Host, trials: &dyn Trials) -> Option<Self> {
        let cpu = host.cpu_for_trials_of(pmu)?;
        let filler = FILLERS.iter().find_map(|name| counter(name, pmu, host, trials))?;
        let mut group = vec![filler; MOST_COUNTERS];
        group[0].flags |= AttrFlags::DISABLED;
        if let Some(refused) = trials.refusal(&group, Scope::Host, cpu) {
            group.truncate(refused.position);
        }
        while !trials.runs(&group, cpu) {
            group.pop()?;
        }

        let mut fixed = Vec::new();
        for (need, name) in WITH_FIXED_COUNTERS {
            if let Some(attr) = counter(name, pmu, host, trials)
                && trials.runs(&[&group[..], &[attr]].concat(), cpu)
            {
                fixed.push(need);
            }
        }
        Some(Self { general: group.len(), fixed })
    }

    pub fn fits(&self, needs: impl IntoIterator<Item = Need>) -> bool {
        let mut fixed = [&self.fixed[..], &[Need::Slots]].concat();
        let mut general = 0;
        for need in needs {
            match (need, fixed.iter().position(|&free| free == need)) {
                (_, Some(place)) => _ = fixed.swap_remove(place),
                (Need::PartOfSlots, _) => {}
                (Need::Slots, None) => return false,
                (_, None) => general += 1,
            }
        }
        general <= self.general
    }
}

/// Whether all can be on the PMU at once. Some events can use only some of its counters, which the
/// driver alone knows, so they are also tried as one group.
pub fn fit_together(events: &[&Attr], pmu: &Pmu, host: &Host, trials: &dyn Trials) -> bool {
    let need = |attr: &Attr| Need::of(attr, pmu, host.processor);
    let capacity = host.capacities.get(&pmu.name);
    if capacity.is_some_and(|capacity| !capacity.fits(events.iter().map(|attr| need(attr)))) {
        return false;
    }

    let bare = |attr: &&Attr| Attr {
        pmu: attr.pmu,
        config: attr.config,
        precision: attr.precision,
        rate: if attr.precision > 0 || pmu.is_ibs() { ANY_PERIOD } else { Rate::Never },
        flags: attr.flags & AttrFlags::EXCLUSIONS | AttrFlags::DISABLED,
        ..Attr::default()
    };
    let has_own_counter = |attr: &Attr| matches!(need(attr), Need::Slots | Need::PartOfSlots);
    let group: Vec<_> = events.iter().filter(|attr| !has_own_counter(attr)).map(bare).collect();
    let cpu = host.cpu_for_trials_of(pmu);
    let Some(cpu) = cpu.filter(|_| group.len() > 1) else { return true };
    // One that does not open by itself either is not short of a counter.
    trials.refusal(&group, Scope::Host, cpu).is_none_or(|Refused { position, .. }| {
        trials.refusal(&group[position..=position], Scope::Host, cpu).is_some()
    })
}

impl std::fmt::Display for Capacity {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} general counters free", self.general)?;
        let names = WITH_FIXED_COUNTERS.iter().filter(|(need, _)| self.fixed.contains(need));
        let names: Vec<_> = names.map(|(_, name)| *name).collect();
        if !names.is_empty() {
            write!(f, ", and one each for {}", names.join(", "))?;
        }
        Ok(())
    }
}
