//! One run's files. Each tier loses only its oldest, so it is whole from its first file on.

use std::collections::VecDeque;
use std::time::Duration;

use super::file::{RunId, StoredFile, Tier};
use crate::{Span, UnixMs};

/// Few outlast their block, but a window can, and format 1 has segments of an hour.
const LONGEST_SEGMENT: Duration = Duration::from_hours(6);

/// The files of one tier, oldest first.
#[derive(Default)]
pub struct Shelf {
    pub files: VecDeque<StoredFile>,
    pub bytes: u64,
}

impl Shelf {
    pub fn first_start(&self) -> UnixMs {
        self.files.front().map_or(UnixMs::MAX, |file| file.span.start)
    }

    pub fn overlapping(&self, span: Span) -> impl Iterator<Item = &StoredFile> {
        let block = self.files.front().map(|file| file.tier.facts().block).unwrap_or_default();
        let from = span.start.minus(block.max(LONGEST_SEGMENT));
        let later = self.files.range(self.files.partition_point(|it| it.span.start < from)..);
        later
            .take_while(move |it| it.span.start < span.end)
            .filter(move |it| it.span.overlaps(span))
    }
}

#[derive(Default)]
pub struct Run {
    shelves: [Shelf; Tier::COUNT],
    /// No window that starts before this is still to come.
    pub frontier: UnixMs,
    /// Its last segment is from an earlier process, and may go on past the frontier.
    pub has_unread_end: bool,
    /// An appender is adding to it.
    pub is_claimed: bool,
    /// For each tier of rollups, the time before which there is nothing left to sum into it.
    rolled_until: [UnixMs; Tier::COUNT],
}

impl Run {
    pub fn shelf(&self, tier: Tier) -> &Shelf {
        &self.shelves[tier.index()]
    }

    pub fn rolled_until(&self, tier: Tier) -> UnixMs {
        self.rolled_until[tier.index()]
    }

    pub fn note_rolled(&mut self, tier: Tier, until: UnixMs) {
        let known = &mut self.rolled_until[tier.index()];
        *known = until.max(*known);
    }

    /// Whether the next tier has its sums, or had them until it was old enough to go.
    pub fn is_rolled(&self, file: &StoredFile) -> bool {
        file.tier.coarser().is_some_and(|tier| file.span.end <= self.rolled_until(tier))
    }

    pub fn heads(&self) -> impl Iterator<Item = &StoredFile> {
        self.shelves.iter().filter_map(|shelf| shelf.files.front())
    }

    pub fn bytes(&self) -> u64 {
        self.shelves.iter().map(|shelf| shelf.bytes).sum()
    }

    /// From this time on, the tiers below have all that this one has.
    pub fn finer_from(&self, tier: Tier) -> UnixMs {
        let finer = self.shelves[..tier.index()].iter();
        finer.map(Shelf::first_start).min().unwrap_or(UnixMs::MAX)
    }

    /// It must be the latest of its tier, and takes the place of one with the same name.
    pub fn add(&mut self, file: StoredFile) {
        let shelf = &mut self.shelves[file.tier.index()];
        let is_same = |it: &mut StoredFile| {
            (it.span.start, it.is_coarse) == (file.span.start, file.is_coarse)
        };
        if let Some(earlier) = shelf.files.pop_back_if(is_same) {
            shelf.bytes -= earlier.bytes_on_disk();
        }
        if let Some(before) = shelf.files.back_mut().filter(|it| it.has_slots()) {
            before.span.end = before.span.end.min(file.span.start);
            before.recorded_until = before.recorded_until.min(file.span.start);
        }
        shelf.bytes += file.bytes_on_disk();
        shelf.files.push_back(file);

        let mut sealed = file.span.start;
        if file.tier != Tier::SEGMENTS {
            sealed = file.tier.block_around(file.span.start).end;
            Tier::rollups().take(file.tier.index()).for_each(|it| self.note_rolled(it, sealed));
        }
        self.frontier =
            if file.run == RunId::FORMAT_1 { UnixMs::MAX } else { self.frontier.max(sealed) };
    }

    /// Returns whether `file` was still the oldest of its tier.
    pub fn remove_head(&mut self, file: &StoredFile) -> bool {
        let shelf = &mut self.shelves[file.tier.index()];
        let removed = shelf.files.pop_front_if(|head| head.name() == file.name());
        shelf.bytes -= removed.map_or(0, |it| it.bytes_on_disk());
        removed.is_some()
    }

    pub fn take_unsynced(&mut self) -> Vec<StoredFile> {
        let newest_first = self.shelves[Tier::SEGMENTS.index()].files.iter_mut().rev();
        let take = |file: &mut StoredFile| {
            (!std::mem::replace(&mut file.is_synced, true)).then_some(*file)
        };
        newest_first.map_while(take).collect()
    }

    /// The times that it has recorded, by the finest files that there are for each.
    pub fn recorded_spans(&self) -> impl Iterator<Item = Span> {
        Tier::all().flat_map(|tier| {
            let finer_from = self.finer_from(tier);
            let files = self.shelf(tier).files.iter();
            files.take_while(move |it| it.span.start < finer_from).map(move |it| Span {
                start: it.span.start,
                end: it.recorded_until.min(finer_from),
            })
        })
    }
}
