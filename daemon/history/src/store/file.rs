//! The kinds of file in a session's directory, and their names.

use std::path::Path;
use std::time::{Duration, Instant};

use crate::{Span, UnixMs, WINDOW};

const MINUTE: Duration = Duration::from_mins(1);
const HOUR: Duration = Duration::from_hours(1);
/// What a file system gives the smallest file.
const DISK_BLOCK_BYTES: u64 = 4096;

/// Segments, or rollups of one length. Each tier is made from the one before.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Tier(usize);

pub struct TierFacts {
    extension: &'static str,
    /// A file's windows all start in one aligned block of this length.
    pub block: Duration,
    /// How finely it keeps the time of sums that have no key of the code.
    pub resolution: Duration,
    /// Its part of a full store, against the other tiers'.
    pub claim: u64,
}

const TIERS: [TierFacts; Tier::COUNT] = {
    const fn tier(name: &'static str, minutes: u64, resolution: Duration, claim: u64) -> TierFacts {
        TierFacts { extension: name, block: Duration::from_mins(minutes), resolution, claim }
    }
    [
        tier("seg", 10, WINDOW, 1),
        // Without these, a range that starts among them must read up to ten minutes of samples.
        tier("1m", 1, WINDOW, 6),
        tier("10m", 10, WINDOW, 1),
        tier("1h", 60, WINDOW, 4),
        tier("6h", 6 * 60, MINUTE, 4),
        tier("1d", 24 * 60, HOUR, 4),
        tier("4d", 4 * 24 * 60, HOUR, 4),
    ]
};

impl Tier {
    pub const COUNT: usize = 7;
    pub const SEGMENTS: Self = Self(0);
    pub const MINUTES: Self = Self(1);
    pub const COARSEST: Self = Self(Self::COUNT - 1);

    /// Finest first.
    pub fn all() -> impl DoubleEndedIterator<Item = Self> {
        (0..Self::COUNT).map(Self)
    }

    pub fn rollups() -> impl Iterator<Item = Self> {
        Self::all().skip(1)
    }

    pub fn index(self) -> usize {
        self.0
    }

    pub fn facts(self) -> &'static TierFacts {
        &TIERS[self.0]
    }

    pub fn block_around(self, time: UnixMs) -> Span {
        Span::around(time, self.facts().block)
    }

    pub fn finer(self) -> Option<Self> {
        self.0.checked_sub(1).map(Self)
    }

    pub fn coarser(self) -> Option<Self> {
        (self < Self::COARSEST).then_some(Self(self.0 + 1))
    }
}

/// Within a run, time only goes forward. A clock that is set back starts another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RunId(pub u32);

impl RunId {
    /// All that was written in that format, in whatever order.
    pub const FORMAT_1: Self = Self(0);
}

#[derive(Clone, Copy, Debug)]
pub struct StoredFile {
    pub run: RunId,
    pub tier: Tier,
    /// Its windows start within this. A segment's may end well before it does.
    pub span: Span,
    /// The end of its last window, as far as that is known without reading it.
    pub recorded_until: UnixMs,
    pub length: u64,
    /// It is an hour of format 1, whose windows last a minute.
    pub is_coarse: bool,
    /// The order in which this process began segments, which is not that of their times once the
    /// clock has been set back. It is 0 for other files.
    pub serial: u64,
    /// When this process wrote its last window.
    pub written: Option<Instant>,
    pub is_synced: bool,
}

impl StoredFile {
    pub fn new(run: RunId, tier: Tier, span: Span, length: u64) -> Self {
        Self {
            run,
            tier,
            span,
            recorded_until: span.end,
            length,
            is_coarse: false,
            serial: 0,
            written: None,
            is_synced: true,
        }
    }

    fn of_name(name: &str, length: u64) -> Option<Self> {
        let time = |text: &str| text.parse().ok().map(UnixMs);
        let segment = |run, start: UnixMs, block| {
            let span = Span { start, end: Span::around(start, block).end };
            Self::new(run, Tier::SEGMENTS, span, length)
        };
        let usual_block = Tier::SEGMENTS.facts().block;
        let file = match name.split('.').collect::<Vec<_>>()[..] {
            [start, "seg"] => segment(RunId::FORMAT_1, time(start)?, usual_block),
            [start, "coarse"] => {
                Self { is_coarse: true, ..segment(RunId::FORMAT_1, time(start)?, HOUR) }
            }
            [start, run, "seg"] => segment(RunId(run.parse().ok()?), time(start)?, usual_block),
            [times, run, extension] => {
                let (start, end) = times.split_once('-')?;
                let tier = Tier::rollups().find(|tier| tier.facts().extension == extension)?;
                let span = Span { start: time(start)?, end: time(end)? };
                Self::new(RunId(run.parse().ok()?), tier, span, length)
            }
            _ => return None,
        };
        (file.name() == name).then_some(file)
    }

    /// With the time when it was last written. `None` for anything but a file of the history.
    pub fn at(path: &Path) -> Option<(Self, UnixMs)> {
        let stat = path.metadata().ok().filter(std::fs::Metadata::is_file)?;
        let mut file = Self::of_name(path.file_name()?.to_str()?, stat.len())?;
        let modified = UnixMs::of(stat.modified().ok()?);
        if file.tier == Tier::SEGMENTS {
            file.recorded_until = modified.clamp(file.span.start, file.span.end);
        }
        Some((file, modified))
    }

    pub fn name(&self) -> String {
        let (Span { start, end }, run) = (self.span, self.run.0);
        match self.tier {
            _ if self.is_coarse => format!("{}.coarse", start.0),
            Tier::SEGMENTS if self.run == RunId::FORMAT_1 => format!("{}.seg", start.0),
            Tier::SEGMENTS => format!("{}.{run}.seg", start.0),
            tier => format!("{}-{}.{run}.{}", start.0, end.0, tier.facts().extension),
        }
    }

    /// Rollups are many and can be small, so they count in whole blocks.
    pub fn bytes_on_disk(&self) -> u64 {
        match self.tier {
            Tier::SEGMENTS => self.length,
            _ => self.length.next_multiple_of(DISK_BLOCK_BYTES),
        }
    }

    pub fn has_slots(&self) -> bool {
        self.tier == Tier::SEGMENTS && self.run != RunId::FORMAT_1
    }
}
