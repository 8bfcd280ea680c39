//! Arm's PMUv3 and SPE, by the rules of `drivers/perf`.

use cgperf_record::{AttrFlags as A, PmuType, Rate, SampleFields as F};
use rustix::io::Errno;

use crate::kernel::{Accepted, Driver, Request, Version, fixed, generic, lowest};

/// Each one's code, its name in sysfs, and perf's name for it.
const COMMON: [(u64, &str, &str); 8] = [
    (0x11, "cpu_cycles", "cycles"),
    (0x08, "inst_retired", "instructions"),
    (0x04, "l1d_cache", "cache-references"),
    (0x03, "l1d_cache_refill", "cache-misses"),
    (0x21, "br_retired", "branches"),
    (0x10, "br_mis_pred", "branch-misses"),
    (0x23, "stall_frontend", "stalled-cycles-frontend"),
    (0x24, "stall_backend", "stalled-cycles-backend"),
];
const TOP_DOWN: [(u64, &str); 5] = [
    (0x3a, "op_retired"),
    (0x3b, "op_spec"),
    (0x3d, "stall_slot_backend"),
    (0x3e, "stall_slot_frontend"),
    (0x3f, "stall_slot"),
];

pub struct PmuV3 {
    pub general: u32,
    /// How many it has a cycle, if it has the events for a top-down analysis.
    pub slots: Option<u32>,
}

impl Driver for PmuV3 {
    fn sysfs(&self, version: Version) -> String {
        let top_down = TOP_DOWN.into_iter().filter(|_| self.slots.is_some());
        let events = COMMON.into_iter().map(|(code, alias, _)| (code, alias)).chain(top_down);
        let mut files: String =
            events.map(|(code, alias)| format!("events/{alias}=event={code:#06x} ")).collect();
        if version >= (5, 11) {
            files += &format!("caps/slots={:#010x}", self.slots.unwrap_or(0));
        }
        files + " format/event=config:0-15 format/long=config1:0"
    }

    fn extended_types_from(&self) -> Version {
        (6, 6)
    }

    fn skips_disabled_leader(&self) -> bool {
        true
    }

    fn init(&self, request: &Request<'_>) -> Result<Accepted, Errno> {
        let attr = request.attr;
        if attr.flags.contains(A::EXCLUDE_IDLE) || attr.fields.contains(F::BRANCH_STACK) {
            return Err(Errno::OPNOTSUPP);
        }
        let meaning = match (attr.pmu, attr.config[0]) {
            // It is mapped to 0x0c, which these cores lack.
            (PmuType::HARDWARE, 4) if request.version < (6, 12) => return Err(Errno::NOENT),
            (PmuType::HARDWARE, 6 | 9) => return Err(Errno::NOENT),
            (PmuType::HARDWARE, config) => generic(config),
            (PmuType::HW_CACHE, _) => "cache",
            (_, config) => {
                let mut known = COMMON
                    .into_iter()
                    .map(|(code, _, name)| (code, name))
                    .chain(TOP_DOWN.into_iter().filter(|_| self.slots.is_some()));
                known.find(|(code, _)| *code == config).map_or("something else", |(_, name)| name)
            }
        };
        Ok((Some(lowest(self.general) | if meaning == "cycles" { fixed(0) } else { 0 }), meaning))
    }
}

pub struct Spe;

impl Driver for Spe {
    fn sysfs(&self, _: Version) -> String {
        "caps/min_interval=1024 format/ts_enable=config:0 format/pa_enable=config:1 format/jitter=config:16 \
         format/load_filter=config:33 format/store_filter=config:34 format/min_latency=config2:0-11"
            .into()
    }

    fn init(&self, request: &Request<'_>) -> Result<Accepted, Errno> {
        match request.attr.rate {
            _ if request.attr.flags.contains(A::EXCLUDE_IDLE) => Err(Errno::OPNOTSUPP),
            Rate::Period(period) if period >= 1024 && period % 256 == 0 => {
                Ok((Some(1), "operations"))
            }
            Rate::Period(_) => Ok((Some(1), "operations at another period")),
            _ => Err(Errno::INVAL),
        }
    }
}
