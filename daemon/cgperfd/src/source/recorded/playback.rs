//! A file's records as a source for the pipeline that live rings feed.
//!
//! A file has its rings one after another in rounds, so a mapping can come a round later than
//! the sample that needs it. Samples therefore wait for one window of records.

use std::sync::Arc;

use cgperf_pipeline::gather::{BoundFilter, RingState, Router, SessionInput};
use cgperf_pipeline::{Aggregator, EventLayout, OneThread, Resolver, Schema, Sink, Sums};
use cgperf_process::Processes;
use cgperf_profile::Counter;
use cgperf_record::perf_data::{Header, TraceChunk};
use cgperf_record::{
    Address, BuildId, EventId, FileOffset, Privilege, RawRecord, Record, RecordKind, Sample,
    Timestamp,
};
use hashbrown::HashMap;

use super::traces::RecordedTraces;
use crate::budget::Share;
use crate::loader::{KERNEL_PATH, Lookup, RecordedFiles};

const WINDOW_BYTES: usize = 1 << 20;
/// For a file without rounds.
const MAX_WINDOW_BYTES: usize = 8 << 20;
const MAX_KERNEL_MAPS: usize = 4096;
/// perf's mark on a count of samples that its BPF filter rejected.
const MISC_REJECTED_BY_FILTER: u16 = 1 << 15;

#[derive(Default)]
struct Window {
    records: Vec<u8>,
    /// The layout of each.
    layouts: Vec<Option<u32>>,
    bytes: usize,
    earliest: Option<Timestamp>,
    latest: Timestamp,
}

/// Where the kernel's text or a module was.
#[derive(Clone, Debug)]
pub struct KernelMap {
    pub start: Address,
    pub length: u64,
    /// For the text, the address of the symbol that ends its path.
    pub reference: FileOffset,
    pub path: Vec<u8>,
    pub build_id: Option<BuildId>,
}

/// What is left of a file once it has been played.
pub struct Played {
    pub kernel: Vec<KernelMap>,
    /// It has hardware traces other than SPE, which were passed over.
    pub has_traces: bool,
    /// What perf read from its events at the end, which repeats what LOST records said.
    pub final_lost: u64,
}

/// Where a playback's samples go.
pub struct Destination<'a> {
    pub sums: &'a mut Sums,
    /// That of the sums.
    pub memory: &'a mut Share,
    pub sink: &'a mut dyn Sink,
}

struct SidebandRecord {
    time: Timestamp,
    layout: u32,
    bytes: Vec<u8>,
}

pub struct Playback<'a> {
    to: Destination<'a>,
    played: Played,
    header: Arc<Header>,
    schema: Arc<Schema>,
    layouts: LayoutIndex,
    files: Arc<RecordedFiles>,
    processes: Processes,
    router: Router,
    input: Arc<SessionInput>,
    ring_state: RingState,
    traces: RecordedTraces,
    aggregator: Aggregator,
    /// The older, and the one that is being filled.
    windows: [Window; 2],
    sideband: Vec<SidebandRecord>,
    last_time: Timestamp,
    done_before: Timestamp,
}

/// Which of a file's events wrote a record.
pub struct LayoutIndex(HashMap<EventId, u32>);

impl LayoutIndex {
    pub fn new(header: &Header) -> Self {
        Self(
            header
                .events
                .iter()
                .zip(0..)
                .flat_map(|(event, index)| event.ids.iter().map(move |id| (*id, index)))
                .collect(),
        )
    }

    /// perf gives the records that it makes up an id of 0, and the layout of the first event.
    pub fn of(&self, raw: RawRecord<'_>, header: &Header) -> Option<u32> {
        match header.id_of(raw).filter(|_| header.events.len() > 1) {
            None | Some(EventId(0)) => Some(0),
            Some(id) => self.0.get(&id).copied().or((raw.kind != RecordKind::SAMPLE).then_some(0)),
        }
    }
}

