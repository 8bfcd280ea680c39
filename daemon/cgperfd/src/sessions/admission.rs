//! The limits that hold for all sessions together.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytesize::ByteSize;
use cgperf_proto::Attach;

use super::Registry;
use crate::error::{Cause, Error};
use crate::plan::{Load, Plan};

/// What a source takes from the host, however many sessions share it.
#[derive(Clone, Copy)]
pub struct Footprint {
    /// Tells it from other sources.
    pub source: usize,
    pub locked_bytes: u64,
    descriptors: u64,
    sample_rate: u64,
}

impl Footprint {
    pub fn of(plan: &Plan, source: usize) -> Self {
        Self {
            source,
            locked_bytes: plan.cost.locked_bytes,
            descriptors: plan.cost.descriptors,
            sample_rate: plan.sample_rate(),
        }
    }
}

impl Registry {
    fn total(&self, of: fn(&Footprint) -> u64) -> u64 {
        let footprints = self.all().into_iter().filter_map(|session| session.published().footprint);
        footprints.map(|it| (it.source, of(&it))).collect::<BTreeMap<_, _>>().values().sum()
    }

    pub fn locked_bytes(&self) -> u64 {
        self.total(|it| it.locked_bytes)
    }

    pub fn aggregate_bytes(&self) -> usize {
        self.all().iter().map(|session| session.published().aggregate_bytes).sum()
    }

    pub(super) fn load(&self) -> Load {
        let published = self.all().into_iter().map(|session| session.published());
        let own_events =
            published.filter(|it| it.is_running() && it.session.attach() == Attach::Cgroup);
        Load { cgroup_sessions: own_events.count(), locked_bytes: self.locked_bytes() }
    }

    pub(super) fn check_aggregate_memory(&self) -> Result<(), Error> {
        let most = self.config().limits.aggregate_memory;
        let message = || {
            format!(
                "the sessions' sums take all of limits.aggregate_memory, which is {most}; remove one with `perfctl rm`, or raise the limit"
            )
        };
        (self.aggregate_bytes() < most.0 as usize)
            .then_some(())
            .ok_or_else(|| Cause::Limit.at("", message()))
    }

    pub(super) fn admit(
        &self,
        machinery: &super::open::Machinery,
        plan: &Plan,
    ) -> Result<(), Error> {
        self.check_aggregate_memory()?;
        self.refuse_rival_spe(machinery, &plan.event_set)?;
        if machinery.has_source_for(plan) {
            return Ok(());
        }
        let (limits, new) = (&self.config().limits, Footprint::of(plan, 0));
        let check = |key: &str, most: u64, of: fn(&Footprint) -> u64, show: fn(u64) -> String| {
            let (needed, taken) = (of(&new), self.total(of));
            (needed == 0 || needed.saturating_add(taken) <= most).then_some(()).ok_or_else(|| {
                let [needed, taken, most] = [needed, taken, most].map(show);
                Cause::Limit.at("", format!("the session needs {needed}, others have {taken}, and limits.{key} is {most}; ask for less, stop a session, or raise the limit"))
            })
        };
        check(
            "sample_rate",
            limits.sample_rate as u64,
            |it| it.sample_rate,
            |rate| format!("{rate} samples a second"),
        )?;
        check(
            "locked_memory",
            limits.locked_memory.0,
            |it| it.locked_bytes,
            |bytes| ByteSize(bytes).to_string(),
        )?;
        check(
            "descriptors",
            limits.descriptors as u64,
            |it| it.descriptors,
            |count| format!("{count} descriptors"),
        )
    }

    /// The stream counts for as long as this is held.
    pub fn admit_stream(&self) -> Result<Arc<()>, Error> {
        let (slot, most) = (self.streams.clone(), self.config().limits.streams);
        let message =
            || format!("the daemon has {most} streams; close one, or raise limits.streams");
        (Arc::strong_count(&slot) <= most + 1)
            .then_some(slot)
            .ok_or_else(|| Cause::Limit.at("", message()))
    }
}
