//! AMD's core PMU and IBS, by the rules of `arch/x86/events/amd`.

use cgperf_record::{Attr, AttrFlags as A, BranchFilter as B, PmuType, Rate, SampleFields as F};
use rustix::io::Errno;

use crate::kernel::{Accepted, Driver, Request, Version, generic, lowest};

const LAST_LEVEL_CACHE: u64 = 2;
const COUNTS_OPERATIONS: u64 = 1 << 19;

/// With its generation.
pub struct Zen(pub u32);

impl Zen {
    fn records_branches(&self, version: Version) -> bool {
        self.0 == 3 && version >= (5, 19) || self.0 >= 4 && version >= (6, 1)
    }

    fn check_branches(&self, request: &Request<'_>) -> Result<(), Errno> {
        let attr = request.attr;
        let kinds = attr.branch_filter - B::PRIVILEGES;
        let suits_brs = attr.pmu == PmuType::RAW
            && attr.config[0] == 0xc4
            && kinds == B::ANY
            && matches!(attr.rate, Rate::Period(17..));
        let unknown_to_lbr =
            B::ABORT_TX | B::IN_TX | B::NO_TX | B::CALL_STACK | B::NO_FLAGS | B::NO_CYCLES;
        match self.0 {
            _ if !attr.fields.contains(F::BRANCH_STACK) => Ok(()),
            _ if !self.records_branches(request.version) => Err(Errno::OPNOTSUPP),
            3 if !suits_brs => Err(Errno::INVAL),
            4.. if kinds.intersects(unknown_to_lbr) => Err(Errno::OPNOTSUPP),
            _ => Ok(()),
        }
    }
}

impl Driver for Zen {
    fn sysfs(&self, version: Version) -> String {
        let branches = if self.records_branches(version) { "caps/branches=16" } else { "" };
        format!(
            "format/event=config:0-7,32-35 format/umask=config:8-15 caps/max_precise=0 {branches} events/cpu-cycles=event=0x76 \
             events/branch-instructions=event=0xc2 events/branch-misses=event=0xc3"
        )
    }

    fn forwards(&self, attr: &Attr) -> Option<(&'static str, u64)> {
        match (attr.precision, attr.pmu, attr.config[0]) {
            (1 | 2, PmuType::HARDWARE, 0) | (1 | 2, PmuType::RAW, 0x76) => Some(("ibs_op", 0)),
            (1 | 2, PmuType::RAW, 0xc1) => Some(("ibs_op", COUNTS_OPERATIONS)),
            _ => None,
        }
    }

    fn init(&self, request: &Request<'_>) -> Result<Accepted, Errno> {
        let attr = request.attr;
        let meaning = match (attr.pmu, attr.config[0]) {
            _ if attr.precision == 3 => return Err(Errno::OPNOTSUPP),
            _ if attr.precision > 0 => return Err(Errno::NOENT),
            (PmuType::HARDWARE, 6 | 9) => return Err(Errno::NOENT),
            (PmuType::HARDWARE, config) => generic(config),
            (PmuType::HW_CACHE, config) if config & 0xff == LAST_LEVEL_CACHE => {
                return Err(Errno::NOENT);
            }
            (PmuType::HW_CACHE, _) => "cache",
            (_, 0x76) => "cycles",
            (_, 0xc1) => "ex_ret_ops",
            (_, 0xc2) => "branch-instructions",
            (_, 0xc3) => "branch-misses",
            (_, 0xc4) => "taken-branches",
            (_, 0x07aa) if self.0 >= 4 => "de_src_op_disp.all",
            (_, 0x1_0000_01a0) if self.0 >= 4 => "de_no_dispatch_per_slot.no_ops_from_frontend",
            (_, 0x1_0000_1ea0) if self.0 >= 4 => "de_no_dispatch_per_slot.backend_stalls",
            _ => "something else",
        };
        self.check_branches(request)?;
        Ok((Some(lowest(6)), meaning))
    }
}

pub struct IbsOp;

impl Driver for IbsOp {
    fn sysfs(&self, version: Version) -> String {
        format!(
            "format/cnt_ctl=config:19 {}",
            if version >= (6, 14) { "format/swfilt=config2:0" } else { "" }
        )
    }

    fn init(&self, request: &Request<'_>) -> Result<Accepted, Errno> {
        let Request { attr, version, .. } = *request;
        let filters_in_software = version >= (6, 14) && attr.config[2] & 1 == 1;
        let levels = A::EXCLUDE_USER | A::EXCLUDE_KERNEL | A::EXCLUDE_HV;
        let mistakes = [
            !request.samples(),
            attr.flags.intersects(A::EXCLUDE_GUEST | A::EXCLUDE_HOST | A::EXCLUDE_IDLE),
            attr.flags.intersects(levels) && !filters_in_software,
            !request.is_host_wide && version < (6, 2),
            matches!(attr.rate, Rate::Period(..144)) && version >= (7, 3),
        ];
        if attr.fields.contains(F::BRANCH_STACK) {
            return Err(Errno::OPNOTSUPP);
        }
        if mistakes.contains(&true) {
            return Err(Errno::INVAL);
        }

        let asks_of_memory =
            attr.fields.intersects(F::ADDR | F::DATA_SRC | F::WEIGHT | F::WEIGHT_STRUCT);
        let meaning = match attr.rate {
            Rate::Period(period) if period % 16 != 0 => "operations at another period",
            _ if asks_of_memory && version < (6, 1) => "operations without their accesses",
            _ => "operations",
        };
        Ok((Some(1), meaning))
    }
}
