//! The slow half of the pipeline: names what collectors gathered, sums it, and passes each sample
//! on to whoever wants to see it.

mod branches;
mod carries;
mod detail;
mod held;
mod intake;
mod ledger;
mod memory;
mod off_cpu;
mod resolver;

use std::sync::Arc;

use cgperf_filter::Credentials;
use cgperf_kernel::cgroup::CgroupPath;
use cgperf_profile::{Key, Labels, Query, Remarked, Remarks, Snapshot, Stack, Table, Value};
use cgperf_record::{RawRecord, Sample, Timestamp};

use branches::BranchSums;
use carries::{Carries, Carry, UNATTRIBUTED};
use detail::DetailKeys;
pub use detail::{field_value, flag_for, is_reserved};
pub use intake::Intake;
use ledger::Ledger;
pub use ledger::{CgroupSums, CgroupTotals, LATENCY_BUCKETS};
pub use resolver::{DataPlace, ImageId, NamedTask, Resolver};

use crate::collect::batch::Tally;
use crate::config::Limits;
use crate::schema::{EventLayout, Schema};

const MAX_CACHED_DETAILS: usize = 1 << 14;

/// One sample with all that has been worked out about it.
pub struct NamedSample<'a> {
    pub raw: RawRecord<'a>,
    pub sample: &'a Sample<'a>,
    pub time: Timestamp,
    pub layout: &'a EventLayout,
    pub event: usize,
    pub task: &'a Arc<NamedTask>,
    pub credentials: Option<Credentials>,
    pub image: ImageId,
    pub stack: &'a Stack,
    /// What each member of its group counted since the thread's previous sample, if that is known.
    pub counters: &'a [(usize, u64)],
    pub data: DataPlace,
}

/// Sees samples in time order.
pub trait Sink {
    fn is_open(&self) -> bool;
    fn sample(&mut self, named: &NamedSample<'_>, resolver: &mut Resolver);
    /// Samples were kept that it will never be shown.
    fn missed(&mut self, samples: u64);
}

/// What a session has summed. It outlives the [`Intake`] that fills it.
pub struct Aggregator {
    schema: Arc<Schema>,
    /// The session's own, for counts that belong to no one thread.
    cgroup: Option<CgroupPath>,
    ledger: Ledger,
    branches: Option<BranchSums>,
    carries: Carries,
    details: Vec<DetailKeys>,
    pub tally: Tally,
    /// The truncated stacks and the hints of all of its samples.
    pub remarks: Remarks,
    /// For each event, what threads outside the cgroup counted.
    pub foreign_counts: Vec<u64>,
    /// Samples whose fields or branches there was no room to look at.
    unseen: u64,
    budget: usize,
}

impl Aggregator {
    pub fn new(schema: &Arc<Schema>, cgroup: Option<CgroupPath>, limits: &Limits) -> Self {
        let has_branches = schema.samplers().any(EventLayout::records_branches);
        let budget = limits.session_memory.0 as usize / if has_branches { 3 } else { 1 };
        // One session may have two fifths of the host's series.
        let slots =
            limits.metric_cgroups.min(limits.metric_series * 2 / 5 / (1 + schema.events.len()));
        let mut ledger = Ledger::new(schema, budget, slots);
        // So that its series exist before anything happens.
        if let Some(path) = &cgroup {
            ledger.cgroup_slot(path);
        }
        Self {
            ledger,
            branches: has_branches.then(|| BranchSums::new(schema, budget)),
            carries: Carries::new(schema.events.len()),
            details: schema.layouts.iter().map(|layout| DetailKeys::new(schema, layout)).collect(),
            tally: Tally::default(),
            remarks: Remarks::default(),
            foreign_counts: vec![0; schema.events.len()],
            unseen: 0,
            budget,
            schema: schema.clone(),
            cgroup,
        }
    }

    /// Forgets every row, and keeps the totals. Snapshots mean nothing afterwards.
    pub fn forget_rows(&mut self) {
        self.unseen += self.ledger.profile.folded_samples();
        let empty = Ledger::new(&self.schema, self.budget, 0);
        (self.ledger.profile, self.ledger.latencies) = (empty.profile, empty.latencies);
        self.branches = self.branches.take().map(|_| BranchSums::new(&self.schema, self.budget));
    }

    pub fn profile(&mut self) -> &mut cgperf_profile::Profile {
        &mut self.ledger.profile
    }

    /// For the same events at another rate, or on other CPUs.
    pub fn set_schema(&mut self, schema: &Schema) {
        self.schema = Arc::new(schema.clone());
    }

    pub fn samples(&self) -> u64 {
        self.ledger.total.samples
    }

    fn remark(&mut self, task: &NamedTask, stack: &Stack, samples: u64) {
        let row = Remarked { task: &task.labels, stack, samples, values: &[] };
        self.remarks.add(&row, std::iter::empty(), true);
    }

    pub fn folded(&self) -> u64 {
        (self.ledger.profile.folded_samples() + self.unseen).min(self.samples())
    }

    /// The sum of an event over all rows.
    pub fn sum(&self, event: usize) -> u64 {
        self.ledger.total.values[event]
    }

    pub fn cgroup_totals(&self) -> Arc<CgroupTotals> {
        self.ledger.cgroups.clone()
    }

