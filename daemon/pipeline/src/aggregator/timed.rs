//! One timed sample's way through the worker: unwound, named, summed, and shown to all who ask.

use cgperf_profile::{Labels, Stack};
use cgperf_record::{Address, RawRecord, Sample, SampleFields};
use hashbrown::HashMap;

use super::tell;
use crate::analysis::{Context, Delivery, Event, GroupRead, ReadCause};
use crate::backlog::{ChainKey, Named, StackProgress};
use crate::detail::words_of;
use crate::gather::{BatchTask, TimedKind, TimedSample, slice};
use crate::held::{Held, TimedRef};
use crate::resolver::{Copied, Unwound};
use crate::totals::{Place, Row};
use crate::{
    Count, DataPlace, EventLayout, ImageId, NamedSample, Resolver, Schema, Sink, Sums, field_value,
};

/// What the timed samples of one window of one round share.
pub struct Pass<'a> {
    schema: &'a Schema,
    pub sums: &'a mut Sums,
    pub resolver: &'a mut Resolver,
    sink: &'a mut dyn Sink,
    counters: Vec<Count>,
    stacks: HashMap<ChainKey, Stack>,
    /// The present sample's record, with its chain in place of its stack copy.
    rewritten: Vec<u8>,
}

fn detail_of(named: &NamedSample<'_>, layout: u32, sums: &mut Sums) -> Labels {
    let formats = sums.schema.events[named.event].tracepoint.iter();
    let fields = formats.flat_map(|format| &format.fields);
    let payload = fields.map(|field| field.read(named.sample.raw?).map(field_value));
    sums.details[layout as usize].labels(named.sample, payload)
}

fn find_row(named: &NamedSample<'_>, layout: u32, sums: &mut Sums) -> Row {
    let detail = detail_of(named, layout, sums);
    sums.totals.row(Place {
        event: named.event,
        task: named.task,
        stack: named.stack,
        cpu: named.sample.cpu,
        detail,
    })
}

impl<'a> Pass<'a> {
    pub fn new(
        schema: &'a Schema,
        sums: &'a mut Sums,
        resolver: &'a mut Resolver,
        sink: &'a mut dyn Sink,
    ) -> Self {
        Self {
            schema,
            sums,
            resolver,
            sink,
            counters: Vec::new(),
            stacks: HashMap::new(),
            rewritten: Vec::new(),
        }
    }

    pub fn add(&mut self, held: &mut Held, turn: TimedRef, progress: StackProgress) {
        self.sums.totals.set_time(turn.time);
        if let StackProgress::Placed(row, count) = progress {
            return self.sums.totals.add(row, 1, [count]);
        }
        let timed = held.batch.timed[turn.index as usize].clone();
        self.counters.clear();
        let cause = match timed.kind {
            TimedKind::Scheduler(tid, event) => {
                return self.tell(&Event::Scheduler { tid, event, time: timed.time });
            }
            TimedKind::Sample { .. } => ReadCause::Sample,
            TimedKind::Rejected => ReadCause::RejectedSample,
            TimedKind::Reading => ReadCause::NoSample,
        };
        let image = held.name_task(timed.task, timed.time, self.resolver);
        let layout = &self.schema.layouts[timed.layout as usize];
        if layout.reads_group()
            && let Some(task) = held.task(timed.task)
        {
            self.tell(&Event::GroupRead(GroupRead {
                cause,
                layout,
                origin: &held.batch.tasks[timed.task as usize],
                task,
                deltas: slice(&held.batch.deltas, &timed.deltas),
                after_loss: timed.after_loss,
            }));
        }
        if let TimedKind::Sample { row } = timed.kind {
            self.add_sample(held, &timed, row, image, progress);
        }
    }

    fn tell(&mut self, event: &Event<'_>) {
        tell(event, &mut self.counters, self.sums, self.resolver, self.sink);
    }

    fn name(
        &mut self,
        unwound: &Unwound,
        copied: &Copied<'_>,
        origin: &BatchTask,
        layout: &EventLayout,
    ) -> Named {
        let chain = self.resolver.chain_of(unwound, copied, layout.attr.user_stack_bytes);
        let key = ChainKey::of(&chain, copied, origin, layout);
        let name =
            |key: &ChainKey| self.resolver.stack(key.image, key.leaf, &key.chain, copied.time);
        Named { chain, stack: self.stacks.entry(key).or_insert_with_key(name).clone() }
    }

