//! Adds one session's windows to the store.

use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Instant;

use super::{Run, RunId, Store, StoredFile, Tier};
use crate::disk::is_damage;
use crate::segment::{Reader, Writer};
use crate::{PlainDisk, Span, UnixMs, Window};

/// Bounds the memory that writing or reading a segment takes.
const MAX_DICTIONARY_ITEMS: usize = 1 << 20;
/// A segment with more ends with its minute, since a reader must take in all of the dictionary that
/// comes before the window it wants.
const LARGE_DICTIONARY_ITEMS: usize = 1 << 16;
/// More than can wait for the disk while a query starts.
const RECENT_WINDOWS: usize = 256;

/// Writes all of the bytes at an offset.
pub type WriteAt = Box<dyn Fn(&Arc<File>, u64, Vec<u8>) -> io::Result<()> + Send>;

struct Open {
    stored: StoredFile,
    file: Arc<File>,
    writer: Writer,
}

pub struct Appender {
    store: Arc<Store>,
    session: String,
    write_at: WriteAt,
    claimed: Option<RunId>,
    open: Option<Open>,
}

impl Drop for Appender {
    fn drop(&mut self) {
        self.release();
    }
}

impl Appender {
    /// `session` must be fit to name a directory.
    pub fn new(store: &Arc<Store>, session: &str, write_at: WriteAt) -> Self {
        let session = session.to_owned();
        Self { store: store.clone(), session, write_at, claimed: None, open: None }
    }

    /// What it holds in memory between windows.
    pub fn bytes(&self) -> usize {
        self.open.as_ref().map_or(0, |open| open.writer.bytes())
    }

    fn with_run<T>(&self, run: RunId, visit: impl FnOnce(&mut Run) -> T) -> Option<T> {
        self.store.sessions.lock().get_mut(&self.session)?.runs.get_mut(&run).map(visit)
    }

    fn release(&mut self) {
        if let Some(run) = self.claimed.take() {
            self.with_run(run, |run| run.is_claimed = false);
        }
    }

    fn has_room(&self, Open { stored, writer, .. }: &Open, window: &Window) -> bool {
        // Retention removes whole segments, so each is a small part of the store.
        let max_bytes = self.store.retention.lock().max_bytes / 32;
        let exists = self.with_run(stored.run, |run| {
            let last = run.shelf(Tier::SEGMENTS).files.back();
            last.is_some_and(|last| last.span.start == stored.span.start)
        });
        let start = window.span.start;
        let is_new_minute = Tier::MINUTES.block_around(start).start == start;
        exists == Some(true)
            && (stored.span.end..Tier::SEGMENTS.block_around(stored.span.start).end)
                .contains(&start)
            && writer.length < max_bytes
            && writer.items()
                < if is_new_minute { LARGE_DICTIONARY_ITEMS } else { MAX_DICTIONARY_ITEMS }
    }

    /// Finds out where the runs of earlier processes end.
    fn read_ends(&self) -> io::Result<()> {
        let sessions = self.store.sessions.lock();
        let runs = sessions.get(&self.session).into_iter().flat_map(|it| it.runs.values());
        let last_of = |run: &Run| run.shelf(Tier::SEGMENTS).files.back().copied();
        let unread: Vec<_> = runs.filter(|run| run.has_unread_end).filter_map(last_of).collect();
        drop(sessions);

        for file in unread {
            let mut reader = Reader::new(&self.store.path_of(&self.session, &file));
            // No other segment may have its name, even if it is empty.
            let mut end = UnixMs(file.span.start.0 + 1);
            loop {
                match reader.next(&PlainDisk, file.length, |_| false) {
                    Ok(Some(window)) => end = end.max(window.span.end),
                    Err(error) if !is_damage(&error) && error.kind() != io::ErrorKind::NotFound => {
                        return Err(error);
                    }
                    _ => break,
                }
            }
            self.with_run(file.run, |run| {
                run.frontier = run.frontier.max(end);
                run.has_unread_end = false;
            });
        }
        Ok(())
    }

    /// The run that has come closest to `start` without passing it, or else a new one.
    fn claim_run(&mut self, start: UnixMs) -> RunId {
        self.release();
        let mut sessions = self.store.sessions.lock();
        let runs = &mut sessions.entry(self.session.clone()).or_default().runs;
        let open = runs.iter().filter(|(_, run)| !run.is_claimed && run.frontier <= start);
        let closest = open.max_by_key(|(_, run)| run.frontier).map(|(id, _)| *id);
        let last = runs.last_key_value().map_or(RunId::FORMAT_1, |(id, _)| *id);
        let id = closest.unwrap_or(RunId(last.0.saturating_add(1)));
        runs.entry(id).or_default().is_claimed = true;
        *self.claimed.insert(id)
    }

    fn begin(&mut self, start: UnixMs) -> io::Result<Open> {
        self.read_ends()?;
        let run = self.claim_run(start);
        let stored = StoredFile {
            serial: self.store.next_serial.fetch_add(1, Ordering::Relaxed),
            is_synced: false,
            ..StoredFile::new(run, Tier::SEGMENTS, Span { start, end: start }, 0)
        };
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(self.store.directory_of(&self.session))?;
        let file = File::options()
            .write(true)
            .create_new(true)
            .mode(0o600)
            .open(self.store.path_of(&self.session, &stored))?;
        Ok(Open { stored, file: Arc::new(file), writer: Writer::default() })
    }

    /// A failure costs this window alone.
    pub fn append(&mut self, window: &Window) -> io::Result<()> {
        let open = self.open.take().filter(|open| self.has_room(open, window));
        let mut open = open.map_or_else(|| self.begin(window.span.start), Ok)?;
        let offset = open.writer.length;
        let bytes = open.writer.bytes_of(window);
        if let Err(error) = bytes.and_then(|bytes| (self.write_at)(&open.file, offset, bytes)) {
            let _ = match offset {
                0 => fs::remove_file(self.store.path_of(&self.session, &open.stored)),
                _ => open.file.set_len(offset),
            };
            return Err(error);
        }

        open.stored.span.end = window.span.end;
        open.stored.recorded_until = window.span.end;
        open.stored.length = open.writer.length;
        open.stored.written = Some(Instant::now());
        let mut sessions = self.store.sessions.lock();
        let session = sessions.entry(self.session.clone()).or_default();
        let run = session.runs.entry(open.stored.run).or_default();
        run.add(open.stored);
        run.frontier = run.frontier.max(window.span.end);
        session.recent_starts.truncate(RECENT_WINDOWS);
        session.recent_starts.push_front(window.span.start);
        drop(sessions);

        self.open = Some(open);
        self.store.trim(window.span.end);
        Ok(())
    }
}
