//! A segment's bytes: a header, then a checksummed and compressed record for each window.

use std::io::{self, Read};

use prost::Message;

use crate::record::{Decoder, Encoder, Record};
use crate::{UnixMs, Window};

const MAGIC: [u8; 4] = *b"CGPH";
const VERSION: u32 = 1;
const MAX_RECORD_BYTES: u64 = 64 << 20;
const COMPRESSION_LEVEL: i32 = 3;

#[derive(Default)]
pub struct Writer {
    pub encoder: Encoder,
    /// The length of all that it has returned.
    pub length: u64,
}

impl Writer {
    /// The next bytes of the segment.
    pub fn bytes_of(&mut self, window: &Window) -> io::Result<Vec<u8>> {
        let record = self.encoder.encode(window).encode_to_vec();
        if record.len() as u64 > MAX_RECORD_BYTES {
            return Err(io::Error::other("one window is over the limit of 64 MiB"));
        }
        let packed = zstd::bulk::compress(&record, COMPRESSION_LEVEL)?;
        let header = [MAGIC, VERSION.to_le_bytes()].into_iter().filter(|_| self.length == 0);
        let frame = [packed.len() as u32, crc32fast::hash(&packed)].map(u32::to_le_bytes);
        let bytes: Vec<_> = header.chain(frame).flatten().chain(packed).collect();
        self.length += bytes.len() as u64;
        Ok(bytes)
    }
}

pub struct Reader<R> {
    source: R,
    decoder: Decoder,
    offset: u64,
}

impl<R: Read> Reader<R> {
    pub fn new(source: R) -> Self {
        Self { source, decoder: Decoder::default(), offset: 0 }
    }

    fn read(&mut self, count: u64, length: u64) -> io::Result<Vec<u8>> {
        if count > length.saturating_sub(self.offset).min(MAX_RECORD_BYTES) {
            return Err(io::Error::other("it ends in the middle of a window"));
        }
        let mut bytes = vec![0; count as usize];
        self.offset += count;
        self.source.read_exact(&mut bytes).map(|()| bytes)
    }

    fn two_words(&mut self, length: u64) -> io::Result<[[u8; 4]; 2]> {
        self.read(8, length).map(|bytes| [0, 1].map(|word| bytes.as_chunks().0[word]))
    }

    /// The next window in the segment's first `length` bytes. One that ends by `skip_until` has no
    /// entries. Nothing can be read after an error.
    pub fn next(&mut self, length: u64, skip_until: UnixMs) -> io::Result<Option<Window>> {
        if self.offset == 0 && length > 0 {
            match self.two_words(length)? {
                [MAGIC, version] if version == VERSION.to_le_bytes() => {}
                [MAGIC, version] => {
                    let version = u32::from_le_bytes(version);
                    return Err(io::Error::other(format!(
                        "it has version {version}, which needs a newer cgperfd"
                    )));
                }
                _ => return Err(io::Error::other("it does not start as a segment does")),
            }
        }
        if self.offset >= length {
            return Ok(None);
        }
        let [size, checksum] = self.two_words(length)?.map(u32::from_le_bytes);
        let (packed, mut record) = (self.read(size.into(), length)?, Vec::new());
        if crc32fast::hash(&packed) != checksum {
            return Err(io::Error::other("a window's checksum is wrong"));
        }
        zstd::Decoder::with_buffer(&packed[..])?.take(MAX_RECORD_BYTES).read_to_end(&mut record)?;
        let window = Record::decode(&record[..])
            .ok()
            .and_then(|record| self.decoder.decode(record, skip_until));
        window.map(Some).ok_or(io::Error::other("a window contradicts itself"))
    }
}
