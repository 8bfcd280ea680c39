//! What an event that goes by one name everywhere is on a particular PMU.

use cgperf_record::{Attr, AttrFlags, PmuType};

use super::{Placement, generic_name, resolve};
use crate::{BranchUnit, Host, Pmu, Processor, Scope, Trials};

/// The name of an event that perf lacks.
pub const TAKEN_BRANCHES: &str = "taken-branches";

/// Before Linux 6.6 Arm's driver refuses generic events on big.LITTLE, and maps `branches` to an
/// event that Neoverse cores lack.
const ARM_ALIASES: [(&str, &str); 19] = [
    ("cycles", "cpu_cycles"),
    ("instructions", "inst_retired"),
    ("cache-references", "l1d_cache"),
    ("cache-misses", "l1d_cache_refill"),
    ("branches", "br_retired"),
    ("branch-misses", "br_mis_pred"),
    ("bus-cycles", "bus_cycles"),
    ("stalled-cycles-frontend", "stall_frontend"),
    ("stalled-cycles-backend", "stall_backend"),
    ("L1-dcache-loads", "l1d_cache"),
    ("L1-dcache-load-misses", "l1d_cache_refill"),
    ("L1-icache-loads", "l1i_cache"),
    ("L1-icache-load-misses", "l1i_cache_refill"),
    ("dTLB-loads", "l1d_tlb"),
    ("dTLB-load-misses", "l1d_tlb_refill"),
    ("iTLB-loads", "l1i_tlb"),
    ("iTLB-load-misses", "l1i_tlb_refill"),
    ("LLC-loads", "ll_cache_rd"),
    ("LLC-load-misses", "ll_cache_miss_rd"),
];

/// Intel's models of family 6, from Sandy Bridge to Granite Rapids.
const BIG_CORES: [u32; 30] = [
    0x2a, 0x2d, 0x3a, 0x3e, 0x3c, 0x3f, 0x45, 0x46, 0x3d, 0x47, 0x4f, 0x56, 0x4e, 0x5e, 0x8e, 0x9e,
    0xa5, 0xa6, 0x55, 0x6a, 0x6c, 0x7d, 0x7e, 0x8c, 0x8d, 0xa7, 0x8f, 0xcf, 0xad, 0xae,
];
/// Alder, Raptor and Meteor Lake.
const HYBRIDS: [u32; 7] = [0x97, 0x9a, 0xb7, 0xba, 0xbf, 0xaa, 0xac];
/// Alder Lake N, Sierra Forest and Grand Ridge.
const SMALL_CORES: [u32; 3] = [0xbe, 0xaf, 0xb6];
/// Panther Lake and Clearwater Forest.
const NEWER_CORES: [u32; 2] = [0xcc, 0xdd];

/// The raw code of [`TAKEN_BRANCHES`], where it is known. A wrong one would open, and count something else.
pub fn taken_branches_code(pmu: &Pmu, host: &Host) -> Option<u64> {
    let model = match (host.branch_unit, host.processor) {
        (BranchUnit::AmdLbr | BranchUnit::AmdBrs, _) => return Some(0xc4),
        (BranchUnit::Lbr, Processor::Intel { family: 6, model }) => model,
        _ => return None,
    };
    let is_hybrid = HYBRIDS.contains(&model);
    if SMALL_CORES.contains(&model) || is_hybrid && pmu.name == "cpu_atom" {
        Some(0xc0c4)
    } else if BIG_CORES.contains(&model) || is_hybrid {
        Some(0x20c4)
    } else {
        NEWER_CORES.contains(&model).then_some(0xfbc4)
    }
}

/// The event of a sysfs alias.
pub fn alias_attr(pmu: &Pmu, alias: &str, host: &Host) -> Option<Attr> {
    pmu.aliases.get(alias)?;
    let mut event = resolve(&format!("{}/{alias}/", pmu.name), host).ok()?.pop()?.members.pop()?;
    Some(event.placements.pop()?.attr)
}

/// The attr with which the event opens, or `None` if the PMU lacks it. Any raw code opens.
pub fn supported_form(at: &Placement, host: &Host, trials: &dyn Trials) -> Option<Attr> {
    let is_generic = matches!(at.attr.pmu, PmuType::HARDWARE | PmuType::HW_CACHE);
    let (true, Some(cpu)) = (is_generic, host.cpu_for_trials(&at.cpus)) else {
        return Some(at.attr.clone());
    };
    let bare = Attr {
        pmu: at.attr.pmu,
        config: [at.attr.config[0], 0, 0, 0, 0],
        flags: AttrFlags::DISABLED | AttrFlags::EXCLUDE_GUEST,
        ..Attr::default()
    };
    if trials.refusal(&[bare], Scope::Host, cpu).is_none() {
        return Some(at.attr.clone());
    }

    let name = generic_name(&at.attr);
    let (_, alias) = ARM_ALIASES.iter().find(|(generic, _)| *generic == name)?;
    let named = alias_attr(host.pmu(at.pmu.as_deref()?)?, alias, host)?;
    let mut attr = Attr { pmu: named.pmu, ..at.attr.clone() };
    attr.config[0] = named.config[0];
    Some(attr)
}
