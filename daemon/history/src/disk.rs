//! The bytes that all files share: a header, and then checksummed, compressed messages.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use prost::Message;

const MAGIC: [u8; 4] = *b"CGPH";
pub const VERSION: u32 = 2;
pub const HEADER_BYTES: u64 = 8;
/// A message's length and checksum.
pub const PREFIX_BYTES: u64 = 8;
const MAX_MESSAGE_BYTES: u64 = 64 << 20;
const COMPRESSION_LEVEL: i32 = 3;

/// Where files are read, which lets a caller put a deadline on that.
pub trait Disk {
    fn read(&self, path: &Path, ranges: &[Range<u64>]) -> io::Result<Vec<Vec<u8>>>;

    fn read_one(&self, path: &Path, range: Range<u64>) -> io::Result<Vec<u8>> {
        Ok(self.read(path, &[range])?.pop().unwrap_or_default())
    }
}

/// Blocks for as long as the file does.
pub struct PlainDisk;

impl Disk for PlainDisk {
    fn read(&self, path: &Path, ranges: &[Range<u64>]) -> io::Result<Vec<Vec<u8>>> {
        let file = File::open(path)?;
        let read = |range: &Range<u64>| {
            let mut bytes = vec![0; range.end.saturating_sub(range.start) as usize];
            file.read_exact_at(&mut bytes, range.start).map(|()| bytes)
        };
        ranges.iter().map(read).collect()
    }
}

pub fn damage(what: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, what.into())
}

pub fn contradiction() -> io::Error {
    damage("a part of it contradicts itself")
}

/// Whether reading again would end the same way.
pub fn is_damage(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::InvalidData | io::ErrorKind::UnexpectedEof)
}

pub fn describe_damage(path: &Path, error: &io::Error) -> String {
    let path = path.display();
    match error.kind() {
        io::ErrorKind::NotFound => {
            format!("The history file {path} was merged or removed during this query; ask again.")
        }
        _ => format!("The history file {path} is damaged, and some of it is missing: {error}."),
    }
}

pub fn header() -> Vec<u8> {
    [MAGIC, VERSION.to_le_bytes()].concat()
}

pub fn version_in(header: &[u8]) -> io::Result<u32> {
    let version = match header.as_chunks().0 {
        [MAGIC, version] => u32::from_le_bytes(*version),
        _ => return Err(damage("it does not start as a history file does")),
    };
    if !(1..=VERSION).contains(&version) {
        return Err(damage(format!("it has version {version}, which needs a newer cgperfd")));
    }
    Ok(version)
}

/// Refuses a range that no message in a file of that length can have.
pub fn check_range(range: Range<u64>, file_length: u64) -> io::Result<Range<u64>> {
    let fits = range.start <= range.end
        && range.end <= file_length
        && range.end - range.start <= MAX_MESSAGE_BYTES + PREFIX_BYTES;
    fits.then_some(range).ok_or_else(|| damage("it ends too soon"))
}

/// With its prefix.
pub fn packed_length(prefix: &[u8]) -> u64 {
    PREFIX_BYTES + prefix.first_chunk().map_or(0, |length| u32::from_le_bytes(*length)) as u64
}

#[derive(Default)]
pub struct Packer(zstd::zstd_safe::CCtx<'static>);

impl Packer {
    pub fn pack(&mut self, message: &impl Message) -> io::Result<Vec<u8>> {
        let plain = message.encode_to_vec();
        if plain.len() as u64 > MAX_MESSAGE_BYTES {
            return Err(io::Error::other("one window or rollup is over the limit of 64 MiB"));
        }
        let mut packed = Vec::with_capacity(zstd::zstd_safe::compress_bound(plain.len()));
        self.0
            .compress(&mut packed, &plain, COMPRESSION_LEVEL)
            .map_err(|code| io::Error::other(zstd::zstd_safe::get_error_name(code)))?;
        let prefix = [packed.len() as u32, crc32fast::hash(&packed)].map(u32::to_le_bytes);
        Ok([prefix.as_flattened(), &packed].concat())
    }
}

#[derive(Default)]
pub struct Unpacker {
    context: zstd::zstd_safe::DCtx<'static>,
    plain: Vec<u8>,
}

impl Unpacker {
    pub fn unpack<M: Message + Default>(&mut self, bytes: &[u8]) -> io::Result<M> {
        let (prefix, packed) = bytes.split_first_chunk::<8>().ok_or_else(contradiction)?;
        if prefix[4..] != crc32fast::hash(packed).to_le_bytes() {
            return Err(damage("a checksum is wrong"));
        }
        self.plain.clear();
        let size = zstd::zstd_safe::get_frame_content_size(packed).ok().flatten();
        self.plain.reserve_exact(size.unwrap_or(u64::MAX).min(MAX_MESSAGE_BYTES) as usize);
        self.context.decompress(&mut self.plain, packed).map_err(|_| contradiction())?;
        M::decode(&self.plain[..]).map_err(|_| contradiction())
    }
}
