//! The choice of events for memory accesses.

use cgperf_kernel::{Host, Pmu};

use super::Planner;
use super::ibs::{IBS_OP, check_tells_of_memory};
use crate::error::{Cause, Error};

/// Stands for whatever this host samples memory accesses with.
pub(super) const MEMORY_ACCESSES: &str = "memory-accesses";
const OF_IBS: &str = "ibs_op/name=memory-accesses/";

pub fn memory_events(host: &Host) -> Result<&'static str, Error> {
    let has_precise = |alias| {
        host.core_pmus()
            .any(|pmu| pmu.aliases.contains_key(alias) && pmu.cap("max_precise") != Some(0))
    };
    if host.pmus.iter().any(Pmu::is_spe) {
        Ok("arm_spe/load_filter=1,store_filter=1,jitter=1,name=memory-accesses/")
    } else if host.pmu(IBS_OP).is_some() {
        check_tells_of_memory(host).map(|()| OF_IBS)
    } else if has_precise("mem-loads") && has_precise("mem-stores") {
        Ok("mem-loads/ldlat=30,name=mem-loads/P,mem-stores:P")
    } else if has_precise("mem-loads") {
        Ok("mem-loads/ldlat=30,name=mem-loads/P")
    } else {
        let message = "this host has none of Arm SPE, Intel PEBS and AMD IBS, which sample memory accesses (most cloud VMs \
                       don't expose them); use `-e minor-faults -d` for data addresses, or a bare-metal host";
        Err(Cause::Precondition.at("spec.events", message))
    }
}

impl Planner<'_> {
    pub(super) fn memory_accesses(&mut self) -> Result<&'static str, Error> {
        let events = memory_events(self.context.host)?;
        if events == OF_IBS {
            self.note("IBS samples every kind of operation; --filter 'mem_op == load || mem_op == store' keeps just the accesses.");
        }
        Ok(events)
    }
}
