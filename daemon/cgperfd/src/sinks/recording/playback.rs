//! A file's records as a source for the pipeline that live rings feed.
//!
//! A file has its rings one after another in rounds, so a mapping can come a round later than
//! the sample that needs it. Samples therefore wait for one window of records.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use cgperf_record::perf_data::{Header, TraceChunk};
use cgperf_record::{
    BuildId, EventId, Privilege, RawRecord, Record, RecordKind, Sample, Timestamp,
};
use cgperf_symbols::{KERNEL_PATH, RecordedFiles, Settings, Symbolizer};
use hashbrown::HashMap;
use parking_lot::Mutex;

use super::kept::KernelMap;
use super::traces::RecordedTraces;
use crate::collect::batch::Tally;
use crate::collect::{BoundFilter, Claim, RingHistory, Router, SessionInput};
use crate::config::Limits;
use crate::digest::{Aggregator, Intake, Resolver, Sink};
use crate::schema::{EventLayout, Schema};
use crate::tracker::ProcessTable;

const WINDOW_BYTES: usize = 1 << 20;
/// For a file without rounds.
const MAX_WINDOW_BYTES: usize = 8 << 20;
const MAX_KERNEL_MAPS: usize = 4096;
/// perf's mark on a count of samples that its BPF filter rejected.
const MISC_REJECTED_BY_FILTER: u16 = 1 << 15;

#[derive(Default)]
struct Window {
    records: Vec<u8>,
    /// The writer of each.
    layouts: Vec<Option<u32>>,
    bytes: usize,
    earliest: Option<Timestamp>,
    latest: Timestamp,
}

pub struct Playback {
    pub kernel: Vec<KernelMap>,
    /// It has hardware traces other than SPE, which are passed over.
    pub has_traces: bool,
    /// What perf read from its events at the end, which repeats what LOST records said.
    pub final_lost: u64,
    header: Arc<Header>,
    schema: Arc<Schema>,
    layouts: LayoutIndex,
    files: Arc<RecordedFiles>,
    world: Arc<Mutex<ProcessTable>>,
    router: Router,
    input: Arc<SessionInput>,
    history: RingHistory,
    traces: RecordedTraces,
    pub intake: Intake,
    windows: [Window; 2],
    sideband: Vec<(Timestamp, u32, Vec<u8>)>,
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

impl Playback {
    pub fn new(
        header: &Arc<Header>,
        schema: &Arc<Schema>,
        files: &Arc<RecordedFiles>,
        filter: Option<BoundFilter>,
        limits: &Limits,
    ) -> Self {
        let world = Arc::<Mutex<ProcessTable>>::default();
        let symbolizer = Arc::new(Symbolizer::new(Settings {
            memory: limits.symbol_memory.0 as usize,
            recorded: Some(files.clone()),
            ..Settings::default()
        }));
        // A window bounds the batch, so it needs no limit of its own, and drops nothing.
        let input = Arc::new(SessionInput {
            membership: None,
            task: None,
            claim: Claim::All,
            filter,
            wants_points: AtomicBool::new(true),
            wants_credentials: AtomicBool::new(false),
            room: u32::MAX as usize,
            wake: Box::new(|| ()),
        });
        let mut router = Router::new(schema.clone(), world.clone());
        router.join(input.clone());
        let (kernel, history, windows, sideband, last_time, done_before) = Default::default();
        Self {
            has_traces: false,
            traces: RecordedTraces::default(),
            final_lost: 0,
            header: header.clone(),
            schema: schema.clone(),
            layouts: LayoutIndex::new(header),
            files: files.clone(),
            intake: Intake::new(Resolver::new(symbolizer, None, world.clone(), schema)),
            kernel,
            world,
            router,
            input,
            history,
            windows,
            sideband,
            last_time,
            done_before,
        }
    }

    pub fn record(&mut self, raw: RawRecord<'_>, aggregator: &mut Aggregator, sink: &mut dyn Sink) {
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
            K::AUXTRACE => self.has_traces = !self.has_spe(),
            _ => {}
        }
        self.advance_beyond(
            if raw.kind == K::FINISHED_ROUND { WINDOW_BYTES } else { MAX_WINDOW_BYTES },
            aggregator,
            sink,
        );
    }

    pub fn has_spe(&self) -> bool {
        !self.header.traces.spe_pmus.is_empty()
            && self.schema.layouts.last().is_some_and(EventLayout::is_spe)
    }