impl<'a> Playback<'a> {
    pub fn new(
        header: &Arc<Header>,
        files: &Arc<RecordedFiles>,
        lookup: Arc<Lookup>,
        filter: Option<BoundFilter>,
        to: Destination<'a>,
    ) -> Self {
        let schema = to.sums.schema.clone();
        let processes = Processes::default();
        // A window bounds the batch, so it needs no limit of its own, and drops nothing.
        let input = Arc::new(SessionInput {
            filter,
            wants_each_sample: true.into(),
            ..SessionInput::all(u32::MAX as usize)
        });
        let mut router = Router::new(schema.clone(), processes.clone());
        router.join(input.clone());
        Self {
            to,
            played: Played { kernel: Vec::new(), has_traces: false, final_lost: 0 },
            header: header.clone(),
            layouts: LayoutIndex::new(header),
            files: files.clone(),
            aggregator: Aggregator::new(
                Resolver::new(lookup, processes.clone(), &schema),
                Box::new(OneThread),
            ),
            schema,
            processes,
            router,
            input,
            ring_state: RingState::default(),
            traces: RecordedTraces::default(),
            windows: Default::default(),
            sideband: Vec::new(),
            last_time: Timestamp(0),
            done_before: Timestamp(0),
        }
    }

    pub fn record(&mut self, raw: RawRecord<'_>) {
        use RecordKind as K;
        let layout = self.layouts.of(raw, &self.header);
        match raw.kind {
            K::SAMPLE => {
                let attr = layout.map(|layout| &self.schema.layouts[layout as usize].attr);
                self.last_time =
                    attr.and_then(|attr| Sample::time_of(raw, attr)).unwrap_or(self.last_time);
                if let Some(origin) = &self.files.from_this_host {
                    origin.began.get_or_init(|| self.last_time);
                }
                let window = &mut self.windows[1];
                window.earliest =
                    Some(window.earliest.map_or(self.last_time, |time| time.min(self.last_time)));
                window.latest = window.latest.max(self.last_time);
                self.queue(raw, layout);
            }
            K::LOST | K::THROTTLE => self.queue(raw, layout),
            K::MMAP
            | K::MMAP2
            | K::COMM
            | K::FORK
            | K::EXIT
            | K::CGROUP
            | K::KSYMBOL
            | K::LOST_SAMPLES => self.notice(raw, layout.unwrap_or(0)),
            K::AUX | K::ITRACE_START | K::SWITCH | K::SWITCH_CPU_WIDE if self.has_spe() => {
                self.notice(raw, layout.unwrap_or(0))
            }
            K::AUXTRACE => self.played.has_traces = !self.has_spe(),
            _ => {}
        }
        self.advance_beyond(if raw.kind == K::FINISHED_ROUND {
            WINDOW_BYTES
        } else {
            MAX_WINDOW_BYTES
        });
    }

    pub fn has_spe(&self) -> bool {
        !self.header.traces.spe_pmus.is_empty()
            && self.schema.layouts.last().is_some_and(EventLayout::is_spe)
    }

    pub fn trace(&mut self, chunk: TraceChunk, bytes: &[u8]) {
        let window = &mut self.windows[1];
        let now = if self.header.traces.clock.is_some() {
            Timestamp(0)
        } else {
            window.latest.max(self.last_time)
        };
        let Some((records, time)) = self.traces.decode(chunk, bytes, &self.header.traces, now)
        else {
            return self.router.count(Counter::Malformed, 1);
        };
        window.latest = window.latest.max(time);
        window.bytes += records * size_of::<cgperf_record::spe::SpeRecord>();
        // The rounds that went before hold what its records need.
        self.advance_beyond(WINDOW_BYTES);
    }

    fn advance_beyond(&mut self, bytes: usize) {
        if self.windows[1].bytes >= bytes {
            self.advance();
        }
    }

    fn queue(&mut self, raw: RawRecord<'_>, layout: Option<u32>) {
        let window = &mut self.windows[1];
        window.records.extend_from_slice(raw.bytes());
        window.layouts.push(layout);
        window.bytes += raw.bytes().len();
    }