    /// `None` for a record that does not parse, which the collector would not have passed on.
    fn add_sample(
        &mut self,
        held: &mut Held,
        timed: &TimedSample,
        batch_row: u32,
        image: ImageId,
        progress: StackProgress,
    ) -> Option<()> {
        let TimedSample { time, .. } = *timed;
        let layout = &self.schema.layouts[timed.layout as usize];
        let has_copy = timed.has_copy(layout);
        if !has_copy {
            held.name_row(batch_row, layout, self.resolver);
        }
        let origin = &held.batch.tasks[timed.task as usize];
        let (mut raw, _) = RawRecord::split(slice(&held.batch.bytes, &timed.record)).ok()?;
        let mut sample = Sample::parse(raw, &layout.attr).ok()?;

        let (mut own_stack, mut own_chain) = (None, None);
        let discarded = layout.unwinding.unwrap_or_default();
        if has_copy {
            let copied = Copied { image, time, sample, companion: held.batch.companion_of(timed) };
            let Named { chain, stack } = match progress {
                StackProgress::Named(named) => named,
                StackProgress::Unwound(unwound) => self.name(&unwound, &copied, origin, layout),
                _ => {
                    let unwound = self.resolver.unwind(&copied);
                    self.name(&unwound, &copied, origin, layout)
                }
            };
            if let Some(addresses) = chain.uncopied {
                self.resolver.bring_in_stack(image, addresses);
            }
            own_chain = (self.sink.is_open() || layout.off_cpu.is_some()).then_some(chain.bytes);
            own_stack = Some(Resolver::mark_if_scanned(stack, copied.companion.as_ref()));
        } else if layout.has_companions && self.sink.is_open() {
            // A recording takes all of an event's chains to be checked, or none.
            let chain = sample.call_chain.unwrap_or_default().0.as_bytes();
            own_chain = self.resolver.check(image, chain, layout, time);
        }
        if let Some(chain) =
            own_chain.filter(|_| !layout.kept_fields().contains(SampleFields::STACK_USER))
        {
            self.rewritten.clear();
            sample.write_unwound(raw, &chain, discarded, &mut self.rewritten);
            raw = RawRecord::split(&self.rewritten).ok()?.0;
            sample = Sample::parse(raw, &layout.kept_attr()).ok()?;
        }
        let data = match sample.address.filter(|_| layout.has_accesses()) {
            None | Some(Address(0)) => DataPlace::default(),
            Some(address) => self.resolver.data(image, origin.task.tid, address, time),
        };
        let named = NamedSample {
            raw,
            sample: &sample,
            time,
            layout,
            event: layout.event?,
            task: held.task(timed.task)?,
            origin,
            image,
            stack: own_stack.as_ref().or(held.stack(batch_row))?,
            counters: &self.counters,
            data,
            holder: None,
        };

        // Finding a row is slow, so it is remembered where the batch's row and a few words decide it.
        let is_plain = own_stack.is_none() && !layout.has_detail();
        let is_told_by_words = own_stack.is_none()
            && !is_plain
            && self.sums.details[timed.layout as usize].is_told_by_words();
        let words = is_told_by_words.then(|| (batch_row, words_of(&sample)));
        let plain = held.rows[batch_row as usize].filter(|_| is_plain);
        let known = plain.or_else(|| held.detailed_rows.get(&words?).copied());
        let is_summed_by_worker = has_copy || layout.is_summed_singly();
        let row = (is_summed_by_worker && !layout.is_summed_by_analysis())
            .then(|| known.unwrap_or_else(|| find_row(&named, timed.layout, self.sums)));
        if let Some(row) = row {
            self.sums.totals.add(row, 1, named.values());
        }
        if is_summed_by_worker {
            self.sums.remark(named.task, named.stack, 1);
        }

        let mut context = Context {
            schema: self.schema,
            totals: &mut self.sums.totals,
            resolver: self.resolver,
            sink: self.sink,
        };
        let mut is_withheld = false;
        for analysis in &mut self.sums.analyses {
            is_withheld |= analysis.sample(&named, row, &mut context) == Delivery::Later;
        }
        if !is_withheld && self.sink.is_open() {
            self.sink.sample(&named, self.resolver);
        }

        if let (Some(row), None, false) = (row, known, has_copy) {
            held.rows[batch_row as usize] = is_plain.then_some(row);
            held.detailed_rows.extend(words.map(|words| (words, row)));
        }
        Some(())
    }
}
