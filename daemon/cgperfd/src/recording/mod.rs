//! perf.data in and out.

mod announcer;
mod disk;
mod kept;
mod layout;
mod playback;
mod spool;
mod traces;

use std::fs::File;
use std::io::{self, BufReader};
use std::sync::Arc;
use std::time::SystemTime;

use bytesize::ByteSize;
use cgperf_kernel::Host;
use cgperf_record::perf_data::write::read_offset;
use cgperf_record::perf_data::{Header, ReadError, Reader, TraceChunk};
use cgperf_record::{CounterRead, EventId, RawRecord, RecordKind, SampleFields};
use cgperf_symbols::{FromThisHost, RecordedFiles};
use hashbrown::HashMap;

pub use disk::{Disk, outcome};
pub use kept::Kept;
use playback::{Playback, WriterIndex};
pub use spool::Spool;

use crate::collect::BoundFilter;
use crate::config::{Config, Limits};
use crate::digest::Digest;
use crate::refusal::{Cause, Refusal};
use crate::shape::Shape;
use crate::stream::Subscriber;

type GroupReads = HashMap<usize, Vec<Option<EventId>>>;

/// An uploaded file whose header has been read.
pub struct Import {
    pub shape: Arc<Shape>,
    header: Arc<Header>,
    reader: Reader<BufReader<File>>,
    from_this_host: Option<FromThisHost>,
}

pub struct Imported {
    pub digest: Digest,
    pub spool: Spool,
    pub lost: u64,
    pub elapsed_ns: u64,
    /// Where and why the records ended early.
    pub damage: Option<String>,
    pub notes: Vec<String>,
}

fn unreadable(error: impl Into<ReadError>) -> Refusal {
    Cause::Invalid.at("data", format!("the file cannot be imported: {}", error.into()))
}

/// Notes the ids in an event's first group read, which say what its values are.
fn note_reads(
    raw: RawRecord<'_>,
    header: &Header,
    writers: &WriterIndex,
    reads: &mut GroupReads,
) -> Option<()> {
    let writer = writers.of(raw, header).filter(|_| raw.kind == RecordKind::SAMPLE)? as usize;
    let attr = Some(&header.events[writer].attr)
        .filter(|attr| attr.fields.contains(SampleFields::READ))?;
    let read =
        CounterRead::parse(raw.body().get(read_offset(attr.fields)..)?, attr.read_format).ok()?;
    reads.entry(writer).or_insert_with(|| read.values().map(|value| value.id).collect());
    Some(())
}

/// Counts the bytes of records out of any compression, which could otherwise be without end.
struct Allowance(u64, ByteSize);

impl Allowance {
    fn spend(&mut self, raw: RawRecord<'_>) -> Result<(), Refusal> {
        self.0 += raw.bytes().len() as u64;
        let limit = self.1;
        (self.0 <= limit.0).then_some(()).ok_or_else(|| {
            Cause::Limit.at("data", format!("the file unpacks to more than limits.upload, which is {limit}; raise the limit, or record less"))
        })
    }
}

impl Import {
    /// `written` is when the client's file was last changed.
    pub fn open(
        file: &File,
        written: Option<SystemTime>,
        host: &Host,
        limits: &Limits,
    ) -> Result<Self, Refusal> {
        let file = BufReader::with_capacity(256 << 10, file.try_clone().map_err(Refusal::starved)?);
        let mut reader = Reader::open(file).map_err(unreadable)?;
        let header = Arc::new(reader.header.clone());
        let (writers, mut reads) = (WriterIndex::new(&header), GroupReads::new());
        let readers =
            header.events.iter().filter(|event| event.attr.fields.contains(SampleFields::READ));
        let readers = readers.filter(|event| event.attr.rate_word() > 0).count();
        let mut allowance = Allowance(0, limits.upload);
        while reads.len() < readers
            && let Some(raw) = reader.next_record().map_err(unreadable)?
        {
            allowance.spend(raw)?;
            note_reads(raw, &header, &writers, &mut reads);
        }
        reader.rewind().map_err(unreadable)?;
        let is_from_this_host =
            header.host_name == host.name && header.kernel_release == host.kernel;
        let from_this_host =
            is_from_this_host.then(|| FromThisHost { written, ..FromThisHost::default() });
        Ok(Self {
            shape: Arc::new(layout::shape_of(&header, &reads)),
            header,
            reader,
            from_this_host,
        })
    }

