//! The bytes that were touched during a session and are still resident, by stack.
//!
//! Some page faults are sampled, and their pages are looked up again and again, so that what has been
//! freed cancels out. The result is a level and no sum: it is worked out afresh at each check.

mod allocators;
mod blame;
mod inspector;
mod pages;
mod watch;

use std::collections::BTreeMap;
use std::sync::Arc;

use cgperf_profile::{Frame, Labels, Profile, Query, RowId, RowKey, Snapshot, Stack, Table};
use cgperf_record::{Address, Pid, Timestamp};
use hashbrown::HashMap;

use super::{Analysis, Context, Delivery, Event, Report, Setup};
use crate::totals::{Place, Row, Totals};
use crate::{Count, GrowthRole, NamedSample, NamedTask};
use blame::{Blame, Doubt, Size, Votes, Zone};
pub use inspector::{AnonymousPage, Inspection, Inspector, MAX_HITS};
use pages::{Page, Pages};
use watch::{Progress, Watch};

/// Beyond these, every other one is dropped.
const MAX_PAGES: usize = 1 << 15;
/// Of the CPU's four watchpoints, one is left for a debugger.
const MAX_WATCHES: usize = 3;
const ENOUGH_VOTES: usize = 256;
/// A watch is placed within so many pages of a heap's end.
const PAGES_AHEAD: u64 = 4;
/// Checks are this far apart, and further for each page and process that there is to look up.
const CHECK_NS: u64 = 250_000_000;
const NS_FOR_A_PAGE: u64 = 200_000;
const NS_FOR_A_PROCESS: u64 = 5_000_000;
/// A hit costs its thread some 10 µs, and holds up the next watch for this long.
const NS_FOR_A_HIT: u64 = 1_000_000;

#[derive(Clone)]
struct Process {
    /// That of one of its samples.
    task: Arc<NamedTask>,
    image: cgperf_process::SpaceId,
    pages: Pages,
    votes: Votes,
}

#[derive(Clone)]
pub struct Growth {
    /// It has no sums, and keeps the stacks and tasks that pages and votes refer to.
    stacks: Profile,
    /// As the last check found it.
    level: Profile,
    notes: Vec<String>,
    /// For growth of a process that has had no sample.
    nobody: Labels,
    processes: HashMap<Pid, Process>,
    /// `None` until the first inspection.
    sizes_at_start: Option<HashMap<Pid, u64>>,
    page_bytes: u64,
    pages: usize,
    /// One in so many samples is kept.
    thinning: u64,
    random: fastrand::Rng,
    /// Pages that were touched since the last inspection, near which a heap may be growing.
    fresh: Vec<(Pid, Address)>,
    watches: Vec<Watch>,
    next_watch: Timestamp,
    next_check: Timestamp,
}

impl Growth {
    pub fn new(&Setup { schema, cgroup, budget }: &Setup<'_>) -> Option<Self> {
        let retained = cgperf_profile::Event {
            name: cgperf_profile::Event::RETAINED.into(),
            is_time: false,
            is_secondary: false,
        };
        schema.is_of_growth().then(|| Self {
            stacks: Profile::new(vec![retained.clone()], budget / 2),
            level: Profile::new(vec![retained], budget / 2),
            notes: Vec::new(),
            nobody: NamedTask::placeholder(Frame::UNATTRIBUTED, cgroup.cloned()).labels,
            processes: HashMap::new(),
            sizes_at_start: None,
            page_bytes: 0,
            pages: 0,
            thinning: 1,
            random: fastrand::Rng::with_seed(0),
            fresh: Vec::new(),
            watches: Vec::new(),
            next_watch: Timestamp(0),
            next_check: Timestamp(0),
        })
    }

    fn row_of(&mut self, named: &NamedSample<'_>) -> RowId {
        let (stack, task) = (named.stack.clone(), named.task.labels.clone());
        self.stacks.row(&RowKey { event: 0, cpu: None, stack, task, detail: Labels::default() })
    }

