//! perf.data in and out.

mod announcer;

mod header;
mod kept;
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

pub use crate::disk::{Disk, outcome};
pub use kept::Kept;
use playback::{LayoutIndex, Playback};
pub use spool::Spool;

use crate::collect::BoundFilter;
use crate::config::{Config, Limits};
use crate::digest::Aggregator;
use crate::error::{Cause, Error};
use crate::schema::Schema;
use crate::sinks::stream::Subscriber;

type GroupReads = HashMap<usize, Vec<Option<EventId>>>;

/// An uploaded file whose header has been read.
pub struct Import {
    pub schema: Arc<Schema>,
    header: Arc<Header>,
    reader: Reader<BufReader<File>>,
    from_this_host: Option<FromThisHost>,
}

pub struct Imported {
    pub aggregator: Aggregator,
    pub spool: Spool,
    pub lost: u64,
    pub elapsed_ns: u64,
    /// Where and why the records ended early.
    pub damage: Option<String>,
    pub notes: Vec<String>,
}

fn unreadable(error: impl Into<ReadError>) -> Error {
    Cause::Invalid.at("data", format!("the file cannot be imported: {}", error.into()))
}

/// Notes the ids in an event's first group read, which say what its values are.
fn note_reads(
    raw: RawRecord<'_>,
    header: &Header,
    layouts: &LayoutIndex,
    reads: &mut GroupReads,
) -> Option<()> {
    let layout = layouts.of(raw, header).filter(|_| raw.kind == RecordKind::SAMPLE)? as usize;
    let attr = Some(&header.events[layout].attr)
        .filter(|attr| attr.fields.contains(SampleFields::READ))?;
    let read =
        CounterRead::parse(raw.body().get(read_offset(attr.fields)..)?, attr.read_format).ok()?;
    reads.entry(layout).or_insert_with(|| read.values().map(|value| value.id).collect());
    Some(())
}

/// Counts the bytes of records out of any compression, which could otherwise be without end.
struct Allowance(u64, ByteSize);

impl Allowance {
    fn spend(&mut self, raw: RawRecord<'_>) -> Result<(), Error> {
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
    ) -> Result<Self, Error> {
        let file =
            BufReader::with_capacity(256 << 10, file.try_clone().map_err(Error::out_of_resources)?);
        let mut reader = Reader::open(file).map_err(unreadable)?;
        let header = Arc::new(reader.header.clone());
        let (layouts, mut reads) = (LayoutIndex::new(&header), GroupReads::new());
        let readers =
            header.events.iter().filter(|event| event.attr.fields.contains(SampleFields::READ));
        let readers = readers.filter(|event| event.attr.rate_word() > 0).count();
        let mut allowance = Allowance(0, limits.upload);
        while reads.len() < readers
            && let Some(raw) = reader.next_record().map_err(unreadable)?
        {
            allowance.spend(raw)?;
            note_reads(raw, &header, &layouts, &mut reads);
        }
        reader.rewind().map_err(unreadable)?;
        let is_from_this_host =
            header.host_name == host.name && header.kernel_release == host.kernel;
        let from_this_host =
            is_from_this_host.then(|| FromThisHost { written, ..FromThisHost::default() });
        Ok(Self {
            schema: Arc::new(header::schema_of(&header, &reads)),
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
    ) -> Result<Imported, Error> {
        let (limits, files) = (
            &config.limits,
            Arc::new(RecordedFiles::imported(
                config.symbol_roots.clone(),
                self.from_this_host.take(),
            )),
        );
        self.header.build_ids.iter().for_each(|(path, id)| files.add_build_id(path, id.clone()));
        // Each sample gains an id, each segment its own side-band, and an SPE record can double.
        let mut spool = Spool::new(&self.schema, files.clone(), disk, limits.upload.0 * 4)?;
        let mut aggregator = Aggregator::new(&self.schema, None, limits);
        let mut playback = Playback::new(&self.header, &self.schema, &files, filter, limits);
        let (mut allowance, mut trace) = (Allowance(0, limits.upload), Vec::new());
        while let Some(raw) = self.reader.next_record().map_err(unreadable)? {
            allowance.spend(raw)?;
            playback.record(raw, &mut aggregator, &mut spool);
            if let Some(mut chunk) = TraceChunk::parse(raw).filter(|_| playback.has_spe()) {
                while !is_abandoned() && self.reader.read_trace(&mut trace).map_err(unreadable)? {
                    playback.trace(chunk, &trace, &mut aggregator, &mut spool);
                    chunk.position = chunk.position.wrapping_add(trace.len() as u64);
                }
            }
            if is_abandoned() {
                return Err(Cause::ShuttingDown.at("", "the import was abandoned"));
            }
        }
        playback.finish(&mut aggregator, &mut spool);
        aggregator.settle(&[]);
        spool.flush();
        if let Some(trouble) = spool.trouble.take() {
            return Err(Cause::Limit.at("", trouble));
        }
        let damage = self.reader.damage.as_ref().map(ToString::to_string);
        let has_counters = |layout: &crate::schema::EventLayout| {
            layout.attr.branch_filter.contains(cgperf_record::BranchFilter::COUNTERS)
        };
        let notes = [
            damage.as_ref().map(|damage| format!("Only what came before the damage was read, as {damage}.")),
            playback.has_traces.then(|| "The file has hardware traces other than Arm SPE, such as Intel PT, which were not decoded.".into()),
            (self.header.branch_counters.is_none() && self.schema.samplers().any(has_counters))
                .then(|| "The file does not say how its branch counters are packed, so they are left out.".into()),
        ];
        let lost = aggregator
            .tally
            .lost
            .saturating_add(aggregator.tally.pmu_dropped)
            .max(playback.final_lost);
        let elapsed_ns = spool.span_ns();

        spool.kernel = Some(playback.kernel);
        Ok(Imported {
            aggregator,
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
    schema: &Schema,
    limits: &Limits,
    subscriber: &mut Subscriber,
) -> io::Result<()> {
    let members = |layout: &crate::schema::EventLayout| {
        layout.reads.iter().flatten().map(|&event| Some(header::id_of(event))).collect()
    };
    let reads = schema
        .samplers()
        .filter(|layout| layout.reads_group())
        .filter_map(|layout| Some((layout.event?, members(layout))));
    let schema = Arc::new(Schema {
        symbols_only: schema.symbols_only,
        ..header::schema_of(&kept.header, &reads.collect())
    });
    let mut playback = Playback::new(&kept.header, &schema, &kept.files, None, limits);
    // The session has its sums already, so these fold at once.
    let mut aggregator =
        Aggregator::new(&schema, None, &Limits { session_memory: ByteSize(0), ..limits.clone() });
    for chunk in kept.read() {
        let chunk = chunk?;
        let mut rest = &chunk[..];
        while let Ok((raw, after)) = RawRecord::split(rest) {
            playback.record(raw, &mut aggregator, subscriber);
            rest = after;
        }
        if subscriber.is_gone() {
            return Ok(());
        }
    }
    playback.finish(&mut aggregator, subscriber);
    crate::digest::Sink::missed(subscriber, aggregator.tally.malformed);
    subscriber.flush();
    Ok(())
}

pub fn unreadable_spool(error: &io::Error) -> Error {
    Cause::Internal.at("", format!("the kept samples cannot be read back: {error}; check the disk that holds the state directory"))
}