    pub fn trace(
        &mut self,
        chunk: TraceChunk,
        bytes: &[u8],
        aggregator: &mut Aggregator,
        sink: &mut dyn Sink,
    ) {
        let window = &mut self.windows[1];
        let now = if self.header.traces.clock.is_some() {
            Timestamp(0)
        } else {
            window.latest.max(self.last_time)
        };
        let Some((records, time)) = self.traces.decode(chunk, bytes, &self.header.traces, now)
        else {
            return self.router.tally(Tally { malformed: 1, ..Tally::default() });
        };
        window.latest = window.latest.max(time);
        window.bytes += records * size_of::<cgperf_record::spe::SpeRecord>();
        // The rounds that went before hold what its records need.
        self.advance_beyond(WINDOW_BYTES, aggregator, sink);
    }

    fn advance_beyond(&mut self, bytes: usize, aggregator: &mut Aggregator, sink: &mut dyn Sink) {
        if self.windows[1].bytes >= bytes {
            self.advance(aggregator, sink);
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
            return self.router.tally(Tally { malformed: 1, ..Tally::default() });
        };
        match record {
            Record::LostSamples { count } if raw.misc & MISC_REJECTED_BY_FILTER != 0 => {
                self.router.tally(Tally { filtered: count, ..Tally::default() })
            }
            Record::LostSamples { count } if trailer.time == Some(Timestamp(0)) => {
                self.final_lost = self.final_lost.saturating_add(count)
            }
            Record::LostSamples { .. } => self.queue(raw, Some(layout)),
            Record::Aux { .. } | Record::SwitchIn | Record::SwitchOut { .. } => {
                self.traces.notice(record, trailer, &self.header.traces);
            }
            Record::Mapping(mapping)
                if raw.privilege() == Privilege::Kernel && self.kernel.len() < MAX_KERNEL_MAPS =>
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
                self.kernel.push(KernelMap {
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
                self.sideband.push((time, layout, raw.bytes().to_vec()));
            }
        }
    }

    fn apply_sideband(&mut self, until: Timestamp) {
        self.sideband.sort_by_key(|(time, ..)| *time);
        let (ready, mut world) =
            (self.sideband.partition_point(|(time, ..)| *time <= until), self.world.lock());
        for (time, layout, bytes) in self.sideband.drain(..ready) {
            let attr = &self.schema.layouts[layout as usize].attr;
            if let Ok((record, _)) =
                RawRecord::split(&bytes).and_then(|(raw, _)| Record::parse(raw, attr))
            {
                world.apply(&record, time);
            }
        }
    }

    /// Plays the older window, now that the newer one is whole.
    fn advance(&mut self, aggregator: &mut Aggregator, sink: &mut dyn Sink) {
        self.windows.swap(0, 1);
        let mut window = std::mem::take(&mut self.windows[1]);
        self.apply_sideband(window.latest);
        let tally = self.traces.play(&self.world.lock().processes, &mut window.records);
        self.router.tally(tally);
        self.router.begin_drain();
        let mut rest = &window.records[..];
        for layout in window
            .layouts
            .iter()
            .copied()
            .chain(std::iter::repeat(Some(self.schema.layouts.len() as u32 - 1)))
        {
            let Ok((raw, after)) = RawRecord::split(rest) else { break };
            self.router.record(raw, layout, &mut self.history);
            rest = after;
        }
        self.router.end_drain();
        let batch = self.router.take(&self.input, self.intake.spare.pop().unwrap_or_default());
        let horizon = self.windows[0]
            .earliest
            .into_iter()
            .chain(self.traces.earliest())
            .min()
            .map_or(Timestamp::MAX, |next| next.min(window.latest));
        self.intake.absorb(vec![batch], horizon, aggregator, sink);
        // No later sample is older than this window's oldest.
        if let Some(earliest) = window.earliest.into_iter().chain(self.traces.done_before()).min() {
            let done = std::mem::replace(&mut self.done_before, earliest).min(earliest);
            self.router.forget_exited(done);
            self.world.lock().processes.forget_exited(done, window.latest);
        }
        window.records.clear();
        window.layouts.clear();
        self.windows[1] =
            Window { records: window.records, layouts: window.layouts, ..Window::default() };
    }

    pub fn finish(&mut self, aggregator: &mut Aggregator, sink: &mut dyn Sink) {
        self.traces.end();
        self.advance(aggregator, sink);
        self.advance(aggregator, sink);
    }
}
