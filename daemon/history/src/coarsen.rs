//! Merges an old hour's segments into one, whose windows last a minute.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::time::Duration;

use crate::segment::Writer;
use crate::store::{Grain, Segment, SegmentId};
use crate::{Span, Store, UnixMs, Window};

pub const UNFINISHED: &str = "unfinished";
const MINUTE: Duration = Duration::from_secs(60);

impl Window {
    /// Takes in the next window, or gives it back if that would blur a gap or a change of events.
    fn absorb(&mut self, next: Window) -> Option<Window> {
        let follows = self.span.end == next.span.start
            && self.span.start.floor(MINUTE) == next.span.start.floor(MINUTE);
        if !follows || self.columns != next.columns {
            return Some(next);
        }
        self.span.end = next.span.end;
        self.entries.extend(next.entries);
        for (task, more) in next.starvation {
            match self.starvation.iter_mut().find(|(known, _)| *known == task) {
                Some((_, known)) => known.add(&more),
                None => self.starvation.push((task, more)),
            }
        }
        self.notes.extend(next.notes);
        self.notes.dedup();
        next.losses
            .into_iter()
            .for_each(|(name, count)| *self.losses.entry(name).or_default() += count);
        None
    }
}

impl Store {
    /// Coarsens the first hour that is due and not spared. One with a damaged file is an error, and
    /// stays as it is.
    pub fn coarsen(
        &self,
        now: UnixMs,
        is_spared: &mut impl FnMut(&str, UnixMs) -> bool,
    ) -> io::Result<()> {
        let (horizon, hour) = (
            now.minus(self.retention.lock().coarsen_after).floor(Grain::Coarse.block()),
            Grain::Coarse.block(),
        );
        let due = self.contents().into_keys().find_map(|session| {
            let old = self.segments(&session, Span { start: UnixMs(0), end: horizon });
            let mut hours: Vec<_> = old
                .iter()
                .filter(|(id, _)| id.grain == Grain::Fine)
                .map(|(id, _)| id.start.floor(hour))
                .collect();
            hours.dedup();
            let start = hours.into_iter().find(|&start| !is_spared(&session, start))?;
            Some((session, Span { start, end: start.plus(hour) }))
        });
        let Some((session, span)) = due else { return Ok(()) };
        let (sources, unfinished) =
            (self.segments(&session, span), self.directory_of(&session).join(UNFINISHED));
        let merged = SegmentId { start: span.start, grain: Grain::Coarse };
        let file = File::options()
            .write(true)
            .create(true)
            .truncate(true)
            .mode(0o600)
            .open(&unfinished)?;
        let length =
            self.merge(&session, span, file).inspect_err(|_| drop(fs::remove_file(&unfinished)))?;
        fs::rename(unfinished, self.path_of(&session, merged))?;
        File::open(self.directory_of(&session))?.sync_all()?;

        // No query may see both.
        let mut sessions = self.sessions.lock();
        let segments = sessions.entry(session.clone()).or_default();
        segments.retain(|id, _| !id.span().overlaps(span));
        let end = sources.iter().map(|(_, source)| source.end).max().unwrap_or(span.end);
        segments.insert(merged, Segment::closed(length, end));
        drop(sessions);
        sources
            .into_iter()
            .filter(|(id, _)| *id != merged)
            .try_for_each(|(id, _)| fs::remove_file(self.path_of(&session, id)))
    }

    fn merge(&self, session: &str, span: Span, mut file: File) -> io::Result<u64> {
        let (mut writer, mut outcome, mut minute) = (Writer::default(), Ok(()), None::<Window>);
        let mut write = |mut window: Window| {
            window.compact();
            if outcome.is_ok() {
                outcome = writer.bytes_of(&window).and_then(|bytes| file.write_all(&bytes));
            }
        };
        let damage = self.select(session, span).read(|window| {
            let next = match &mut minute {
                Some(minute) => minute.absorb(window),
                None => Some(window),
            };
            next.and_then(|next| minute.replace(next)).into_iter().for_each(&mut write);
        });
        minute.into_iter().for_each(&mut write);
        damage.into_iter().next().map_or(outcome, |damage| Err(io::Error::other(damage)))?;
        file.sync_all().map(|()| writer.length)
    }
}
