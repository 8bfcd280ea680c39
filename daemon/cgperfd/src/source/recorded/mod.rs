//! A perf.data file as a source, in the place of rings.

pub mod header;
mod playback;
mod traces;

use std::fs::File;
use std::io::BufReader;
use std::sync::Arc;
use std::time::SystemTime;

use bytesize::ByteSize;
use cgperf_kernel::Host;
use cgperf_pipeline::Schema;
use cgperf_record::perf_data::write::read_offset;
use cgperf_record::perf_data::{Header, ReadError, Reader, TraceChunk};
use cgperf_record::{BranchFilter, CounterRead, EventId, RawRecord, RecordKind, SampleFields};
use hashbrown::HashMap;

use playback::LayoutIndex;
pub use playback::{Destination, KernelMap, Playback, Played};

use crate::config::Config;
use crate::error::{Cause, Error};
use crate::loader::{FromThisHost, RecordedFiles};

/// For each event that reads a group, the ids in its first read.
pub type GroupReads = HashMap<usize, Vec<Option<EventId>>>;

/// An uploaded file whose header has been read.
pub struct RecordedSource {
    pub schema: Arc<Schema>,
    pub header: Arc<Header>,
    pub files: Arc<RecordedFiles>,
    reader: Reader<BufReader<File>>,
    limit: ByteSize,
}

fn unreadable(error: impl Into<ReadError>) -> Error {
    Cause::Invalid.at("data", format!("the file cannot be imported: {}", error.into()))
}

/// The event that took a sample, and the ids in its group read, which say what its values are.
fn read_ids(
    raw: RawRecord<'_>,
    header: &Header,
    layouts: &LayoutIndex,
) -> Option<(usize, Vec<Option<EventId>>)> {
    let event = layouts.of(raw, header).filter(|_| raw.kind == RecordKind::SAMPLE)? as usize;
    let attr =
        Some(&header.events[event].attr).filter(|attr| attr.fields.contains(SampleFields::READ))?;
    let read =
        CounterRead::parse(raw.body().get(read_offset(attr.fields)..)?, attr.read_format).ok()?;
    Some((event, read.values().map(|value| value.id).collect()))
}

/// Counts the bytes of records out of any compression, which could otherwise be without end.
struct Allowance {
    spent: u64,
    limit: ByteSize,
}

impl Allowance {
    fn spend(&mut self, raw: RawRecord<'_>) -> Result<(), Error> {
        self.spent += raw.bytes().len() as u64;
        let limit = self.limit;
        if self.spent > limit.0 {
            return Err(Cause::Limit.at(
                "data",
                format!(
                    "the file unpacks to more than limits.upload, which is {limit}; raise the \
                     limit, or record less"
                ),
            ));
        }
        Ok(())
    }
}

fn first_group_reads(
    reader: &mut Reader<BufReader<File>>,
    header: &Header,
    limit: ByteSize,
) -> Result<GroupReads, Error> {
    let layouts = LayoutIndex::new(header);
    let attrs = header.events.iter().map(|event| &event.attr);
    let wanted = attrs
        .filter(|attr| attr.fields.contains(SampleFields::READ) && attr.rate_word() > 0)
        .count();
    let mut reads = GroupReads::new();
    let mut allowance = Allowance { spent: 0, limit };
    while reads.len() < wanted
        && let Some(raw) = reader.next_record().map_err(unreadable)?
    {
        allowance.spend(raw)?;
        if let Some((event, ids)) = read_ids(raw, header, &layouts) {
            reads.entry(event).or_insert(ids);
        }
    }
    reader.rewind().map_err(unreadable)?;
    Ok(reads)
}

impl RecordedSource {
    /// `written` is when the client's file was last changed.
    pub fn open(
        file: &File,
        written: Option<SystemTime>,
        host: &Host,
        config: &Config,
    ) -> Result<Self, Error> {
        let file =
            BufReader::with_capacity(256 << 10, file.try_clone().map_err(Error::out_of_resources)?);
        let mut reader = Reader::open(file).map_err(unreadable)?;
        let header = Arc::new(reader.header.clone());
        let reads = first_group_reads(&mut reader, &header, config.limits.upload)?;
        let is_from_this_host =
            header.host_name == host.name && header.kernel_release == host.kernel;
        let origin = is_from_this_host.then(|| FromThisHost { written, ..FromThisHost::default() });
        let files = RecordedFiles::imported(config.symbol_roots.clone(), origin);
        for (path, id) in &header.build_ids {
            files.add_build_id(path, id.clone());
        }
        Ok(Self {
            schema: Arc::new(header::schema_of(&header, &reads)),
            header,
            files: Arc::new(files),
            reader,
            limit: config.limits.upload,
        })
    }

    /// `is_abandoned` is asked now and then.
    pub fn play(
        &mut self,
        playback: &mut Playback<'_>,
        is_abandoned: impl Fn() -> bool,
    ) -> Result<(), Error> {
        let mut allowance = Allowance { spent: 0, limit: self.limit };
        let mut trace = Vec::new();
        while let Some(raw) = self.reader.next_record().map_err(unreadable)? {
            allowance.spend(raw)?;
            playback.record(raw);
            if let Some(mut chunk) = TraceChunk::parse(raw).filter(|_| playback.has_spe()) {
                while !is_abandoned() && self.reader.read_trace(&mut trace).map_err(unreadable)? {
                    playback.trace(chunk, &trace);
                    chunk.position = chunk.position.wrapping_add(trace.len() as u64);
                }
            }
            if is_abandoned() {
                return Err(Cause::Unavailable.at("", "the import was abandoned"));
            }
        }
        Ok(())
    }

    /// Where and why the records ended early.
    pub fn damage(&self) -> Option<String> {
        self.reader.damage.as_ref().map(ToString::to_string)
    }

    /// Its samples have branch counters, and it does not say how they are packed.
    pub fn has_unreadable_counters(&self) -> bool {
        self.header.branch_counters.is_none()
            && self
                .schema
                .samplers()
                .any(|layout| layout.attr.branch_filter.contains(BranchFilter::COUNTERS))
    }
}
