//! Reading a spool back.

use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use cgperf_record::perf_data::Header;
use cgperf_record::perf_data::write::{Bytes, Stamp, read_offset};
use cgperf_record::{
    Address, FileOffset, Mapping, Privilege, RawRecord, RecordKind, SampleFields, Timestamp,
};

use crate::disk::StateFile;
use crate::loader::{KERNEL_PATH, RecordedFiles, RunningKernel};
use crate::source::recorded::KernelMap;
use crate::source::recorded::header::event_of;

/// Whole records, ending in a round.
#[derive(Clone)]
pub struct Chunk {
    pub file: StateFile,
    pub offset: u64,
    pub bytes: u64,
}

fn maps_of(kernel: &RunningKernel) -> Vec<KernelMap> {
    let symbols = kernel.symbols().unwrap_or_default();
    let mut maps = Vec::new();
    for (index, (range, name)) in
        symbols.parts.iter().enumerate().filter(|(_, part)| !part.0.is_empty())
    {
        let is_text = index == 0;
        maps.push(KernelMap {
            start: Address(range.start),
            length: range.end - range.start,
            reference: FileOffset(if is_text { range.start } else { 0 }),
            path: if is_text { format!("{KERNEL_PATH}_stext") } else { name.clone() }.into_bytes(),
            build_id: kernel.build_id.clone().filter(|_| is_text),
        });
    }
    maps
}

#[derive(Clone)]
pub struct Kept {
    pub header: Arc<Header>,
    pub files: Arc<RecordedFiles>,
    /// Samples of the session that are not among these.
    pub dropped: u64,
    pub(super) kernel: Option<Vec<KernelMap>>,
    pub(super) chunks: Vec<Chunk>,
    pub(super) stamp: Stamp,
}

impl Kept {
    /// Each chunk's records, oldest first.
    pub fn read(&self) -> impl Iterator<Item = io::Result<Vec<u8>>> {
        let mut totals = vec![0; self.header.events.len()];
        let has_reads =
            self.header.events.iter().any(|event| event.attr.fields.contains(SampleFields::READ));
        self.chunks.iter().map(move |chunk| {
            let mut bytes = vec![0; chunk.bytes as usize];
            chunk.file.read_exact_at(&mut bytes, chunk.offset)?;
            if has_reads {
                self.accumulate(&mut bytes, &mut totals);
            }
            Ok(bytes)
        })
    }

    /// A file holds running totals. The spool holds what each rose by, since it may lose its start.
    fn accumulate(&self, mut records: &mut [u8], totals: &mut [u64]) -> Option<()> {
        while let Ok((raw, _)) = RawRecord::split(records) {
            let event = raw
                .identifier()
                .filter(|_| raw.kind == RecordKind::SAMPLE)
                .and_then(|id| self.header.events.get(event_of(id)?));
            let fields = event
                .map(|event| event.attr.fields)
                .filter(|fields| fields.contains(SampleFields::READ));
            let record;
            (record, records) = records.split_at_mut(raw.bytes().len());
            let Some(fields) = fields else { continue };
            let words = record
                .get_mut(RawRecord::HEADER_BYTES + read_offset(fields)..)?
                .as_chunks_mut::<8>()
                .0;
            let (count, members) = words.split_first_mut()?;
            for [value, id] in
                members.as_chunks_mut().0.iter_mut().take(u64::from_le_bytes(*count) as usize)
            {
                let total =
                    totals.get_mut(event_of(cgperf_record::EventId(u64::from_le_bytes(*id)))?)?;
                *total = total.wrapping_add(u64::from_le_bytes(*value));
                *value = total.to_le_bytes();
            }
        }
        Some(())
    }

    /// A whole perf.data file, in parts. `lost` samples are declared in it.
    pub fn as_file(&self, lost: u64) -> impl Iterator<Item = io::Result<Vec<u8>>> {
        let (mut first, stamp) = (Bytes::default(), Stamp { time: Timestamp(0), ..self.stamp });
        for map in self.kernel.clone().unwrap_or_else(|| maps_of(&RunningKernel::new())) {
            let ((pid, tid), build_id) = (stamp.task, map.build_id.map(|id| id.to_bytes()));
            let mapping = Mapping {
                pid,
                tid,
                start: map.start,
                length: map.length,
                offset: map.reference,
                executable: true,
                inode: None,
                build_id: build_id.as_deref(),
                path: &map.path,
            };
            first.mapping(&mapping, Privilege::Kernel, stamp);
        }
        first.end_round();
        let mut last = Bytes::default();
        if lost > 0 {
            last.lost(lost, self.stamp);
        }
        let data_bytes = (first.0.len() + last.0.len()) as u64
            + self.chunks.iter().map(|chunk| chunk.bytes).sum::<u64>();
        let (before, after) = self.header.frame(data_bytes);
        [Ok([before, first.0].concat())]
            .into_iter()
            .chain(self.read())
            .chain([Ok([last.0, after].concat())])
    }
}
