//! Reads many blocks, and decodes them on a second thread while the first uses them.

use std::io;
use std::ops::{ControlFlow, Range};
use std::sync::mpsc;
use std::thread;

use hashbrown::HashMap;

use super::{Block, BlockEntry, Index, Part};
use crate::Disk;
use crate::disk::Unpacker;

/// Each read of a file costs a trip to another thread, so it is for many blocks.
const BYTES_AT_ONCE: u64 = 2 << 20;
const DECODED_AHEAD: usize = 3;

#[derive(Clone, Copy)]
pub struct Wanted<'a> {
    pub index: &'a Index,
    pub entry: &'a BlockEntry,
}

/// The bytes of each of a block's parts.
type Packed = io::Result<Vec<Vec<u8>>>;

fn copy_of(error: &io::Error) -> io::Error {
    io::Error::new(error.kind(), error.to_string())
}

/// The first blocks, and at least one.
fn read_some(disk: &dyn Disk, wanted: &[Wanted<'_>], parts: &[Part]) -> Vec<Packed> {
    let (mut ranges, mut size, mut count) = (HashMap::<_, Vec<Range<u64>>>::new(), 0, 0);
    while let Some(Wanted { index, entry }) = wanted.get(count).filter(|_| size < BYTES_AT_ONCE) {
        size += entry.ranges(parts).map(|range| range.end - range.start).sum::<u64>();
        ranges.entry(index.path()).or_default().extend(entry.ranges(parts));
        count += 1;
    }
    let read = |(path, ranges): (_, Vec<_>)| (path, disk.read(path, &ranges).map(Vec::into_iter));
    let mut files: HashMap<_, _> = ranges.into_iter().map(read).collect();
    let take = |block: &Wanted<'_>| match files.get_mut(block.index.path())? {
        Ok(bytes) => Some(Ok(bytes.take(parts.len()).collect())),
        Err(error) => Some(Err(copy_of(error))),
    };
    wanted[..count].iter().filter_map(take).collect()
}

/// Calls `visit` with each block's place in `wanted`, in that order.
pub fn read_ahead(
    disk: &dyn Disk,
    wanted: &[Wanted<'_>],
    parts: &[Part],
    mut visit: impl FnMut(usize, io::Result<Block>) -> ControlFlow<()>,
) {
    thread::scope(|scope| {
        let (to_decoder, packed) = mpsc::channel::<Vec<Packed>>();
        let (from_decoder, decoded) = mpsc::sync_channel(DECODED_AHEAD);
        let decode = move || {
            let mut unpacker = Unpacker::default();
            wanted.iter().zip(packed.into_iter().flatten()).try_for_each(|(block, bytes)| {
                let unpack = |bytes: Vec<_>| block.index.unpack_block(parts, &bytes, &mut unpacker);
                from_decoder.send(bytes.and_then(unpack)).ok()
            })
        };
        let decoder =
            thread::Builder::new().name("cgperf-decode".into()).spawn_scoped(scope, decode);

        let mut sent = 0;
        for place in 0..wanted.len() {
            // The decoder never has to wait for the disk.
            if sent < wanted.len() && sent <= place + 2 * DECODED_AHEAD {
                let some = read_some(disk, &wanted[sent..], parts);
                sent += some.len();
                let _ = to_decoder.send(some);
            }
            let block = match &decoder {
                Ok(_) => decoded.recv().unwrap_or_else(|error| Err(io::Error::other(error))),
                Err(error) => Err(copy_of(error)),
            };
            if visit(place, block).is_break() {
                return;
            }
        }
    });
}
