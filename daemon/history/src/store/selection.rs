//! The files that a range of time may need, as they were at one moment.

use std::path::PathBuf;

use super::{Store, StoredFile, Tier};
use crate::disk::describe_damage;
use crate::segment::Reader;
use crate::{PlainDisk, Span, UnixMs, Window};

#[derive(Clone)]
pub struct RunFiles {
    /// For each tier, oldest first.
    tiers: Vec<Vec<StoredFile>>,
    finer_from: Vec<UnixMs>,
}

impl RunFiles {
    pub fn overlapping(&self, tier: Tier, span: Span) -> impl Iterator<Item = &StoredFile> {
        let files = &self.tiers[tier.index()];
        // Segments of format 1 can overlap, so their ends are in no order.
        let first = match tier {
            Tier::SEGMENTS => 0,
            _ => files.partition_point(|it| it.span.end <= span.start),
        };
        let begun = files[first..].iter().take_while(move |it| it.span.start < span.end);
        begun.filter(move |it| it.span.overlaps(span))
    }

    /// From this time on, the tiers below have all that this one has.
    pub fn finer_from(&self, tier: Tier) -> UnixMs {
        self.finer_from[tier.index()]
    }
}

#[derive(Clone, Default)]
pub struct Selection {
    directory: PathBuf,
    span: Span,
    pub(crate) runs: Vec<RunFiles>,
    recent_starts: Vec<UnixMs>,
}

impl Store {
    /// It opens no file.
    pub fn select(&self, session: &str, span: Span) -> Selection {
        let mut selection =
            Selection { directory: self.directory_of(session), span, ..Selection::default() };
        let sessions = self.sessions.lock();
        let Some(session) = sessions.get(session) else { return selection };
        selection.recent_starts.extend(&session.recent_starts);
        for run in session.runs.values() {
            let files = |tier| run.shelf(tier).overlapping(span).copied().collect();
            selection.runs.push(RunFiles {
                tiers: Tier::all().map(files).collect(),
                finer_from: Tier::all().map(|tier| run.finer_from(tier)).collect(),
            });
        }
        selection
    }
}

impl Selection {
    pub(crate) fn path_of(&self, file: &StoredFile) -> PathBuf {
        self.directory.join(file.name())
    }

    /// For a window that was on its way to the disk a moment ago.
    pub(crate) fn has(&self, window: &Window) -> bool {
        self.recent_starts.contains(&window.span.start)
    }

    pub(crate) fn files(&self) -> impl Iterator<Item = &StoredFile> {
        self.runs.iter().flat_map(|run| run.tiers.iter().flatten())
    }

    /// Visits the windows that overlap its range and have not been coarsened. Returns a sentence for
    /// each file that could not be read to its end.
    pub fn read(&self, mut visit: impl FnMut(Window)) -> Vec<String> {
        let mut damage = Vec::new();
        for file in self.files().filter(|file| file.tier == Tier::SEGMENTS) {
            let mut reader = Reader::new(&self.path_of(file));
            loop {
                match reader.next(&PlainDisk, file.length, |span| span.overlaps(self.span)) {
                    Ok(Some(window)) if window.span.overlaps(self.span) => {
                        visit(reader.dictionary.to_window(window));
                    }
                    Ok(Some(window)) if window.span.start < self.span.end => {}
                    Ok(_) => break,
                    Err(error) => {
                        damage.push(describe_damage(reader.path(), &error));
                        break;
                    }
                }
            }
        }
        damage
    }
}
