//! Follows a session's windows in the order in which they were written, reading each once.

use std::path::Path;
use std::sync::atomic::Ordering;

use super::{RunId, Store, StoredFile};
use crate::disk::describe_damage;
use crate::segment::Reader;
use crate::{PlainDisk, Span, UnixMs, Window};

/// Sorts segments into the order in which they were begun.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Order {
    serial: u64,
    start: UnixMs,
    run: RunId,
    is_fine: bool,
}

impl Order {
    fn of(file: &StoredFile) -> Self {
        Self {
            serial: file.serial,
            start: file.span.start,
            run: file.run,
            is_fine: !file.is_coarse,
        }
    }
}

/// The segment that a cursor has come to.
struct Place {
    segment: Order,
    /// Windows that start before this are behind the cursor. After damage, all are.
    passed: UnixMs,
    reader: Option<Reader>,
}

pub struct Cursor {
    start: UnixMs,
    /// Segments from this one on were begun after the cursor, so all of their windows are new,
    /// whatever the clock said of them.
    first_new_serial: u64,
    place: Option<Place>,
}

impl Cursor {
    /// Of the windows that are in the store already, it gives those from `start` on.
    pub fn at(store: &Store, start: UnixMs) -> Self {
        Self { start, first_new_serial: store.next_serial.load(Ordering::Relaxed), place: None }
    }

    /// It keeps its place.
    pub fn free_memory(&mut self) {
        if let Some(place) = &mut self.place {
            place.reader = None;
        }
    }

    /// The segment that it is in, and those after it.
    fn segments_ahead(&self, store: &Store, session: &str) -> Vec<StoredFile> {
        let mut segments = store.segments(session, Span::ALL);
        segments.retain(|file| {
            let is_wanted = file.serial >= self.first_new_serial || file.span.end > self.start;
            is_wanted && self.place.as_ref().is_none_or(|at| Order::of(file) >= at.segment)
        });
        segments.sort_by_key(Order::of);
        segments
    }

    /// After an error, which describes a damaged file, it goes on with the next file.
    pub fn next(&mut self, store: &Store, session: &str) -> Result<Option<Window>, String> {
        for file in self.segments_ahead(store, session) {
            let segment = Order::of(&file);
            self.place.take_if(|place| place.segment != segment);
            let passed = if file.serial >= self.first_new_serial { UnixMs(0) } else { self.start };
            let place = self.place.get_or_insert(Place { segment, passed, reader: None });
            let path = store.path_of(session, &file);
            match place.next(&path, file.length) {
                Ok(None) => {}
                Ok(window) => return Ok(window),
                Err(error) => {
                    (place.passed, place.reader) = (UnixMs::MAX, None);
                    return Err(describe_damage(&path, &error));
                }
            }
        }
        Ok(None)
    }
}

impl Place {
    fn next(&mut self, path: &Path, length: u64) -> std::io::Result<Option<Window>> {
        if self.passed == UnixMs::MAX {
            return Ok(None);
        }
        let reader = self.reader.get_or_insert_with(|| Reader::new(path));
        let passed = self.passed;
        while let Some(window) = reader.next(&PlainDisk, length, |span| span.start >= passed)? {
            if window.span.start >= passed {
                self.passed = window.span.end;
                return Ok(Some(reader.dictionary.to_window(window)));
            }
        }
        Ok(None)
    }
}
