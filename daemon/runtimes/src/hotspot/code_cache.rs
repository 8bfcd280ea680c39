//! Finds the blob that has an address: a compiled method, or a stub.

use std::ops::Range;
use std::sync::Arc;

use hashbrown::HashMap;

use super::compiled::{self, Compiled};
use super::structs::{Field, Structs};
use crate::AppFrame;
use crate::cache::{Batch, CodeMap};
use crate::memory::{Bytes, Reader};

const MAX_HEAPS: u64 = 8;
const FREE_SEGMENT: u8 = 0xff;
/// Each leads up to 254 segments back.
const MAX_HOPS: usize = 4096;
const MAX_FRAME_WORDS: u64 = 1 << 16;

struct CodeHeap {
    /// All that is reserved for it.
    addresses: Range<u64>,
    /// A byte for each segment, which says how far back to look for the start of its block.
    segment_map: u64,
    segment_shift: u32,
}

impl CodeHeap {
    fn read(heap: u64, structs: &Structs, reader: &Reader<'_>) -> Option<Self> {
        let in_space = |space, field| {
            let space = heap.checked_add(structs.field(space)?.offset as u64)?;
            structs.field(field)?.read(space, reader)
        };
        let shift = structs.field("CodeHeap::_log2_segment_size")?.read(heap, reader)?;
        Some(Self {
            addresses: in_space("CodeHeap::_memory", "VirtualSpace::_low")?
                ..in_space("CodeHeap::_memory", "VirtualSpace::_high_boundary")?,
            segment_map: in_space("CodeHeap::_segmap", "VirtualSpace::_low")?,
            segment_shift: (shift <= 16).then_some(shift as u32)?,
        })
    }

    fn block_of(&self, address: u64, reader: &Reader<'_>) -> Option<u64> {
        let mut segment = (address - self.addresses.start) >> self.segment_shift;
        for _ in 0..MAX_HOPS {
            match reader.number(self.segment_map, segment as usize, 1)? as u8 {
                FREE_SEGMENT => return None,
                0 => return Some(self.addresses.start + (segment << self.segment_shift)),
                back => segment = segment.checked_sub(back.into())?,
            }
        }
        None
    }
}

pub(super) enum Contents {
    Method(Compiled),
    Stub(Arc<AppFrame>),
}

pub(super) struct Blob {
    pub contents: Contents,
    /// 0 for a stub that has no frame, or one that its frame pointer tells of.
    pub frame_bytes: u64,
    block: u64,
    /// Its name's address, its size and its compilation's number.
    identity: [u64; 3],
    checked: Batch,
}

pub(super) struct CodeCache {
    heaps: Vec<CodeHeap>,
    block_bytes: usize,
    is_used: Field,
    name: Field,
    size: Field,
    frame_words: Field,
    pub compiled: compiled::Layout,
    blobs: CodeMap<Blob>,
    names: HashMap<u64, String>,
    pub bytes: usize,
}

impl CodeCache {
    /// `None` before the JVM has made it.
    pub fn read(structs: &Structs, reader: &Reader<'_>) -> Option<Self> {
        let mut heaps = Vec::from_iter(structs.value("CodeCache::_heap", reader));
        if let Some(array) = structs.value("CodeCache::_heaps", reader) {
            let items = structs.field("GrowableArray<int>::_data")?.read(array, reader)?;
            for index in 0..reader.number(array, 0, 4)?.min(MAX_HEAPS) {
                heaps.push(reader.word(items, 8 * index as usize)?);
            }
        }
        let heaps = heaps.into_iter().map(|heap| CodeHeap::read(heap, structs, reader));
        Some(Self {
            heaps: heaps.collect::<Option<Vec<_>>>().filter(|heaps| !heaps.is_empty())?,
            block_bytes: structs.size("HeapBlock")?,
            is_used: structs.field("HeapBlock::Header::_used")?,
            name: structs.field("CodeBlob::_name")?,
            size: structs.field("CodeBlob::_size")?,
            frame_words: structs.field("CodeBlob::_frame_size")?,
            compiled: compiled::Layout::new(structs)?,
            blobs: CodeMap::default(),
            names: HashMap::new(),
            bytes: 0,
        })
    }

    pub fn contains(&self, address: u64) -> bool {
        self.heaps.iter().any(|heap| heap.addresses.contains(&address))
    }

    /// The first bytes of the blob in a block, unless that is free.
    fn header(&self, block: u64, reader: &Reader<'_>) -> Option<Bytes> {
        let size = self.block_bytes + self.compiled.header_bytes;
        let mut bytes = reader.bytes_up_to(block, self.block_bytes, size)?;
        self.is_used.of(&bytes).filter(|&is_used| is_used != 0)?;
        bytes.0.drain(..self.block_bytes);
        Some(bytes)
    }

    fn identity(&self, header: &Bytes, is_method: bool) -> Option<[u64; 3]> {
        let number = if is_method { self.compiled.number.of(header)? } else { 0 };
        Some([self.name.of(header)?, self.size.of(header)?, number])
    }

    fn read_blob(&mut self, address: u64, reader: &Reader<'_>, batch: Batch) -> Option<()> {
        let heap = self.heaps.iter().find(|heap| heap.addresses.contains(&address))?;
        let block = heap.block_of(address, reader)?;
        let (start, header) =
            (block.checked_add(self.block_bytes as u64)?, self.header(block, reader)?);
        let name = self.name.of(&header)?;
        if !self.names.contains_key(&name) {
            self.names.insert(name, reader.c_string(name)?);
            self.bytes += 128;
        }
        let name = self.names.get(&name)?;
        let is_method = name.ends_with("nmethod");
        let blob = Blob {
            contents: match is_method {
                true => Contents::Method(self.compiled.parse(start, &header)?),
                false => Contents::Stub(AppFrame::stub(name)),
            },
            frame_bytes: self
                .frame_words
                .of(&header)
                .filter(|&it| it < MAX_FRAME_WORDS)
                .map_or(0, |it| 8 * it),
            identity: self.identity(&header, is_method)?,
            checked: batch,
            block,
        };
        self.bytes += 2 * size_of::<Blob>() + 64;
        self.blobs.insert(start..start.checked_add(self.size.of(&header)?.max(1))?, blob);
        Some(())
    }

    /// Code is freed and its place used again, so a blob is checked once in each batch.
    pub fn find(&mut self, address: u64, reader: &Reader<'_>, batch: Batch) -> Option<&mut Blob> {
        if let Some(blob) = self.blobs.get(address).filter(|blob| blob.checked != batch) {
            let (block, known, checked) = (blob.block, blob.identity, blob.checked);
            let is_method = matches!(blob.contents, Contents::Method(_));
            let found = self.header(block, reader).and_then(|it| self.identity(&it, is_method));
            let is_trusted = reader.is_gone() && (!is_method || checked.is_just_before(batch));
            if found != Some(known) && !is_trusted {
                self.blobs.remove(address..address + 1);
            }
        }
        if self.blobs.get(address).is_none() {
            self.read_blob(address, reader, batch)?;
        }
        let blob = self.blobs.get(address)?;
        blob.checked = batch;
        Some(blob)
    }
}