    fn notice(&mut self, raw: RawRecord<'_>, layout: u32) {
        let Ok((record, trailer)) = Record::parse(raw, &self.schema.layouts[layout as usize].attr)
        else {
            return self.router.count(Counter::Malformed, 1);
        };
        match record {
            Record::LostSamples { count } if raw.misc & MISC_REJECTED_BY_FILTER != 0 => {
                self.router.count(Counter::Filtered, count)
            }
            Record::LostSamples { count } if trailer.time == Some(Timestamp(0)) => {
                self.played.final_lost = self.played.final_lost.saturating_add(count)
            }
            Record::LostSamples { .. } => self.queue(raw, Some(layout)),
            Record::Aux { .. } | Record::SwitchIn | Record::SwitchOut { .. } => {
                self.traces.notice(record, trailer, &self.header.traces);
            }
            Record::Mapping(mapping)
                if raw.privilege() == Privilege::Kernel
                    && self.played.kernel.len() < MAX_KERNEL_MAPS =>
            {
                self.files.add_kernel_mapping(&mapping);
                let is_text = mapping.path.starts_with(KERNEL_PATH.as_bytes());
                let listed = self
                    .header
                    .build_ids
                    .iter()
                    .find(|(path, _)| is_text && path == KERNEL_PATH.as_bytes());
                let build_id =
                    mapping.build_id.map(BuildId::new).or(listed.map(|(_, id)| id.clone()));
                self.played.kernel.push(KernelMap {
                    start: mapping.start,
                    length: mapping.length,
                    reference: mapping.offset,
                    path: mapping.path.to_vec(),
                    build_id,
                });
            }
            _ => {
                let time = trailer.time.unwrap_or(self.last_time);
                let window = &mut self.windows[1];
                window.latest = window.latest.max(time);
                window.bytes += raw.bytes().len();
                self.sideband.push(SidebandRecord { time, layout, bytes: raw.bytes().to_vec() });
            }
        }
    }

    fn apply_sideband(&mut self, until: Timestamp) {
        self.sideband.sort_by_key(|record| record.time);
        let ready = self.sideband.partition_point(|record| record.time <= until);
        let mut table = self.processes.table();
        for SidebandRecord { time, layout, bytes } in self.sideband.drain(..ready) {
            let attr = &self.schema.layouts[layout as usize].attr;
            if let Ok((record, _)) =
                RawRecord::split(&bytes).and_then(|(raw, _)| Record::parse(raw, attr))
            {
                table.apply(&record, time);
            }
        }
    }

    /// Plays the older window, now that the newer one is whole.
    fn advance(&mut self) {
        self.windows.swap(0, 1);
        let mut window = std::mem::take(&mut self.windows[1]);
        self.apply_sideband(window.latest);
        let counters = self.traces.play(&self.processes.table(), &mut window.records);
        self.router.count_all(counters);
        self.router.begin_drain();
        let mut rest = &window.records[..];
        for layout in window
            .layouts
            .iter()
            .copied()
            .chain(std::iter::repeat(Some(self.schema.layouts.len() as u32 - 1)))
        {
            let Ok((raw, after)) = RawRecord::split(rest) else { break };
            self.router.record(raw, layout, &mut self.ring_state);
            rest = after;
        }
        self.router.end_drain();
        let batch = self.router.take(&self.input, self.aggregator.spare_batch());
        let horizon = self.windows[0]
            .earliest
            .into_iter()
            .chain(self.traces.earliest())
            .min()
            .map_or(Timestamp::MAX, |next| next.min(window.latest));
        let Destination { sums, memory, sink } = &mut self.to;
        sums.limit_growth(memory.room());
        self.aggregator.begin_round(vec![batch], horizon, sums, *sink);
        self.aggregator.advance(Timestamp::MAX, horizon, sums, *sink);
        self.aggregator.end_round(sums, *sink);
        memory.set(sums.bytes());
        // No later sample is older than this window's oldest.
        if let Some(earliest) = window.earliest.into_iter().chain(self.traces.done_before()).min() {
            let done = std::mem::replace(&mut self.done_before, earliest).min(earliest);
            self.router.forget_exited(done);
            self.processes.table().forget_exited(done, window.latest);
        }
        window.records.clear();
        window.layouts.clear();
        self.windows[1] =
            Window { records: window.records, layouts: window.layouts, ..Window::default() };
    }

    pub fn finish(mut self) -> Played {
        self.traces.end();
        self.advance();
        self.advance();
        self.played
    }
}
