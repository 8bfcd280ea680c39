//! Reads a file of the state directory through the I/O pool, so that no read can hang its caller.

use std::fs::File;
use std::io::{self, BufReader, Read};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use crate::io_pool::{self, Closing, Resource};

const READ_AT_ONCE: usize = 256 << 10;

/// A stall is an error of the kind `TimedOut`.
pub struct Reader {
    file: Arc<Closing<File>>,
    offset: u64,
}

impl Reader {
    pub fn open(path: &Path) -> io::Result<BufReader<Self>> {
        let path = path.to_owned();
        let open =
            move || File::open(path).map(|file| Closing::new(Resource::StateDirectory, file));
        let file = Arc::new(io_pool::call(Resource::StateDirectory, open)??);
        Ok(BufReader::with_capacity(READ_AT_ONCE, Self { file, offset: 0 }))
    }
}

impl Read for Reader {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let (file, offset, mut bytes) = (self.file.clone(), self.offset, vec![0; into.len()]);
        let read = move || file.read_at(&mut bytes, offset).map(|count| (count, bytes));
        let (count, bytes) = io_pool::call(Resource::StateDirectory, read)??;
        into[..count].copy_from_slice(&bytes[..count]);
        self.offset += count as u64;
        Ok(count)
    }
}
