//! When segments go.

use std::cmp::Reverse;
use std::time::Duration;

use crate::store::SegmentId;
use crate::{Span, Store, UnixMs};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Retention {
    pub max_age: Duration,
    pub max_bytes: u64,
    pub coarsen_after: Duration,
}

struct Oldest {
    session: String,
    id: SegmentId,
    length: u64,
}

impl Store {
    /// The time after which the sessions together have recorded for `wanted`, if they have for so
    /// long. Gaps do not count, so a wall clock that jumps ahead makes nothing older.
    fn recorded_for(&self, wanted: Duration, now: UnixMs) -> Option<UnixMs> {
        let mut spans = Vec::new();
        for segments in self.sessions.lock().values() {
            spans.extend(segments.iter().map(|(id, it)| Span { start: id.start, end: it.end }));
        }
        spans.sort_by_key(|span| Reverse(span.end));
        let (mut left, mut counted_from) = (wanted, now);
        for span in spans {
            let uncounted = Span { start: span.start, end: span.end.min(counted_from) };
            if uncounted.length() >= left {
                return Some(uncounted.end.minus(left));
            }
            left -= uncounted.length();
            counted_from = counted_from.min(span.start);
        }
        None
    }

    fn oldest(&self) -> Option<Oldest> {
        let sessions = self.sessions.lock();
        let firsts = sessions.iter().filter_map(|(session, segments)| {
            let (&id, segment) = segments.first_key_value()?;
            Some(Oldest { session: session.clone(), id, length: segment.length })
        });
        firsts.min_by_key(|first| first.id)
    }

    /// Removes the oldest segments until the rest are young and small enough.
    pub fn trim(&self, now: UnixMs) {
        let Retention { max_age, max_bytes, .. } = *self.retention.lock();
        let mut bytes: u64 = self.contents().values().map(|(_, bytes)| bytes).sum();
        let expired_by = self.recorded_for(max_age, now);
        while let Some(Oldest { session, id, length }) = self.oldest() {
            let limit = if expired_by.is_some_and(|time| id.span().end <= time) {
                "history.max_age"
            } else if bytes > max_bytes {
                "history.max_size"
            } else {
                return;
            };
            tracing::info!(session, "removes the history file of {}, for {limit}", id.start);
            self.remove(&session, id);
            bytes = bytes.saturating_sub(length);
        }
    }
}
