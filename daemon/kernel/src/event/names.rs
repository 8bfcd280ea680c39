//! The event names that perf knows on every host.

use cgperf_record::{Attr, PmuType};

use crate::Host;

/// The software events that the daemon opens for its own purposes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Software {
    CpuClock = 0,
    TaskClock = 1,
    PageFaults = 2,
    ContextSwitches = 3,
    Migrations = 4,
    Dummy = 9,
    CgroupSwitches = 11,
}

impl Software {
    pub fn attr(self) -> Attr {
        Attr { pmu: PmuType::SOFTWARE, config: [self as u64, 0, 0, 0, 0], ..Attr::default() }
    }

    pub fn is(self, attr: &Attr) -> bool {
        attr.pmu == PmuType::SOFTWARE && attr.config[0] == self as u64
    }

    /// Whether the event counts nanoseconds and samples from a timer.
    pub fn is_clock(attr: &Attr) -> bool {
        Self::CpuClock.is(attr) || Self::TaskClock.is(attr)
    }
}

/// Spellings, in the order of the kernel's numbers.
type Spellings = &'static [&'static [&'static str]];

const SOFTWARE: Spellings = &[
    &["cpu-clock"],
    &["task-clock"],
    &["page-faults", "faults"],
    &["context-switches", "cs"],
    &["cpu-migrations", "migrations"],
    &["minor-faults"],
    &["major-faults"],
    &["alignment-faults"],
    &["emulation-faults"],
    &["dummy"],
    &["bpf-output"],
    &["cgroup-switches"],
];
const HARDWARE: Spellings = &[
    &["cycles", "cpu-cycles"],
    &["instructions"],
    &["cache-references"],
    &["cache-misses"],
    &["branches", "branch-instructions"],
    &["branch-misses"],
    &["bus-cycles"],
    &["stalled-cycles-frontend", "idle-cycles-frontend"],
    &["stalled-cycles-backend", "idle-cycles-backend"],
    &["ref-cycles"],
];
const CACHES: Spellings = &[
    &["L1-dcache", "l1-d", "l1d", "L1-data"],
    &["L1-icache", "l1-i", "l1i", "L1-instruction"],
    &["LLC", "L2"],
    &["dTLB", "d-tlb", "Data-TLB"],
    &["iTLB", "i-tlb", "Instruction-TLB"],
    &["branch", "bpu", "btb", "bpc"],
    &["node"],
];
const CACHE_OPERATIONS: Spellings = &[
    &["loads", "load", "read"],
    &["stores", "store", "write"],
    &["prefetches", "prefetch", "speculative-read", "speculative-load"],
];
const CACHE_RESULTS: Spellings = &[&["refs", "reference", "ops", "access"], &["misses", "miss"]];

/// The type and config of a software, hardware, cache or `rNNNN` name, in any letter case.
pub fn builtin(name: &str) -> Option<(PmuType, u64)> {
    let whole = |table| take(table, name).filter(|(_, rest)| rest.is_empty()).map(|found| found.0);
    let raw = || {
        let digits = name.strip_prefix(['r', 'R'])?;
        u64::from_str_radix(digits.strip_prefix("0x").unwrap_or(digits), 16).ok()
    };
    (whole(SOFTWARE).map(|config| (PmuType::SOFTWARE, config)))
        .or_else(|| whole(HARDWARE).map(|config| (PmuType::HARDWARE, config)))
        .or_else(|| cache(name).map(|config| (PmuType::HW_CACHE, config)))
        .or_else(|| raw().map(|config| (PmuType::RAW, config)))
}

fn cache(name: &str) -> Option<u64> {
    let (cache, rest) = take(CACHES, name)?;
    let (operation, rest) = take(CACHE_OPERATIONS, rest).unwrap_or((0, rest));
    let (result, rest) = take(CACHE_RESULTS, rest).unwrap_or((0, rest));
    rest.is_empty().then_some(cache | operation << 8 | result << 16)
}

/// Takes one of `table`'s spellings, and the dash after it, from the start of `text`.
fn take(table: Spellings, text: &str) -> Option<(u64, &str)> {
    (0..).zip(table).find_map(|(number, spellings)| {
        spellings.iter().find_map(|spelling| {
            let (start, rest) = text.split_at_checked(spelling.len())?;
            let rest = if rest.is_empty() { rest } else { rest.strip_prefix('-')? };
            start.eq_ignore_ascii_case(spelling).then_some((number, rest))
        })
    })
}

#[derive(Clone, Debug)]
pub struct KnownEvent {
    pub name: String,
    pub kind: &'static str,
    pub description: String,
    /// False where the host lacks the PMU.
    pub available: bool,
}

/// Every name but those of tracepoints, which are many and slow to list.
pub fn catalogue(host: &Host) -> Vec<KnownEvent> {
    let has_pmu = host.core_pmus().next().is_some();
    let mut events = Vec::new();
    let mut add = |name, kind, description, available| {
        events.push(KnownEvent { name, kind, description, available });
    };
    for (table, kind, available) in [(SOFTWARE, "software", true), (HARDWARE, "hardware", has_pmu)]
    {
        for spellings in table {
            let also = spellings.get(1).map(|other| format!("also {other}"));
            add(spellings[0].to_owned(), kind, also.unwrap_or_default(), available);
        }
    }
    add(
        super::TAKEN_BRANCHES.into(),
        "hardware",
        "`branches` where the CPU's own event is not known".into(),
        has_pmu,
    );
    for cache in CACHES {
        for operation in CACHE_OPERATIONS {
            add(format!("{}-{}", cache[0], operation[0]), "cache", String::new(), has_pmu);
            add(format!("{}-{}-misses", cache[0], operation[1]), "cache", String::new(), has_pmu);
        }
    }
    for pmu in host.pmus.iter().filter(|pmu| !pmu.is_uncore) {
        for (alias, terms) in &pmu.aliases {
            add(format!("{}/{alias}/", pmu.name), "pmu", terms.clone(), true);
        }
    }
    for event in host.vendor_events.iter() {
        add(event.name.clone(), "vendor", event.description.clone(), has_pmu);
    }
    events
}

/// What perf calls the event of an attr, for recordings that do not say.
pub fn generic_name(attr: &Attr) -> String {
    let config = attr.config[0];
    let spelt = |table: Spellings, number: u64, spelling: usize| {
        table.get(number as usize).and_then(|spellings| spellings.get(spelling)).copied()
    };
    let cache = || {
        let missed = (config >> 16 & 0xff) as usize;
        let cache = spelt(CACHES, config & 0xff, 0)?;
        let operation = spelt(CACHE_OPERATIONS, config >> 8 & 0xff, missed)?;
        Some(format!("{cache}-{operation}{}", if missed == 1 { "-misses" } else { "" }))
    };
    let name = match attr.pmu {
        PmuType::HARDWARE => spelt(HARDWARE, config & 0xffff_ffff, 0).map(str::to_owned),
        PmuType::SOFTWARE => spelt(SOFTWARE, config, 0).map(str::to_owned),
        PmuType::HW_CACHE => cache(),
        PmuType::RAW => Some(format!("r{config:x}")),
        _ => None,
    };
    name.unwrap_or_else(|| format!("{}/config={config:#x}/", attr.pmu.0))
}
