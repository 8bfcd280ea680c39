//! Follows a session's windows as they are written, reading each once.

use std::fs::File;

use crate::store::{SegmentId, describe_damage};
use crate::{Reader, Span, Store, UnixMs, Window};

pub struct Cursor {
    /// The end of the last window that it gave.
    pub position: UnixMs,
    /// The reader is gone after damage.
    open: Option<(SegmentId, Option<Reader<File>>)>,
}

impl Cursor {
    pub fn at(position: UnixMs) -> Self {
        Self { position, open: None }
    }

    /// After an error, which describes a damaged file, it goes on with the next file.
    pub fn next(&mut self, store: &Store, session: &str) -> Result<Option<Window>, String> {
        for (id, length) in store.segments(session, Span { start: self.position, end: UnixMs::MAX })
        {
            let path = store.path_of(session, id);
            if self.open.as_ref().is_none_or(|(open, _)| *open < id) {
                self.open = Some((id, None));
                self.open = Some((
                    id,
                    Some(Reader::new(
                        File::open(&path).map_err(|error| describe_damage(&path, &error))?,
                    )),
                ));
            }
            let Some((_, slot)) = self.open.as_mut().filter(|(open, _)| *open == id) else {
                continue;
            };
            while let Some(reader) = slot {
                match reader.next(length, self.position) {
                    Ok(Some(window)) if window.span.start >= self.position => {
                        self.position = window.span.end;
                        return Ok(Some(window));
                    }
                    Ok(Some(_)) => {}
                    Ok(None) => break,
                    Err(error) => {
                        *slot = None;
                        return Err(describe_damage(&path, &error));
                    }
                }
            }
        }
        Ok(None)
    }
}
