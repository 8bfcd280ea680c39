//! Answers a request from the coarsest files that have what it asks for.

mod blocks;
mod coverage;
mod groups;
mod naming;
mod request;
mod rollups;
mod shrinking;
mod table;
mod tasks;
mod windows;

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use cgperf_profile::Table;
pub use coverage::{Build, Coverage};
use groups::Groups;
pub use naming::{Symbolizer, Unresolved};
use request::Needs;
pub use request::{KEYS, Request, Steps};
use tasks::Chooser;

use crate::disk::{Unpacker, describe_damage};
use crate::rollup::Index;
use crate::segment::Reader;
use crate::store::{RunFiles, StoredFile, Tier};
use crate::{Column, Disk, SLOT, Selection, Span, Window};

/// For a range up to this long, stacks and lines that a rollup lacks are worth reading from the segments.
const LONGEST_RANGE_OF_WHOLE_STACKS: Duration = Duration::from_mins(16);

pub struct Sources<'a> {
    pub stored: &'a Selection,
    /// Windows that were in memory just before that selection was made.
    pub unwritten: &'a [Arc<Window>],
    pub disk: &'a dyn Disk,
    pub symbolizer: &'a dyn Symbolizer,
    /// Is told how much memory the query is about to have in all.
    pub reserve: &'a dyn Fn(usize),
}

pub struct Answer {
    pub table: Table,
    pub coverage: Coverage,
    /// A sentence for each file that could not be read to its end.
    pub damage: Vec<String>,
    /// Some file was removed meanwhile, so a new selection would give more.
    pub is_outdated: bool,
}

struct Summary<'a> {
    request: &'a Request,
    needs: Needs,
    /// The request's, in whole slots.
    span: Span,
    is_short: bool,
    sources: &'a Sources<'a>,
    chooser: Chooser,
    groups: Groups<'a>,
    coverage: Coverage,
    pending: Vec<blocks::Pending>,
    unpacker: Unpacker,
    damage: Vec<String>,
    is_outdated: bool,
}

/// If the request's query says not to proceed, the answer is void.
pub fn summarize(request: &Request, sources: &Sources<'_>) -> Answer {
    let needs = Needs::of(request);
    let recorded = |file: &StoredFile| Span { start: file.span.start, end: file.recorded_until };
    let stored = sources.stored.files().map(recorded).reduce(Span::hull).unwrap_or_default();
    let mut summary = Summary {
        request,
        needs,
        is_short: stored.overlap(request.span).length() <= LONGEST_RANGE_OF_WHOLE_STACKS,
        span: Span { start: request.span.start.floor(SLOT), end: request.span.end.floor(SLOT) },
        sources,
        chooser: Chooser::new(request),
        groups: Groups::new(request, needs),
        coverage: Coverage::default(),
        pending: Vec::new(),
        unpacker: Unpacker::default(),
        damage: Vec::new(),
        is_outdated: false,
    };
    for run in &sources.stored.runs {
        summary.read(run, Tier::COARSEST, Span::ALL);
    }
    summary.add_pending();
    for window in sources.unwritten.iter().filter(|it| !sources.stored.has(it)) {
        summary.add_unwritten(window);
    }

    let Summary { groups, mut coverage, damage, is_outdated, .. } = summary;
    let mut table = groups.into_table(&coverage.heading.columns, sources.symbolizer);
    coverage.finish(&mut table, request.query.has_code());
    Answer { table, coverage, damage, is_outdated }
}

impl Summary<'_> {
    fn proceeds(&self) -> bool {
        self.request.query.proceeds.as_ref().is_none_or(|it| it())
    }

    fn note_failure(&mut self, path: &Path, error: &io::Error) {
        self.is_outdated |= error.kind() == io::ErrorKind::NotFound;
        let sentence = describe_damage(path, error);
        if !self.damage.contains(&sentence) {
            self.damage.push(sentence);
        }
    }

    /// Call it only between two blocks or windows. `held` is what the file that is being read takes.
    fn keep_to_budget(&mut self, held: usize) {
        self.groups.keep_to_budget();
        (self.sources.reserve)(self.groups.bytes() + held);
    }

    /// Sums the run's windows that start within `part`, from files of that tier or finer ones.
    fn read(&mut self, run: &RunFiles, tier: Tier, part: Span) {
        let Some(finer) = tier.finer() else { return self.read_segments(run, part) };
        let mut done = part.start;
        for file in run.overlapping(tier, part.overlap(self.span)) {
            self.read(run, finer, Span { start: done, end: file.span.start });
            let has_finer = run.finer_from(tier) <= file.span.start.max(self.span.start);
            if !self.read_rollup(run, file, has_finer) {
                self.read(run, finer, file.span);
            }
            done = file.span.end;
        }
        self.read(run, finer, Span { start: done, end: part.end });
    }
}

impl Selection {
    /// Those of its latest file that can be read, and whether that has counts and no samples.
    pub fn latest_columns(&self, disk: &dyn Disk) -> Option<(Vec<Column>, bool)> {
        let is_counting = |samples: Vec<u64>| !samples.is_empty() && crate::sums::is_zero(&samples);
        let mut files: Vec<_> = self.files().collect();
        files.sort_by_key(|file| file.span.start);
        files.into_iter().rev().find_map(|file| {
            let path = self.path_of(file);
            if file.tier == Tier::SEGMENTS {
                let window = Reader::new(&path).next(disk, file.length, |_| true).ok()??;
                let samples = window.rows.iter().map(|(_, counts)| counts[0]).collect();
                return Some((window.heading.columns, is_counting(samples)));
            }
            let index = Index::read(disk, &path, file.length, &mut Unpacker::default()).ok()?;
            let rows = index.blocks.iter().flat_map(|block| block.totals.iter());
            let samples = rows.map(|(_, counts)| counts[0]).collect();
            Some((index.heading.columns, is_counting(samples)))
        })
    }
}