    /// `is_abandoned` is asked now and then.
    pub fn run(
        mut self,
        filter: Option<BoundFilter>,
        config: &Config,
        disk: &Arc<Disk>,
        is_abandoned: impl Fn() -> bool,
    ) -> Result<Imported, Refusal> {
        let (limits, files) = (
            &config.limits,
            Arc::new(RecordedFiles::imported(
                config.symbol_roots.clone(),
                self.from_this_host.take(),
            )),
        );
        self.header.build_ids.iter().for_each(|(path, id)| files.add_build_id(path, id.clone()));
        // Each sample gains an id, each segment its own side-band, and an SPE record can double.
        let mut spool = Spool::new(&self.shape, files.clone(), disk, limits.upload.0 * 4)?;
        let mut digest = Digest::new(&self.shape, None, limits);
        let mut playback = Playback::new(&self.header, &self.shape, &files, filter, limits);
        let (mut allowance, mut trace) = (Allowance(0, limits.upload), Vec::new());
        while let Some(raw) = self.reader.next_record().map_err(unreadable)? {
            allowance.spend(raw)?;
            playback.record(raw, &mut digest, &mut spool);
            if let Some(mut chunk) = TraceChunk::parse(raw).filter(|_| playback.has_spe()) {
                while !is_abandoned() && self.reader.read_trace(&mut trace).map_err(unreadable)? {
                    playback.trace(chunk, &trace, &mut digest, &mut spool);
                    chunk.position = chunk.position.wrapping_add(trace.len() as u64);
                }
            }
            if is_abandoned() {
                return Err(Cause::ShuttingDown.at("", "the import was abandoned"));
            }
        }
        playback.finish(&mut digest, &mut spool);
        digest.settle(&[]);
        spool.flush();
        if let Some(trouble) = spool.trouble.take() {
            return Err(Cause::Limit.at("", trouble));
        }
        let damage = self.reader.damage.as_ref().map(ToString::to_string);
        let has_counters = |writer: &crate::shape::Writer| {
            writer.attr.branch_filter.contains(cgperf_record::BranchFilter::COUNTERS)
        };
        let notes = [
            damage.as_ref().map(|damage| format!("Only what came before the damage was read, as {damage}.")),
            playback.has_traces.then(|| "The file has hardware traces other than Arm SPE, such as Intel PT, which were not decoded.".into()),
            (self.header.branch_counters.is_none() && self.shape.samplers().any(has_counters))
                .then(|| "The file does not say how its branch counters are packed, so they are left out.".into()),
        ];
        let lost =
            digest.tally.lost.saturating_add(digest.tally.pmu_dropped).max(playback.final_lost);
        let elapsed_ns = spool.span_ns();

        spool.kernel = Some(playback.kernel);
        Ok(Imported {
            digest,
            spool,
            lost,
            elapsed_ns,
            damage,
            notes: notes.into_iter().flatten().collect(),
        })
    }
}

/// Sends every kept sample to one reader, at that reader's pace.
pub fn replay(
    kept: &Kept,
    shape: &Shape,
    limits: &Limits,
    subscriber: &mut Subscriber,
) -> io::Result<()> {
    let members = |writer: &crate::shape::Writer| {
        writer.reads.iter().flatten().map(|&event| Some(layout::id_of(event))).collect()
    };
    let reads = shape
        .samplers()
        .filter(|writer| writer.reads_group())
        .filter_map(|writer| Some((writer.event?, members(writer))));
    let shape = Arc::new(Shape {
        symbols_only: shape.symbols_only,
        ..layout::shape_of(&kept.header, &reads.collect())
    });
    let mut playback = Playback::new(&kept.header, &shape, &kept.files, None, limits);
    // The session has its sums already, so these fold at once.
    let mut digest =
        Digest::new(&shape, None, &Limits { session_memory: ByteSize(0), ..limits.clone() });
    for chunk in kept.read() {
        let chunk = chunk?;
        let mut rest = &chunk[..];
        while let Ok((raw, after)) = RawRecord::split(rest) {
            playback.record(raw, &mut digest, subscriber);
            rest = after;
        }
        if subscriber.is_gone() {
            return Ok(());
        }
    }
    playback.finish(&mut digest, subscriber);
    crate::digest::Outlet::missed(subscriber, digest.tally.malformed);
    subscriber.flush();
    Ok(())
}

pub fn unreadable_spool(error: &io::Error) -> Refusal {
    Cause::Internal.at("", format!("the kept samples cannot be read back: {error}; check the disk that holds the state directory"))
}
