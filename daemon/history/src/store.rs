//! The directory of segments: which there are, and which a range needs.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicU64;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::{Moment, Reader, Retention, Span, UnixMs, Window};

/// Every window of a segment starts in the same aligned block of time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Grain {
    Coarse,
    Fine,
}

impl Grain {
    pub fn block(self) -> Duration {
        Duration::from_secs(if self == Self::Fine { 600 } else { 3600 })
    }

    fn extension(self) -> &'static str {
        if self == Self::Fine { "seg" } else { "coarse" }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SegmentId {
    pub start: UnixMs,
    pub grain: Grain,
}

impl SegmentId {
    fn of(path: &Path) -> Option<Self> {
        let (start, extension) = path.file_name()?.to_str()?.split_once('.')?;
        let grain = [Grain::Fine, Grain::Coarse]
            .into_iter()
            .find(|grain| grain.extension() == extension)?;
        Some(Self { start: UnixMs(start.parse().ok()?), grain })
    }

    pub fn span(self) -> Span {
        Span {
            start: self.start,
            end: self.start.floor(self.grain.block()).plus(self.grain.block()),
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Segment {
    pub length: u64,
    /// Of its last window, as far as that is known without reading it.
    pub end: UnixMs,
    /// The order in which this run began them, which is not that of their times once the clock
    /// has been set back. It is 0 for the others.
    pub serial: u64,
    /// When this run wrote its last window.
    pub written: Option<Instant>,
}

impl Segment {
    /// One that this run has not appended to.
    pub fn closed(length: u64, end: UnixMs) -> Self {
        Self { length, end, serial: 0, written: None }
    }
}

pub type Segments = BTreeMap<SegmentId, Segment>;

pub struct Store {
    root: PathBuf,
    pub(crate) sessions: Mutex<BTreeMap<String, Segments>>,
    pub retention: Mutex<Retention>,
    pub(crate) next_serial: AtomicU64,
}

fn list(directory: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path())
}

/// Also finishes a coarsening that was cut short.
fn scan(directory: &Path) -> Segments {
    let _ = fs::remove_file(directory.join(crate::coarsen::UNFINISHED));
    let describe = |path: PathBuf| {
        let stat = path.metadata().ok().filter(fs::Metadata::is_file)?;
        Some((SegmentId::of(&path)?, (stat.len(), stat.modified().ok()?, path)))
    };
    let found: BTreeMap<_, _> = list(directory).filter_map(describe).collect();
    let mut segments = Segments::new();
    for (&id, (length, modified, path)) in &found {
        let merged = found
            .get(&SegmentId { start: id.start.floor(Grain::Coarse.block()), grain: Grain::Coarse });
        if id.grain == Grain::Fine && merged.is_some_and(|(_, written, _)| written >= modified) {
            let _ = fs::remove_file(path);
        } else {
            let end = UnixMs::of(*modified).clamp(id.start, id.span().end);
            segments.insert(id, Segment::closed(*length, end));
        }
    }
    segments
}

impl Store {
    /// Nothing is made before the first window. No other process may use `root` meanwhile.
    pub fn open(root: &Path, retention: Retention) -> Self {
        let session = |path: PathBuf| Some((path.file_name()?.to_str()?.to_owned(), scan(&path)));
        let sessions =
            list(root).filter_map(session).filter(|(_, segments)| !segments.is_empty()).collect();
        Self {
            root: root.to_owned(),
            sessions: Mutex::new(sessions),
            retention: Mutex::new(retention),
            next_serial: AtomicU64::new(1),
        }
    }

    pub(crate) fn directory_of(&self, session: &str) -> PathBuf {
        self.root.join(session)
    }

    pub(crate) fn path_of(&self, session: &str, id: SegmentId) -> PathBuf {
        self.directory_of(session).join(format!("{}.{}", id.start.0, id.grain.extension()))
    }

    pub fn has(&self, session: &str) -> bool {
        self.sessions.lock().contains_key(session)
    }

    /// Each session with its earliest time and its bytes.
    pub fn contents(&self) -> BTreeMap<String, (UnixMs, u64)> {
        let describe = |(name, segments): (&String, &Segments)| {
            let bytes = segments.values().map(|segment| segment.length).sum();
            Some((name.clone(), (segments.first_key_value()?.0.start, bytes)))
        };
        self.sessions.lock().iter().filter_map(describe).collect()
    }

    pub(crate) fn segments(&self, session: &str, span: Span) -> Vec<(SegmentId, Segment)> {
        let from =
            SegmentId { start: span.start.floor(Grain::Coarse.block()), grain: Grain::Coarse };
        let sessions = self.sessions.lock();
        let later = sessions.get(session).into_iter().flat_map(|segments| segments.range(from..));
        later
            .take_while(|(id, _)| id.start < span.end)
            .filter(|(id, _)| id.span().end > span.start)
            .map(|(id, segment)| (*id, *segment))
            .collect()
    }

    /// The windows that overlap `span` and have been written by now. It opens no file.
    pub fn select(&self, session: &str, span: Span) -> Selection {
        let files = self
            .segments(session, span)
            .into_iter()
            .map(|(id, segment)| (self.path_of(session, id), segment.length));
        Selection { files: files.collect(), span }
    }

    /// A window of the session's last segment that can be read.
    pub fn recent_window(&self, session: &str) -> Option<Window> {
        let first_of = |(id, Segment { length, .. })| {
            Reader::new(File::open(self.path_of(session, id)).ok()?)
                .next(length, UnixMs::MAX)
                .ok()?
        };
        self.segments(session, Span::ALL).into_iter().rev().find_map(first_of)
    }

    pub(crate) fn remove(&self, session: &str, id: SegmentId) {
        let mut sessions = self.sessions.lock();
        sessions.get_mut(session).and_then(|segments| segments.remove(&id));
        sessions.retain(|_, segments| !segments.is_empty());
        let is_last = !sessions.contains_key(session);
        drop(sessions);
        let _ = fs::remove_file(self.path_of(session, id));
        let _ = is_last.then(|| fs::remove_dir(self.directory_of(session)));
    }

    /// How long ago a window began: by the steady clock if this run wrote it, else by the wall clock.
    pub fn age_of(&self, session: &str, window: Span, now: Moment) -> Duration {
        let holder = self.segments(session, window).into_iter().max_by_key(|(_, it)| it.serial);
        match holder {
            Some((_, Segment { written: Some(written), end, .. })) => {
                now.steady.duration_since(written) + end.since(window.start)
            }
            _ => now.wall.since(window.start),
        }
    }
}

#[derive(Clone, Default)]
pub struct Selection {
    files: Vec<(PathBuf, u64)>,
    span: Span,
}

pub(crate) fn describe_damage(path: &Path, error: &io::Error) -> String {
    let path = path.display();
    match error.kind() {
        io::ErrorKind::NotFound => {
            format!("The history file {path} was merged or removed during this query; ask again.")
        }
        _ => format!(
            "The history file {path} is damaged, and its later windows are missing: {error}."
        ),
    }
}

impl Selection {
    /// Returns a sentence for each file that could not be read to its end.
    pub fn read(&self, visit: impl FnMut(Window)) -> Vec<String> {
        self.read_while(|path| File::open(path), || true, visit)
    }

    /// `proceeds` is asked before each window.
    pub fn read_while<R: io::Read>(
        &self,
        open: impl Fn(&Path) -> io::Result<R>,
        proceeds: impl Fn() -> bool,
        mut visit: impl FnMut(Window),
    ) -> Vec<String> {
        let mut read = |path: &Path, length| {
            let mut reader = Reader::new(open(path)?);
            while proceeds()
                && let Some(window) = reader.next(length, self.span.start)?
                && window.span.start < self.span.end
            {
                if window.span.overlaps(self.span) {
                    visit(window);
                }
            }
            Ok(())
        };
        let mut damage = Vec::new();
        for (path, length) in self.files.iter().take_while(|_| proceeds()) {
            damage.extend(read(path, *length).err().map(|error| describe_damage(path, &error)));
        }
        damage
    }
}