    fn note_touch(&mut self, named: &NamedSample<'_>, address: Address) {
        if self.page_bytes == 0 || self.random.u64(..self.thinning) != 0 {
            return;
        }
        let (sample, task, toucher) = (named.sample, &named.origin.task, self.row_of(named));
        let start = Address(address.0 - address.0 % self.page_bytes);
        let size = sample.data_page_size.filter(|&size| size > 0).unwrap_or(self.page_bytes);
        let page = Page {
            toucher,
            touched: named.time,
            bytes: size.saturating_mul(sample.period.unwrap_or(1)).saturating_mul(self.thinning),
            physical: sample
                .physical_address
                .filter(|&it| it != 0)
                .map(|it| it - it % self.page_bytes),
            is_confirmed: false,
        };
        let new = || Process {
            task: named.task.clone(),
            image: task.space.id,
            pages: Pages::default(),
            votes: Votes::new(),
        };
        let process = self.processes.entry(task.pid).or_insert_with(new);
        if process.image != task.space.id {
            *process = new();
            self.sizes_at_start.iter_mut().for_each(|sizes| _ = sizes.remove(&task.pid));
        }
        self.pages += usize::from(process.pages.add(start, page));
        self.fresh.push((task.pid, start));
        if self.pages > MAX_PAGES {
            self.processes.values_mut().for_each(|it| it.pages.thin(&mut self.random));
            self.count_pages();
            self.thinning = self.thinning.saturating_mul(2);
        }
    }

    fn count_pages(&mut self) {
        self.pages = self.processes.values().map(|it| it.pages.by_start.len()).sum();
    }

    fn review_watches(&mut self, complete: Timestamp, now: Timestamp, inspector: &dyn Inspector) {
        self.watches.retain_mut(|watch| {
            let Progress::Over(vote) = watch.review(complete, now, inspector) else { return true };
            inspector.unwatch(watch.address);
            if let Some(process) = self.processes.get_mut(&watch.pid) {
                process.votes.entry(Zone::of(watch.address)).or_default().extend(vote);
            }
            false
        });
    }

    /// Ahead of one of the latest faults, if its page has stayed.
    fn place_watch(&mut self, now: Timestamp, inspector: &dyn Inspector) -> Option<()> {
        let &(pid, start) = self.random.choice(&self.fresh)?;
        let process = self.processes.get(&pid)?;
        let toucher = process.pages.by_start.get(&start)?.toucher;
        let frontier = inspector.frontier(pid, start).filter(|&frontier| frontier > start)?;
        let address = Address(frontier.0 + self.random.u64(..PAGES_AHEAD * self.page_bytes));
        let is_needed =
            process.votes.get(&Zone::of(address)).is_none_or(|it| it.len() < ENOUGH_VOTES)
                && self.watches.iter().all(|it| it.address != address);
        if !is_needed || !inspector.watch(address, process.task.cgroup.as_ref()) {
            return None;
        }
        // If the heap got there first, writes have been missed.
        if inspector.frontier(pid, address).is_some_and(|frontier| frontier <= address) {
            self.watches.push(Watch::new(
                pid,
                address,
                toucher,
                now,
                inspector.anonymous_bytes(pid),
            ));
        } else {
            inspector.unwatch(address);
        }
        Some(())
    }

    fn add_to_level(&mut self, task: Labels, stack: Stack, samples: u64, bytes: u64) {
        let row =
            self.level.row(&RowKey { event: 0, cpu: None, stack, task, detail: Labels::default() });
        self.level.add_samples(row, samples);
        self.level.add_value(row, 0, bytes);
    }

    fn show(&mut self, blames: Vec<(Labels, Blame)>) {
        self.level = self.level.emptied();
        let mut doubts = BTreeMap::<Doubt, u64>::new();
        for (of_process, blame) in blames {
            for (row, samples, bytes) in blame.rows {
                let RowKey { stack, task, .. } = self.stacks.key_of(row.index());
                let stack = Stack::new(allocators::from_application(stack.frames()));
                self.add_to_level(task, stack, samples, bytes);
            }
            if blame.unattributed > 0 {
                self.add_to_level(
                    of_process,
                    Stack::placeholder(Frame::UNATTRIBUTED),
                    0,
                    blame.unattributed,
                );
            }
            blame
                .doubts
                .into_iter()
                .for_each(|(doubt, bytes)| *doubts.entry(doubt).or_default() += bytes);
        }
        self.notes = doubts
            .into_iter()
            .filter(|(_, bytes)| *bytes > 0)
            .map(|(doubt, bytes)| doubt.sentence(bytes))
            .collect();
    }

