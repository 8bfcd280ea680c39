//! A table's names, compressed in blocks. Few are ever looked at, and each of those about once.

use std::sync::LazyLock;

use parking_lot::Mutex;
use zstd::bulk::Decompressor;

use crate::table::name_at;

const BLOCK_BYTES: usize = 4 << 10;
/// Up to here names stay as they are, which spares the libraries that every program uses.
const PLAIN_BYTES: usize = 128 << 10;
const FASTEST_LEVEL: i32 = 1;

#[derive(Debug)]
struct Block {
    /// The offset of its first name.
    start: u32,
    /// `None` if `bytes` is not compressed.
    unpacked_size: Option<u32>,
    bytes: Box<[u8]>,
}

/// It keeps its last block, since an address is looked up for its name and then for its unwind step.
#[derive(Default)]
struct Unpacker {
    zstd: Decompressor<'static>,
    packed: Vec<u8>,
    names: Vec<u8>,
}

/// Making one takes as long as a block does.
static UNPACKER: LazyLock<Mutex<Unpacker>> = LazyLock::new(Mutex::default);

#[derive(Debug, Default)]
pub struct PackedNames(Vec<Block>);

#[derive(Default)]
pub struct NamePacker {
    blocks: Vec<Block>,
    open: Vec<u8>,
    start: u32,
    compressor: Option<zstd::bulk::Compressor<'static>>,
}

impl NamePacker {
    /// All of the names so far, before compression.
    pub fn size(&self) -> usize {
        self.start as usize + self.open.len()
    }

    /// Returns the name's offset. The caller keeps the size below 4 GiB.
    pub fn add(&mut self, name: &[u8]) -> u32 {
        if self.open.len() >= BLOCK_BYTES {
            self.close_block();
        }
        let offset = self.size() as u32;
        self.open.extend_from_slice(name);
        self.open.push(0);
        offset
    }

    fn close_block(&mut self) {
        if self.compressor.is_none() && self.size() > PLAIN_BYTES {
            self.compressor = zstd::bulk::Compressor::new(FASTEST_LEVEL).ok();
        }
        let size = self.open.len() as u32;
        let packed = self.compressor.as_mut().and_then(|it| it.compress(&self.open).ok());
        self.blocks.push(Block {
            start: self.start,
            unpacked_size: packed.is_some().then_some(size),
            bytes: packed.as_deref().unwrap_or(&self.open).into(),
        });
        self.start += size;
        self.open.clear();
    }

    pub fn finish(mut self) -> PackedNames {
        self.close_block();
        self.blocks.shrink_to_fit();
        PackedNames(self.blocks)
    }
}

impl PackedNames {
    pub fn get(&self, offset: u32) -> Vec<u8> {
        let earlier = &self.0[..self.0.partition_point(|block| block.start <= offset)];
        let Some(block) = earlier.last() else { return Vec::new() };
        let Some(size) = block.unpacked_size else {
            return name_at(&block.bytes, offset - block.start).to_vec();
        };
        let unpacker = &mut *UNPACKER.lock();
        if unpacker.packed != *block.bytes {
            unpacker.names =
                unpacker.zstd.decompress(&block.bytes, size as usize).unwrap_or_default();
            unpacker.packed = block.bytes.to_vec();
        }
        name_at(&unpacker.names, offset - block.start).to_vec()
    }

    pub fn bytes(&self) -> usize {
        self.0.iter().map(|block| size_of::<Block>() + block.bytes.len()).sum()
    }
}
