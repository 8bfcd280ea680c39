//! Adds one session's windows to the store.

use std::fs::{DirBuilder, File};
use std::io;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Instant;

use crate::segment::Writer;
use crate::store::{Grain, Segment, SegmentId};
use crate::{Store, UnixMs, Window};

/// Bounds the memory that writing or reading a segment takes.
const MAX_DICTIONARY_ITEMS: usize = 1 << 17;

/// Writes all of the bytes at an offset.
pub type WriteAt = Box<dyn Fn(&Arc<File>, u64, Vec<u8>) -> io::Result<()> + Send>;

struct Open {
    id: SegmentId,
    file: Arc<File>,
    writer: Writer,
    end: UnixMs,
    serial: u64,
}

pub struct Appender {
    store: Arc<Store>,
    session: String,
    write_at: WriteAt,
    open: Option<Open>,
}

impl Appender {
    /// `session` must be fit to name a directory.
    pub fn new(store: &Arc<Store>, session: &str, write_at: WriteAt) -> Self {
        Self { store: store.clone(), session: session.to_owned(), write_at, open: None }
    }

    fn has_room(&self, open: &Open, window: &Window) -> bool {
        // Retention removes whole segments, so each is a small part of the store.
        let max_bytes = self.store.retention.lock().max_bytes / 16;
        let exists = self
            .store
            .sessions
            .lock()
            .get(&self.session)
            .is_some_and(|all| all.contains_key(&open.id));
        exists
            && (open.end..open.id.span().end).contains(&window.span.start)
            && open.writer.length < max_bytes
            && open.writer.encoder.items() < MAX_DICTIONARY_ITEMS
    }

    fn begin(&self, start: UnixMs) -> io::Result<Open> {
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(self.store.directory_of(&self.session))?;
        let mut id = SegmentId { start, grain: Grain::Fine };
        // A clock that was set back comes to the same times again.
        while self.store.path_of(&self.session, id).exists() {
            id.start.0 += 1;
        }
        let file = File::options()
            .write(true)
            .create_new(true)
            .mode(0o600)
            .open(self.store.path_of(&self.session, id))?;
        let serial = self.store.next_serial.fetch_add(1, Ordering::Relaxed);
        Ok(Open { id, file: Arc::new(file), writer: Writer::default(), end: start, serial })
    }

    /// A failure costs this window alone.
    pub fn append(&mut self, window: &Window) -> io::Result<()> {
        let open = self.open.take().filter(|open| self.has_room(open, window));
        let mut open = open.map_or_else(|| self.begin(window.span.start), Ok)?;
        let offset = open.writer.length;
        if let Err(error) = open
            .writer
            .bytes_of(window)
            .and_then(|bytes| (self.write_at)(&open.file, offset, bytes))
        {
            let _ = open.file.set_len(offset);
            if offset == 0 {
                self.store.remove(&self.session, open.id);
            }
            return Err(error);
        }
        let segment = Segment {
            length: open.writer.length,
            end: window.span.end,
            serial: open.serial,
            written: Some(Instant::now()),
        };
        self.store
            .sessions
            .lock()
            .entry(self.session.clone())
            .or_default()
            .insert(open.id, segment);
        self.open = Some(Open { end: window.span.end, ..open });
        self.store.trim(window.span.end);
        Ok(())
    }
}
