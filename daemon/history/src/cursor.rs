//! Follows a session's windows in the order in which they were written, reading each once.

use std::fs::File;
use std::sync::atomic::Ordering;

use crate::store::{Segment, SegmentId, describe_damage};
use crate::{Reader, Span, Store, UnixMs, Window};

/// The segment that a cursor has come to.
struct Place {
    serial: u64,
    id: SegmentId,
    /// Windows that start before this are behind the cursor. After damage, all are.
    passed: UnixMs,
    reader: Option<Reader<File>>,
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
    pub fn close_file(&mut self) {
        if let Some(place) = &mut self.place {
            place.reader = None;
        }
    }

    /// The segment that it is in, and those after it.
    fn segments_ahead(&self, store: &Store, session: &str) -> Vec<(SegmentId, Segment)> {
        let mut segments = store.segments(session, Span::ALL);
        segments.retain(|(id, segment)| {
            let is_wanted = segment.serial >= self.first_new_serial || id.span().end > self.start;
            let place = self.place.as_ref();
            is_wanted && place.is_none_or(|at| (segment.serial, *id) >= (at.serial, at.id))
        });
        segments.sort_by_key(|(id, segment)| (segment.serial, *id));
        segments
    }

    /// After an error, which describes a damaged file, it goes on with the next file.
    pub fn next(&mut self, store: &Store, session: &str) -> Result<Option<Window>, String> {
        for (id, Segment { serial, length, .. }) in self.segments_ahead(store, session) {
            self.place.take_if(|place| place.id != id);
            let passed = if serial >= self.first_new_serial { UnixMs(0) } else { self.start };
            let place = self.place.get_or_insert(Place { serial, id, passed, reader: None });
            let path = store.path_of(session, id);
            match place.next(&path, length) {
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
    fn next(&mut self, path: &std::path::Path, length: u64) -> std::io::Result<Option<Window>> {
        if self.passed == UnixMs::MAX {
            return Ok(None);
        }
        let reader = match &mut self.reader {
            Some(reader) => reader,
            closed => closed.insert(Reader::new(File::open(path)?)),
        };
        while let Some(window) = reader.next(length, self.passed)? {
            if window.span.start >= self.passed {
                self.passed = window.span.end;
                return Ok(Some(window));
            }
        }
        Ok(None)
    }
}
