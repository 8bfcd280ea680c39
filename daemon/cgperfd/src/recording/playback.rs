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
use crate::collect::{BoundFilter, Claim, Inlet, RingHistory, Router};
use crate::config::Limits;
use crate::digest::{Digest, Intake, Namer, Outlet};
use crate::shape::{Shape, Writer};
use crate::tracker::World;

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
    writers: Vec<Option<u32>>,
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
    shape: Arc<Shape>,
    writers: WriterIndex,
    files: Arc<RecordedFiles>,
    world: Arc<Mutex<World>>,
    router: Router,
    inlet: Arc<Inlet>,
    history: RingHistory,
    traces: RecordedTraces,
    pub intake: Intake,
    windows: [Window; 2],
    sideband: Vec<(Timestamp, u32, Vec<u8>)>,
    last_time: Timestamp,
    done_before: Timestamp,
}

/// Which of a file's events wrote a record.
pub struct WriterIndex(HashMap<EventId, u32>);

impl WriterIndex {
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
        shape: &Arc<Shape>,
        files: &Arc<RecordedFiles>,
        filter: Option<BoundFilter>,
        limits: &Limits,
    ) -> Self {
        let world = Arc::<Mutex<World>>::default();
        let symbolizer = Arc::new(Symbolizer::new(Settings {
            memory: limits.symbol_memory.0 as usize,
            recorded: Some(files.clone()),
            ..Settings::default()
        }));
        // A window bounds the batch, so it needs no limit of its own, and drops nothing.
        let inlet = Arc::new(Inlet {
            membership: None,
            task: None,
            claim: Claim::All,
            filter,
            wants_points: AtomicBool::new(true),
            wants_credentials: AtomicBool::new(false),
            room: u32::MAX as usize,
            wake: Box::new(|| ()),
        });
        let mut router = Router::new(shape.clone(), world.clone());
        router.join(inlet.clone());
        let (kernel, history, windows, sideband, last_time, done_before) = Default::default();
        Self {
            has_traces: false,
            traces: RecordedTraces::default(),
            final_lost: 0,
            header: header.clone(),
            shape: shape.clone(),
            writers: WriterIndex::new(header),
            files: files.clone(),
            intake: Intake::new(Namer::new(symbolizer, None, world.clone(), shape)),
            kernel,
            world,
            router,
            inlet,
            history,
            windows,
            sideband,
            last_time,
            done_before,
        }
    }

    pub fn record(&mut self, raw: RawRecord<'_>, digest: &mut Digest, outlet: &mut dyn Outlet) {
        use RecordKind as K;
        let writer = self.writers.of(raw, &self.header);
        match raw.kind {
            K::SAMPLE => {
                let attr = writer.map(|writer| &self.shape.writers[writer as usize].attr);
                self.last_time =
                    attr.and_then(|attr| Sample::time_of(raw, attr)).unwrap_or(self.last_time);
                if let Some(origin) = &self.files.from_this_host {
                    origin.began.get_or_init(|| self.last_time);
                }
                let window = &mut self.windows[1];
                window.earliest =
                    Some(window.earliest.map_or(self.last_time, |time| time.min(self.last_time)));
                window.latest = window.latest.max(self.last_time);
                self.queue(raw, writer);
            }
            K::LOST | K::THROTTLE => self.queue(raw, writer),
            K::MMAP
            | K::MMAP2
            | K::COMM
            | K::FORK
            | K::EXIT
            | K::CGROUP
            | K::KSYMBOL
            | K::LOST_SAMPLES => self.notice(raw, writer.unwrap_or(0)),
            K::AUX | K::ITRACE_START | K::SWITCH | K::SWITCH_CPU_WIDE if self.has_spe() => {
                self.notice(raw, writer.unwrap_or(0))
            }
            K::AUXTRACE => self.has_traces = !self.has_spe(),
            _ => {}
        }
        self.advance_beyond(
            if raw.kind == K::FINISHED_ROUND { WINDOW_BYTES } else { MAX_WINDOW_BYTES },
            digest,
            outlet,
        );
    }

    pub fn has_spe(&self) -> bool {
        !self.header.traces.spe_pmus.is_empty()
            && self.shape.writers.last().is_some_and(Writer::is_spe)
    }

    pub fn trace(
        &mut self,
        chunk: TraceChunk,
        bytes: &[u8],
        digest: &mut Digest,
        outlet: &mut dyn Outlet,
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
        self.advance_beyond(WINDOW_BYTES, digest, outlet);
    }

    fn advance_beyond(&mut self, bytes: usize, digest: &mut Digest, outlet: &mut dyn Outlet) {
        if self.windows[1].bytes >= bytes {
            self.advance(digest, outlet);
        }
    }

    fn queue(&mut self, raw: RawRecord<'_>, writer: Option<u32>) {
        let window = &mut self.windows[1];
        window.records.extend_from_slice(raw.bytes());
        window.writers.push(writer);
        window.bytes += raw.bytes().len();
    }

    fn notice(&mut self, raw: RawRecord<'_>, writer: u32) {
        let Ok((record, trailer)) = Record::parse(raw, &self.shape.writers[writer as usize].attr)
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
            Record::LostSamples { .. } => self.queue(raw, Some(writer)),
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
                self.sideband.push((time, writer, raw.bytes().to_vec()));
            }
        }
    }

    fn apply_sideband(&mut self, until: Timestamp) {
        self.sideband.sort_by_key(|(time, ..)| *time);
        let (ready, mut world) =
            (self.sideband.partition_point(|(time, ..)| *time <= until), self.world.lock());
        for (time, writer, bytes) in self.sideband.drain(..ready) {
            let attr = &self.shape.writers[writer as usize].attr;
            if let Ok((record, _)) =
                RawRecord::split(&bytes).and_then(|(raw, _)| Record::parse(raw, attr))
            {
                world.apply(&record, time);
            }
        }
    }

    /// Plays the older window, now that the newer one is whole.
    fn advance(&mut self, digest: &mut Digest, outlet: &mut dyn Outlet) {
        self.windows.swap(0, 1);
        let mut window = std::mem::take(&mut self.windows[1]);
        self.apply_sideband(window.latest);
        let tally = self.traces.play(&self.world.lock().processes, &mut window.records);
        self.router.tally(tally);
        self.router.begin_drain();
        let mut rest = &window.records[..];
        for writer in window
            .writers
            .iter()
            .copied()
            .chain(std::iter::repeat(Some(self.shape.writers.len() as u32 - 1)))
        {
            let Ok((raw, after)) = RawRecord::split(rest) else { break };
            self.router.record(raw, writer, &mut self.history);
            rest = after;
        }
        self.router.end_drain();
        let batch = self.router.take(&self.inlet, self.intake.spare.pop().unwrap_or_default());
        let horizon = self.windows[0]
            .earliest
            .into_iter()
            .chain(self.traces.earliest())
            .min()
            .map_or(Timestamp::MAX, |next| next.min(window.latest));
        self.intake.absorb(vec![batch], horizon, digest, outlet);
        // No later sample is older than this window's oldest.
        if let Some(earliest) = window.earliest.into_iter().chain(self.traces.done_before()).min() {
            let done = std::mem::replace(&mut self.done_before, earliest).min(earliest);
            self.router.forget_exited(done);
            self.world.lock().processes.forget_exited(done, window.latest);
        }
        window.records.clear();
        window.writers.clear();
        self.windows[1] =
            Window { records: window.records, writers: window.writers, ..Window::default() };
    }

    pub fn finish(&mut self, digest: &mut Digest, outlet: &mut dyn Outlet) {
        self.traces.end();
        self.advance(digest, outlet);
        self.advance(digest, outlet);
    }
}
