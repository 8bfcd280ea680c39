//! Intel's core PMUs, by the rules of `arch/x86/events/intel/core.c` and `ds.c`.

use cgperf_record::{BranchFilter as B, PmuType, Rate, SampleFields as F};
use rustix::io::Errno;

use crate::kernel::{Accepted, Driver, Request, Version, fixed, generic, lowest};

const L1_DCACHE_LOAD_MISSES: u64 = 0x1_0000;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Design {
    /// With Hyper-Threading.
    Skylake,
    IceLake,
    /// Sapphire and Emerald Rapids, and Alder Lake's P-cores.
    GoldenCove,
    /// Granite Rapids, and later P-cores.
    RedwoodCove,
    Gracemont,
    /// And later E-cores.
    Crestmont,
}

use Design::{Crestmont, GoldenCove, Gracemont, IceLake, RedwoodCove, Skylake};

pub struct Intel {
    pub design: Design,
    pub taken_branches: u64,
    pub has_branch_counters: bool,
}

impl Intel {
    fn is_atom(&self) -> bool {
        self.design >= Gracemont
    }

    fn general(&self) -> u64 {
        lowest(match self.design {
            Skylake => 4,
            Gracemont => 6,
            _ => 8,
        })
    }

    fn aliases(&self) -> Vec<(&'static str, u64)> {
        let memory = match self.design {
            Skylake | IceLake => [0x01cd, 0x82d0],
            GoldenCove | RedwoodCove => [0x01cd, 0x02cd],
            Gracemont | Crestmont => [0x05d0, 0x06d0],
        };
        let mut aliases = vec![
            ("mem-loads", memory[0]),
            ("mem-stores", memory[1]),
            ("branch-instructions", 0xc4),
            ("branch-misses", 0xc5),
        ];
        let kinds =
            ["topdown-retiring", "topdown-bad-spec", "topdown-fe-bound", "topdown-be-bound"]
                .into_iter();
        match self.design {
            Skylake => aliases.extend([
                ("topdown-total-slots", 0x20_003c),
                ("topdown-slots-issued", 0x010e),
                ("topdown-slots-retired", 0x02c2),
                ("topdown-fetch-bubbles", 0x019c),
                ("topdown-recovery-bubbles", 0x120_030d),
            ]),
            Gracemont => aliases.extend(kinds.zip([0xc2, 0x73, 0x71, 0x74])),
            Crestmont => aliases.extend(kinds.zip([0x72, 0x73, 0x71, 0x74])),
            _ => aliases
                .extend(kinds.zip([0x8000, 0x8100, 0x8200, 0x8300]).chain([("slots", 0x400)])),
        }
        aliases.extend((self.design == GoldenCove).then_some(("mem-loads-aux", 0x8203)));
        aliases
    }

    fn meaning(&self, request: &Request<'_>) -> Result<&'static str, Errno> {
        let config = request.attr.config[0];
        match request.attr.pmu {
            PmuType::HARDWARE if generic(config).starts_with("stalled") => Err(Errno::NOENT),
            PmuType::HARDWARE => Ok(generic(config)),
            PmuType::HW_CACHE if self.design == Gracemont && config == L1_DCACHE_LOAD_MISSES => {
                Err(Errno::NOENT)
            }
            PmuType::HW_CACHE => Ok("cache"),
            _ if config == self.taken_branches => Ok("taken-branches"),
            _ => Ok(self
                .aliases()
                .into_iter()
                .find(|(_, code)| *code == config)
                .map_or("something else", |(name, _)| name)),
        }
    }

    fn choices(&self, meaning: &str, precision: u8) -> u64 {
        let (general, is_big_and_new) =
            (self.general(), matches!(self.design, GoldenCove | RedwoodCove));
        let usual = match meaning {
            "cycles" | "topdown-total-slots" => general | fixed(1),
            "instructions" => general | fixed(0),
            "ref-cycles" => fixed(2),
            "slots" => fixed(3),
            "mem-loads" if is_big_and_new => 0xfe,
            "mem-stores" if is_big_and_new => 0x1,
            "mem-loads" if self.design == Gracemont => 0x3,
            "mem-loads-aux" => 0xf,
            "cache" if self.design == IceLake => 0xf,
            _ => general,
        };
        match (precision, self.design) {
            (3, IceLake | GoldenCove | RedwoodCove) if meaning == "instructions" => fixed(0),
            (3, GoldenCove | RedwoodCove | Gracemont) => usual & 0x1,
            (3, Crestmont) => usual & 0x3,
            _ => usual,
        }
    }

    fn check_branches(&self, request: &Request<'_>) -> Result<(), Errno> {
        if !request.attr.branch_filter.contains(B::COUNTERS) {
            return Ok(());
        }
        let filters: Vec<_> = request
            .group
            .iter()
            .map(|it| &it.attr)
            .chain([request.attr])
            .map(|it| it.branch_filter)
            .collect();
        let leader_has_branches = !(B::PRIVILEGES | B::COUNTERS).contains(filters[0]);
        let flagged = filters.iter().filter(|it| it.contains(B::COUNTERS)).count();
        let is_fine = self.has_branch_counters
            && request.version >= (6, 8)
            && leader_has_branches
            && flagged <= 4;
        is_fine.then_some(()).ok_or(Errno::INVAL)
    }
}

impl Driver for Intel {
    fn sysfs(&self, version: Version) -> String {
        let mut files = "format/event=config:0-7 format/umask=config:8-15 format/any=config:21 format/cmask=config:24-31 \
                         format/ldlat=config1:0-15 caps/max_precise=3 caps/branches=32"
            .to_owned();
        for (name, code) in self.aliases() {
            files +=
                &format!(" events/{name}=event={:#x},umask={:#x}", code & 0xff, code >> 8 & 0xff);
            files += if code >> 24 == 1 { ",cmask=1" } else { "" };
            files += if code >> 21 & 1 == 1 { ",any=1" } else { "" };
            files += if name == "mem-loads" { ",ldlat=3" } else { "" };
        }
        if self.design == Skylake {
            files += " events/topdown-total-slots.scale=2 events/topdown-recovery-bubbles.scale=2";
        }
        if self.has_branch_counters && version >= (6, 8) {
            files += " caps/branch_counter_nr=4 caps/branch_counter_width=2";
        }
        files
    }

    fn init(&self, request: &Request<'_>) -> Result<Accepted, Errno> {
        let (attr, meaning) = (request.attr, self.meaning(request)?);
        let is_too_short = matches!(attr.rate, Rate::Period(..128))
            && matches!(self.design, GoldenCove | RedwoodCove);
        if attr.precision > 0 && !request.samples() || attr.precision == 3 && is_too_short {
            return Err(Errno::INVAL);
        }
        self.check_branches(request)?;

        if meaning.starts_with("topdown-") && self.design != Skylake && !self.is_atom() {
            let is_led = request
                .group
                .first()
                .is_some_and(|it| it.meaning == "slots" && it.attr.rate == Rate::Never);
            return (is_led && !request.samples()).then_some((None, meaning)).ok_or(Errno::INVAL);
        }
        let needs_aux = self.design == GoldenCove
            && meaning == "mem-loads"
            && attr.fields.contains(F::DATA_SRC);
        if needs_aux && request.group.iter().all(|it| it.meaning != "mem-loads-aux") {
            return Err(Errno::NODATA);
        }
        Ok((Some(self.choices(meaning, attr.precision)), meaning))
    }
}
