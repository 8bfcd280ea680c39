//! When files go. One whose sums are in a coarser file goes before any that is the last copy.

use std::cmp::Reverse;
use std::time::Duration;

use super::{Run, Session, Store, StoredFile, Tier};
use crate::{Span, UnixMs};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Retention {
    pub max_age: Duration,
    pub max_bytes: u64,
    /// Slots go at this age, even if there is room for them.
    pub coarsen_after: Option<Duration>,
}

/// What must not be coarsened while there is room.
#[derive(Clone, Copy, Debug)]
pub struct Protection {
    /// Windows that end after this.
    pub windows_from: UnixMs,
    /// Unless this is set, nothing counts as old.
    pub trusts_clock: bool,
}

struct Choice {
    session: String,
    file: StoredFile,
}

impl Session {
    /// What those of its tiers take whose files are of this kind.
    fn bytes_like(&self, file: &StoredFile) -> u64 {
        let shelves = self.runs.values().map(|run| run.shelf(file.tier));
        let alike = shelves
            .filter(|it| it.files.front().map(StoredFile::has_slots) == Some(file.has_slots()));
        alike.map(|shelf| shelf.bytes).sum()
    }
}

impl Store {
    /// The time after which the sessions together have recorded for `wanted`, if they have for so
    /// long. Gaps do not count, so a wall clock that jumps ahead makes nothing older.
    fn recorded_for(&self, wanted: Duration, now: UnixMs) -> Option<UnixMs> {
        let mut spans = Vec::new();
        for session in self.sessions.lock().values() {
            spans.extend(session.runs.values().flat_map(Run::recorded_spans));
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

    /// Of the oldest files of all tiers, the one with the lowest rank.
    fn choose<R: Ord>(
        &self,
        rank: impl Fn(&Session, &Run, &StoredFile) -> Option<R>,
    ) -> Option<Choice> {
        let sessions = self.sessions.lock();
        let mut ranked = Vec::new();
        for (name, session) in sessions.iter() {
            for run in session.runs.values() {
                ranked
                    .extend(run.heads().filter_map(|it| Some((rank(session, run, it)?, name, it))));
            }
        }
        let (_, name, file) = ranked.into_iter().min_by(|a, b| a.0.cmp(&b.0))?;
        Some(Choice { session: name.clone(), file: *file })
    }

    fn bytes(&self) -> u64 {
        self.sessions.lock().values().flat_map(|it| it.runs.values()).map(Run::bytes).sum()
    }

    fn slots_exceed_their_part(&self) -> bool {
        let max_bytes = self.retention.lock().max_bytes;
        let sessions = self.sessions.lock();
        let shelves = sessions.values().flat_map(|it| it.runs.values());
        let shelves = shelves.map(|run| run.shelf(Tier::SEGMENTS));
        let with_slots = shelves.filter(|it| it.files.front().is_some_and(StoredFile::has_slots));
        with_slots.map(|shelf| shelf.bytes).sum::<u64>() > max_bytes / 3
    }

    /// Among those that a coarser file stands in for, the oldest of the tier that is furthest over its
    /// claim.
    fn spare_file(&self, is_allowed: impl Fn(&StoredFile) -> bool) -> Option<Choice> {
        self.choose(|session, run, file| {
            let fullness = || session.bytes_like(file) / file.tier.facts().claim;
            (run.is_rolled(file) && is_allowed(file))
                .then(|| (Reverse(fullness()), file.span.start))
        })
    }

    /// Slots keep their third, however full the store is.
    fn spare_file_when_full(&self) -> Option<Choice> {
        let of_slots =
            self.slots_exceed_their_part().then(|| self.spare_file(StoredFile::has_slots));
        of_slots.flatten().or_else(|| self.spare_file(|file| !file.has_slots()))
    }

    /// A rollup goes as soon as part of it is too old, if finer files have the rest.
    fn expired_file(&self, expired_by: UnixMs) -> Option<Choice> {
        self.choose(|_, run, file| {
            let is_needless =
                file.span.start < expired_by && run.finer_from(file.tier) <= expired_by;
            (file.span.end <= expired_by || is_needless).then_some(Reverse(file.tier))
        })
    }

    fn discard(&self, Choice { session, file }: Choice, limit: &str) {
        let is_last_copy = |run: &Run| {
            let coarser = Tier::rollups().filter(|&tier| tier > file.tier);
            run.finer_from(file.tier) > file.span.start
                && coarser.into_iter().all(|tier| run.shelf(tier).first_start() > file.span.start)
        };
        let sessions = self.sessions.lock();
        let is_loss =
            sessions.get(&session).and_then(|it| it.runs.get(&file.run)).map(is_last_copy);
        drop(sessions);
        let Span { start, end } = file.span;
        if is_loss == Some(true) {
            tracing::info!(session, "removes the history of {start} to {end}, for {limit}");
        } else {
            tracing::debug!(session, "removes the history file {}, for {limit}", file.name());
        }
        self.remove(&session, &file);
    }

    /// Removes files until the rest are young and small enough.
    pub fn trim(&self, now: UnixMs) {
        let Retention { max_age, max_bytes, .. } = *self.retention.lock();
        // By the clock alone, which is quick to tell, a file is never younger than it is.
        if self.expired_file(now.minus(max_age)).is_some()
            && let Some(expired_by) = self.recorded_for(max_age, now)
        {
            while let Some(choice) = self.expired_file(expired_by) {
                self.discard(choice, "history.max_age");
            }
        }
        let oldest = || self.choose(|_, _, file| Some((file.span.end, file.tier)));
        while self.bytes() > max_bytes
            && let Some(choice) = self.spare_file_when_full().or_else(oldest)
        {
            self.discard(choice, "history.max_size");
        }
    }

    /// Removes detail that has had its time or its room, and no sums.
    pub fn coarsen(&self, now: UnixMs, protection: Protection) {
        let Retention { max_bytes, coarsen_after, .. } = *self.retention.lock();
        let is_free = |file: &StoredFile| file.span.end <= protection.windows_from;
        if let Some(age) = coarsen_after.filter(|_| protection.trusts_clock) {
            let is_old = |file: &StoredFile| file.span.end <= now.minus(age);
            while let Some(choice) =
                self.spare_file(|it| it.has_slots() && is_free(it) && is_old(it))
            {
                self.discard(choice, "history.coarsen_after");
            }
        }
        while self.slots_exceed_their_part()
            && let Some(choice) = self.spare_file(|file| file.has_slots() && is_free(file))
        {
            self.discard(choice, "history.max_size");
        }
        // This leaves room for the next windows and rollups.
        while self.bytes() > max_bytes - max_bytes / 32
            && let Some(choice) = self.spare_file_when_full()
        {
            self.discard(choice, "history.max_size");
        }
    }
}