    fn check(&mut self, now: Timestamp, inspector: &dyn Inspector) {
        const HAS_ENDED: &str =
            "Its processes have ended, and this is what they had when last seen.";
        let sizes: HashMap<_, _> =
            inspector.processes().into_iter().filter(|it| it.1 > 0).collect();
        self.processes.retain(|pid, _| sizes.contains_key(pid));
        let at_start = self.sizes_at_start.get_or_insert_with(|| sizes.clone());
        at_start.retain(|pid, _| sizes.contains_key(pid));

        let (mut blames, mut has_stalled) = (Vec::new(), false);
        for (pid, &size) in &sizes {
            let size = Size { at_start: at_start.get(pid).copied().unwrap_or(0), now: size };
            let mut blame =
                Blame { unattributed: size.now.saturating_sub(size.at_start), ..Blame::default() };
            let mut task = &self.nobody;
            if let Some(Process { task: own, pages, votes, .. }) = self.processes.get_mut(pid) {
                has_stalled |= !pages.check(*pid, now, inspector);
                (task, blame) = (&own.labels, blame::blame(pages, votes, size, &self.stacks));
            }
            blames.push((task.clone(), blame));
        }
        if !sizes.is_empty() {
            self.show(blames);
        } else if self.pages > 0 {
            self.notes.push(HAS_ENDED.into());
        }
        self.notes.extend(
            has_stalled.then(|| "Reading some process has stalled, so its figures are old.".into()),
        );

        self.count_pages();
        if self.pages < MAX_PAGES / 4 {
            self.thinning = self.thinning.div_ceil(2);
        }
        let rest =
            CHECK_NS + NS_FOR_A_PAGE * self.pages as u64 + NS_FOR_A_PROCESS * sizes.len() as u64;
        self.next_check = Timestamp(now.0 + rest);
    }
}

impl Analysis for Growth {
    fn event(&mut self, event: &Event<'_>, _: &mut Vec<Count>, _: &mut Context<'_>) {
        match *event {
            Event::Inspection(Inspection { inspector, complete, now, is_read }) => {
                self.page_bytes = inspector.page_bytes();
                self.review_watches(complete, now, inspector);
                let wanted = if now >= self.next_watch { MAX_WATCHES } else { 0 };
                for _ in self.watches.len()..wanted {
                    self.place_watch(now, inspector);
                }
                self.fresh.clear();
                if is_read || now >= self.next_check {
                    self.check(now, inspector);
                }
            }
            // The last write may be among those that are missing.
            Event::RoundEnds { has_lost_records: true } | Event::Closed { .. } => {
                self.watches.iter_mut().for_each(Watch::spoil);
            }
            _ => {}
        }
    }

    fn sample(
        &mut self,
        named: &NamedSample<'_>,
        _: Option<Row>,
        context: &mut Context<'_>,
    ) -> Delivery {
        // The session's own rows only count.
        let (event, stack) = (named.event, &Stack::new(&[]));
        let row = context.totals.row(Place {
            event,
            task: named.task,
            stack,
            cpu: None,
            detail: Labels::default(),
        });
        context.totals.add(row, 1, [Count { event, value: named.sample.period.unwrap_or(1) }]);
        match (named.layout.growth, named.sample.address) {
            (Some(GrowthRole::Touches), Some(address)) => self.note_touch(named, address),
            (Some(GrowthRole::Writes), Some(address)) => {
                let writer = self.row_of(named);
                self.next_watch = Timestamp(self.next_watch.max(named.time).0 + NS_FOR_A_HIT);
                for watch in self.watches.iter_mut().filter(|it| it.address == address) {
                    watch.note_write(named.origin.task.pid, writer);
                }
            }
            _ => {}
        }
        Delivery::Now
    }
}

impl Report for Growth {
    fn answer(&self, _: &Totals, query: &Query, _: Option<&mut Snapshot>) -> Option<Table> {
        Some(self.level.query(query, &Snapshot::default()))
    }

    fn notes(&self) -> &[String] {
        &self.notes
    }

    fn profiles(&mut self) -> Vec<&mut Profile> {
        vec![&mut self.stacks, &mut self.level]
    }

    fn bytes(&self) -> usize {
        let votes: usize = self
            .processes
            .values()
            .flat_map(|it| it.votes.values())
            .map(|it| size_of_val(&it[..]))
            .sum();
        let freed: usize = self.processes.values().map(|it| it.pages.freed.allocation_size()).sum();
        let pages = 2 * self.pages * size_of::<Page>();
        self.stacks.bytes() + self.level.bytes() + pages + freed + votes
    }
}