    pub fn forget_cgroups(&mut self, exists: impl Fn(&CgroupPath) -> bool) {
        self.ledger.forget_cgroups(exists);
    }

    /// For a counting session.
    pub fn add_counts(&mut self, cgroup: &CgroupPath, counts: impl IntoIterator<Item = u64>) {
        let task = Arc::new(NamedTask::placeholder("", Some(cgroup.clone())));
        Carry { task, values: counts.into_iter().collect() }
            .book(&mut self.ledger, &Stack::new(&[]));
    }

    /// What readings have told of an event, whether or not a sample has carried it.
    fn known(&self, event: usize) -> u64 {
        self.carries
            .waiting()
            .fold(self.sum(event), |sum, carry| sum.wrapping_add(carry.values[event]))
    }

    /// The part of a group member's count that no sample carries. `counted` is the kernel's total.
    pub fn unattributed(&self, event: usize, counted: Option<u64>) -> u64 {
        self.known(event).max(counted.unwrap_or(0)).saturating_sub(self.carries.claimed[event])
    }

    /// What the kernel counted and no reading has told of.
    fn remainder(&self, counted: &[Option<u64>]) -> Carry {
        let of = |(event, counted): (usize, &Option<u64>)| {
            counted
                .filter(|_| self.schema.is_read(event))
                .map_or(0, |counted| counted.saturating_sub(self.known(event)))
        };
        let task = Arc::new(NamedTask::placeholder(UNATTRIBUTED, self.cgroup.clone()));
        Carry { task, values: counted.iter().enumerate().map(of).collect() }
    }

    /// No sample is to come, so the rows are made to add up to the kernel's totals.
    pub fn settle(&mut self, counted: &[Option<u64>]) {
        self.carries.abandon(&mut self.ledger, |_| true);
        self.remainder(counted).book(&mut self.ledger, &self.carries.unattributed);
    }

    pub fn keys(&self) -> Vec<Key> {
        if self.schema.counting {
            return vec![Key::CGROUP, Key::EVENT];
        }
        let mut keys = vec![
            Key::FUNCTION,
            Key::LINE,
            Key::INSTRUCTION,
            Key::DSO,
            Key::STACK,
            Key::PID,
            Key::TID,
            Key::COMM,
            Key::CPU,
            Key::CGROUP,
            Key::EVENT,
        ];
        keys.extend(self.branches.as_ref().map(|_| Key::BRANCH));
        keys.extend(
            self.schema.samplers().any(EventLayout::records_every_branch).then_some(Key::BLOCK),
        );
        let of_spe = [Key::SPE_OPERATION, Key::SPE_EVENT]
            .into_iter()
            .filter(|_| self.schema.samplers().any(EventLayout::is_spe));
        let all = of_spe.chain(keys).chain(self.details.iter().flat_map(DetailKeys::all));
        all.collect::<indexmap::IndexSet<_>>().into_iter().collect()
    }

    /// `since` is that of an earlier call with the same keys, and is brought up to date.
    pub fn query(&self, query: &Query, since: Option<&mut Snapshot>) -> Table {
        let keys = &query.keys;
        let branches =
            self.branches.as_ref().and_then(|sums| Some((sums, sums.profile_for(keys)?)));
        let profile = branches.map_or(&self.ledger.profile, |(_, profile)| profile);
        // What describes a row cannot be added up from interval to interval.
        let is_whole = since.is_none() && query.selects.is_none();
        let of_lines = memory::cache_line_keys(keys).filter(|_| is_whole);
        let before =
            since.map(|since| std::mem::replace(since, profile.snapshot())).unwrap_or_default();
        let asked = Query {
            keys: of_lines.as_deref().unwrap_or(keys).to_vec(),
            callers: query.callers && branches.is_none(),
            ..query.clone()
        };
        let mut table = profile.query(&asked, &before);
        table.remarks.is_exact = self.schema.is_exact(query.has_code());
        table.ratios.extend(self.ledger.average_latency());
        match (branches, &self.ledger.latencies) {
            (Some((sums, _)), _) => sums.finish(&mut table),
            _ if of_lines.is_some() => memory::describe_cache_lines(profile, &mut table),
            (_, Some(latencies)) if is_whole => latencies.describe(&mut table),
            _ => {}
        }
        table
    }

    /// The sums as they would be if the session ended now.
    pub fn query_as_if_settled(
        &mut self,
        query: &Query,
        since: Option<&mut Snapshot>,
        counted: &[Option<u64>],
    ) -> Table {
        let open: Vec<_> =
            self.carries.waiting().cloned().chain([self.remainder(counted)]).collect();
        open.iter().for_each(|carry| carry.book(&mut self.ledger, &self.carries.unattributed));
        let table = self.query(query, since);
        open.iter()
            .for_each(|carry| carry.negated().book(&mut self.ledger, &self.carries.unattributed));
        table
    }

    fn other_detail(&self, layout: u32) -> Labels {
        self.details[layout as usize].unseen.clone()
    }

    fn other_task() -> (NamedTask, Stack) {
        let mut task = NamedTask::placeholder(Value::OTHER, None);
        task.labels = [Key::PID, Key::TID, Key::COMM, Key::CGROUP]
            .map(|key| (key, Value::OTHER.into()))
            .into_iter()
            .collect();
        (task, Stack::placeholder(Value::OTHER))
    }
}
