//! The directory of histories: which files there are, and which a range needs.

mod appender;
mod cursor;
mod file;
mod retention;
mod run;
mod selection;

use std::collections::{BTreeMap, VecDeque};
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicU64;
use std::time::Duration;

pub use appender::{Appender, WriteAt};
pub use cursor::Cursor;
pub use file::{RunId, StoredFile, Tier};
use parking_lot::Mutex;
pub use retention::{Protection, Retention};
pub use run::Run;
pub use selection::{RunFiles, Selection};

use crate::{Moment, SLOT, Span, UnixMs};

/// A rollup is written under this name, and renamed once it is whole.
pub const UNFINISHED: &str = "unfinished";

#[derive(Default)]
pub struct Session {
    pub runs: BTreeMap<RunId, Run>,
    /// Those of the last windows that were added.
    recent_starts: VecDeque<UnixMs>,
}

impl Session {
    fn heads(&self) -> impl Iterator<Item = &StoredFile> {
        self.runs.values().flat_map(Run::heads)
    }

    fn extent(&self) -> Option<Extent> {
        let start = self.heads().map(|file| file.span.start).min()?;
        Some(Extent { start, bytes: self.runs.values().map(Run::bytes).sum() })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Extent {
    pub start: UnixMs,
    pub bytes: u64,
}

/// How far back a report by function can be cut at multiples of `step`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Reach {
    pub step: Duration,
    pub start: UnixMs,
}

pub struct Store {
    root: PathBuf,
    pub(crate) sessions: Mutex<BTreeMap<String, Session>>,
    pub retention: Mutex<Retention>,
    next_serial: AtomicU64,
}

fn list(directory: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path())
}

/// Also clears away what a crash left half done.
fn scan(directory: &Path) -> Session {
    let _ = fs::remove_file(directory.join(UNFINISHED));
    let mut found: Vec<_> = list(directory).filter_map(|path| StoredFile::at(&path)).collect();
    found.sort_by_key(|(file, _)| (file.span.start, !file.is_coarse));

    let (mut session, mut last_coarse) = (Session::default(), None::<(Span, UnixMs)>);
    for (file, modified) in found {
        // Format 1 merged an hour's segments into one file, and removed them afterwards.
        let is_merged = |(hour, merged): (Span, UnixMs)| {
            (file.run, file.tier) == (RunId::FORMAT_1, Tier::SEGMENTS)
                && hour.contains(file.span.start)
                && merged >= modified
        };
        if file.is_coarse {
            last_coarse = Some((file.span, modified));
        } else if last_coarse.is_some_and(is_merged) {
            let _ = fs::remove_file(directory.join(file.name()));
            continue;
        }
        let run = session.runs.entry(file.run).or_default();
        run.add(file);
        run.has_unread_end |= file.has_slots();
    }
    session
}

impl Store {
    /// Nothing is made before the first window. No other process may use `root` meanwhile.
    pub fn open(root: &Path, retention: Retention) -> Self {
        let session = |path: PathBuf| Some((path.file_name()?.to_str()?.to_owned(), scan(&path)));
        let sessions = list(root).filter_map(session).filter(|(_, it)| !it.runs.is_empty());
        Self {
            root: root.to_owned(),
            sessions: Mutex::new(sessions.collect()),
            retention: Mutex::new(retention),
            next_serial: AtomicU64::new(1),
        }
    }

    pub(crate) fn directory_of(&self, session: &str) -> PathBuf {
        self.root.join(session)
    }

    pub(crate) fn path_of(&self, session: &str, file: &StoredFile) -> PathBuf {
        self.directory_of(session).join(file.name())
    }

    pub fn has(&self, session: &str) -> bool {
        self.sessions.lock().get(session).is_some_and(|it| it.heads().next().is_some())
    }

    pub fn contents(&self) -> BTreeMap<String, Extent> {
        let sessions = self.sessions.lock();
        sessions.iter().filter_map(|(name, it)| Some((name.clone(), it.extent()?))).collect()
    }

    /// Finest first. Each goes further back than the one before.
    pub fn reach(&self, session: &str) -> Vec<Reach> {
        let of_file = |file: &StoredFile| {
            let step = match file.tier {
                Tier::SEGMENTS if file.has_slots() => SLOT,
                Tier::SEGMENTS => Tier::MINUTES.facts().block,
                tier => tier.facts().block,
            };
            Reach { step, start: file.span.start }
        };
        let sessions = self.sessions.lock();
        let heads = sessions.get(session).into_iter().flat_map(Session::heads);
        let mut all: Vec<_> = heads.map(of_file).collect();
        all.sort_by_key(|it| (it.step, it.start));
        let mut earliest = UnixMs::MAX;
        all.retain(|it| {
            let goes_further = it.start < earliest;
            earliest = earliest.min(it.start);
            goes_further
        });
        all
    }

    pub(crate) fn segments(&self, session: &str, span: Span) -> Vec<StoredFile> {
        let sessions = self.sessions.lock();
        let runs = sessions.get(session).into_iter().flat_map(|it| it.runs.values());
        runs.flat_map(|run| run.shelf(Tier::SEGMENTS).overlapping(span)).copied().collect()
    }

    /// `file` must be the oldest of its tier in its run.
    fn remove(&self, name: &str, file: &StoredFile) {
        let mut sessions = self.sessions.lock();
        let Some(session) = sessions.get_mut(name) else { return };
        if !session.runs.get_mut(&file.run).is_some_and(|run| run.remove_head(file)) {
            return;
        }
        session.runs.retain(|_, run| run.is_claimed || run.heads().next().is_some());
        let is_last = session.runs.is_empty() && sessions.remove(name).is_some();
        drop(sessions);
        let _ = fs::remove_file(self.path_of(name, file));
        let _ = is_last.then(|| fs::remove_dir(self.directory_of(name)));
    }

    /// Puts the windows that have been written since the last call beyond the reach of a power cut.
    pub fn sync(&self) {
        let mut unsynced = Vec::new();
        for (name, session) in self.sessions.lock().iter_mut() {
            let files = session.runs.values_mut().flat_map(Run::take_unsynced);
            unsynced.extend(files.map(|file| (name.clone(), file)));
        }
        for (name, file) in unsynced {
            let paths = [self.path_of(&name, &file), self.directory_of(&name), self.root.clone()];
            let outcome = paths.iter().try_for_each(|path| File::open(path)?.sync_all());
            if let Some(error) =
                outcome.err().filter(|it| it.kind() != std::io::ErrorKind::NotFound)
            {
                tracing::warn!("cannot sync the history file {}: {error}", paths[0].display());
            }
        }
    }

    /// How long ago a window began: by the steady clock if this process wrote it, else by the wall clock.
    pub fn age_of(&self, session: &str, window: Span, now: Moment) -> Duration {
        match self.segments(session, window).into_iter().max_by_key(|it| it.serial) {
            Some(StoredFile { written: Some(written), recorded_until, .. }) => {
                now.steady.duration_since(written) + recorded_until.since(window.start)
            }
            _ => now.wall.since(window.start),
        }
    }

    /// How much of that time has only rollups left, and so no windows.
    pub fn coarsened_time(&self, session: &str, span: Span) -> Duration {
        let sessions = self.sessions.lock();
        let of_run = |run: &Run| {
            let coarsened = Span { start: UnixMs(0), end: run.shelf(Tier::SEGMENTS).first_start() };
            let wanted = span.overlap(coarsened);
            run.recorded_spans().map(|it| it.overlap(wanted).length()).sum::<Duration>()
        };
        sessions.get(session).into_iter().flat_map(|it| it.runs.values()).map(of_run).sum()
    }
}
