//! The bytes of a file, and a record of which were read.
//!
//! A table depends on nothing but the bytes that were read for it. So another file that has the same
//! bytes in those places has the same table, and one that merely claims the same build id has not.

use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::Arc;

use parking_lot::Mutex;

use crate::FileError;

const COMPARED_AT_ONCE: usize = 128 << 10;

/// Changes when a file is rewritten in place, or its inode number is used again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FileIdentity {
    pub device: u64,
    pub inode: u64,
    pub size: u64,
    modified: (i64, i64),
    /// Reproducible builds all have one time of modification.
    created: Option<std::time::SystemTime>,
}

impl FileIdentity {
    pub fn of(facts: &std::fs::Metadata) -> Self {
        Self {
            device: facts.dev(),
            inode: facts.ino(),
            size: facts.len(),
            modified: (facts.mtime(), facts.mtime_nsec()),
            created: facts.created().ok(),
        }
    }
}

/// A file in a container image's layer. Each container sees it with a [`FileIdentity`] of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct LayerFile {
    place_on_disk: u64,
    size: u64,
    /// Unlike the time of modification, no program can set these.
    changed: (i64, i64),
    created: std::time::SystemTime,
}

impl LayerFile {
    pub fn of(facts: &std::fs::Metadata, place_on_disk: u64) -> Option<Self> {
        let (changed, created) = ((facts.ctime(), facts.ctime_nsec()), facts.created().ok()?);
        Some(Self { place_on_disk, size: facts.len(), changed, created })
    }
}

/// A file, or an image in memory. Reads copy, so a file that shrinks gives an error and no signal.
pub trait Contents: Send + Sync {
    fn size(&self) -> io::Result<u64>;
    fn read_exact(&self, into: &mut [u8], offset: u64) -> io::Result<()>;

    /// False once it is no longer what was asked for.
    fn is_unchanged(&self) -> bool {
        true
    }
}

impl Contents for File {
    fn size(&self) -> io::Result<u64> {
        Ok(self.metadata()?.len())
    }

    fn read_exact(&self, into: &mut [u8], offset: u64) -> io::Result<()> {
        self.read_exact_at(into, offset)
    }
}

impl Contents for Vec<u8> {
    fn size(&self) -> io::Result<u64> {
        Ok(self.len() as u64)
    }

    fn read_exact(&self, into: &mut [u8], offset: u64) -> io::Result<()> {
        let part = self.get(offset as usize..).and_then(|rest| rest.get(..into.len()));
        into.copy_from_slice(part.ok_or(io::ErrorKind::UnexpectedEof)?);
        Ok(())
    }
}

#[derive(Clone, Copy)]
struct Read {
    offset: u64,
    size: u64,
}

#[derive(Default)]
struct ReadLog {
    reads: Vec<Read>,
    hasher: blake3::Hasher,
    has_passing_failure: bool,
}

/// All that was learnt of a file. Its size stands for the reads that ran past its end.
#[derive(Clone)]
pub struct Fingerprint {
    size: u64,
    reads: Vec<Read>,
    hash: blake3::Hash,
}

impl Fingerprint {
    pub fn bytes(&self) -> usize {
        size_of::<Self>() + size_of_val(&self.reads[..])
    }
}

pub struct Source {
    contents: Arc<dyn Contents>,
    size: u64,
    log: Mutex<ReadLog>,
}

impl Source {
    pub fn new(contents: Arc<dyn Contents>) -> Result<Self, FileError> {
        Ok(Self { size: contents.size()?, contents, log: Mutex::default() })
    }

    pub fn read(&self, offset: u64, size: u64) -> Option<Vec<u8>> {
        let mut bytes = vec![0; self.size_within(offset, size)?];
        self.read_into(&mut bytes, offset).map(|()| bytes)
    }

    /// `None` for a range that the file does not have.
    pub fn size_within(&self, offset: u64, size: u64) -> Option<usize> {
        (offset.checked_add(size)? <= self.size).then_some(size as usize)
    }

    pub fn read_into(&self, bytes: &mut [u8], offset: u64) -> Option<()> {
        let outcome = self.contents.read_exact(bytes, offset);
        let mut log = self.log.lock();
        if outcome.is_err() {
            log.has_passing_failure = true;
            return None;
        }
        log.reads.push(Read { offset, size: bytes.len() as u64 });
        log.hasher.update(bytes);
        Some(())
    }

    /// Something that should have been there could not be read.
    pub fn has_failed(&self) -> bool {
        self.log.lock().has_passing_failure
    }

    pub fn fingerprint(&self) -> Fingerprint {
        let log = self.log.lock();
        Fingerprint { size: self.size, reads: log.reads.clone(), hash: log.hasher.finalize() }
    }

    /// Of what has been read so far.
    pub fn hash(&self) -> blake3::Hash {
        self.log.lock().hasher.finalize()
    }

    pub fn matches(&self, other: &Fingerprint) -> bool {
        if self.size != other.size {
            return false;
        }
        let mut hasher = blake3::Hasher::new();
        let mut buffer = vec![0; COMPARED_AT_ONCE];
        for read in &other.reads {
            let end = read.offset + read.size;
            for offset in (read.offset..end).step_by(COMPARED_AT_ONCE) {
                let part = &mut buffer[..COMPARED_AT_ONCE.min((end - offset) as usize)];
                if self.contents.read_exact(part, offset).is_err() {
                    return false;
                }
                hasher.update(part);
            }
        }
        hasher.finalize() == other.hash
    }
}
