//! One program image of one process: its mappings, and when each held.

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, LazyLock};

use cgperf_record::{Address, FileOffset, Mapping, Pid, Timestamp};
use parking_lot::Mutex;

use crate::{Backing, Span};

const MAX_REPLACED: usize = 512;
/// Twice the kernel's default `vm.max_map_count`. Unmapping is not reported, so regions pile up.
const MAX_LIVE: usize = 1 << 17;

#[derive(Clone, Debug)]
pub struct Region {
    pub start: Address,
    pub end: Address,
    offset: FileOffset,
    since: Timestamp,
    is_file_code: bool,
    pub backing: Arc<Backing>,
}

impl Region {
    /// Without a time, it has been there for as long as we know.
    pub fn new(mapping: &Mapping<'_>, since: Option<Timestamp>) -> Self {
        let end = Address(mapping.start.0.saturating_add(mapping.length));
        let backing = Arc::new(Backing::new(mapping, end, since));
        // The kernel gives memory without a file its address as an offset.
        let offset = if backing.is_file() { mapping.offset } else { FileOffset(0) };
        let is_file_code = mapping.executable && backing.is_file() && !backing.may_hold_jit();
        let since = since.unwrap_or_default();
        Self { start: mapping.start, end, offset, since, is_file_code, backing }
    }

    #[inline]
    pub fn offset_of(&self, address: Address) -> FileOffset {
        FileOffset(address.0.wrapping_sub(self.start.0).wrapping_add(self.offset.0))
    }

    #[inline]
    pub fn contains(&self, address: Address) -> bool {
        self.start <= address && address < self.end
    }

    /// The same addresses, as a mapping of a file from `offset`.
    pub fn as_mapping_of(&self, backing: &Arc<Backing>, offset: FileOffset) -> Self {
        Self { offset, backing: backing.clone(), is_file_code: true, ..self.clone() }
    }

    fn part(&self, start: Address, end: Address) -> Option<Self> {
        let (start, end) = (start.max(self.start), end.min(self.end));
        (start < end).then(|| Self { start, end, offset: self.offset_of(start), ..self.clone() })
    }

    /// Whether an address would get the same name from either, as after `mprotect`. A library that
    /// is loaded again may have been rebuilt, with the same path and inode number.
    fn agrees_with(&self, other: &Self) -> bool {
        let aligned = self.offset_of(Address(0)) == other.offset_of(Address(0));
        !self.is_file_code
            && self.backing.is_same_source(&other.backing)
            && (aligned || !self.backing.is_file())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Layer {
    Code,
    /// Followed only while some session samples data addresses.
    Data,
}

#[derive(Debug, Default)]
struct Regions {
    /// Shared with forked children until one side maps something.
    live: Arc<BTreeMap<Address, Region>>,
    /// With the time of the replacement, oldest first.
    replaced: VecDeque<(Region, Timestamp)>,
    forgotten_before: Timestamp,
    /// When the set was last known to be whole: at exec, or on reading /proc.
    whole_at: Option<Timestamp>,
}

impl Regions {
    fn whole_at(whole_at: Option<Timestamp>, live: Arc<BTreeMap<Address, Region>>) -> Self {
        Self { live, replaced: VecDeque::new(), forgotten_before: Timestamp(0), whole_at }
    }

    fn overlapping(&self, new: &Region) -> Vec<Region> {
        let below_end = self.live.range(..new.end).rev().map(|(_, region)| region);
        below_end.take_while(|region| region.end > new.start).cloned().collect()
    }

    fn insert(&mut self, mut new: Region) {
        let (overlapping, time) = (self.overlapping(&new), new.since);
        if self.live.len() >= MAX_LIVE {
            *self = Self { forgotten_before: time, ..Self::default() };
        }
        if let Some(earliest) = overlapping.iter().map(|old| old.since).min()
            && overlapping.iter().all(|old| old.agrees_with(&new))
        {
            new.since = earliest;
        }
        let live = Arc::make_mut(&mut self.live);
        for old in overlapping {
            live.remove(&old.start);
            let kept = [old.part(old.start, new.start), old.part(new.end, old.end)];
            live.extend(kept.into_iter().flatten().map(|region| (region.start, region)));
            if new.since == time {
                self.replaced.extend(old.part(new.start, new.end).map(|gone| (gone, time)));
            }
        }
        live.insert(new.start, new);
        while self.replaced.len() > MAX_REPLACED {
            self.forgotten_before = self.replaced.pop_front().map_or(time, |(_, until)| until);
        }
    }

    /// Adds the parts of `found` that no record has told us about.
    fn fill_gaps(&mut self, found: &Region) {
        let mut gaps = Vec::new();
        let mut end = found.end;
        for known in self.overlapping(found) {
            gaps.extend(found.part(known.end, end));
            end = known.start;
        }
        gaps.extend(found.part(found.start, end));
        Arc::make_mut(&mut self.live).extend(gaps.into_iter().map(|region| (region.start, region)));
    }

    fn find(&self, address: Address, time: Timestamp) -> Option<&Region> {
        let holds = |region: &&Region| region.contains(address) && region.since <= time;
        let live = self.live.range(..=address).next_back().map(|(_, region)| region).filter(holds);
        let earlier = || {
            self.replaced
                .iter()
                .filter(|(_, until)| time < *until)
                .map(|(region, _)| region)
                .find(holds)
        };
        live.or_else(earlier)
    }

    fn unchanged_around(&self, time: Timestamp) -> Span {
        let mut span = Span { from: Timestamp(0), until: Timestamp::MAX };
        for change in self.replaced.iter().map(|(_, until)| *until).chain([self.forgotten_before]) {
            if change <= time {
                span.from = span.from.max(change);
            } else {
                span.until = span.until.min(change);
            }
        }
        span
    }
}

/// Never used again, unlike a pid.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SpaceId(u64);

#[derive(Debug)]
pub struct AddressSpace {
    pub id: SpaceId,
    pub pid: Pid,
    layers: [Mutex<Regions>; 2],
    /// The pid has run another image since, so /proc no longer describes this one.
    superseded: AtomicBool,
    has_lost_leader: AtomicBool,
}

impl AddressSpace {
    fn new(pid: Pid, layers: [Mutex<Regions>; 2], superseded: bool) -> Self {
        static MADE: AtomicU64 = AtomicU64::new(0);
        let id = SpaceId(MADE.fetch_add(1, Ordering::Relaxed));
        Self { id, pid, layers, superseded: superseded.into(), has_lost_leader: false.into() }
    }

    pub(crate) fn unknown(pid: Pid, superseded: bool) -> Self {
        Self::new(pid, Default::default(), superseded)
    }

    /// About what it takes, with its share of what it has in common with forks.
    pub(crate) fn bytes(&self) -> usize {
        const REGION_BYTES: usize = 2 * size_of::<Region>() + size_of::<Backing>() + 96;
        let of_layer = |layer: &Mutex<Regions>| {
            let layer = layer.lock();
            REGION_BYTES
                * (layer.live.len() / Arc::strong_count(&layer.live) + layer.replaced.len())
        };
        size_of::<Self>() + 256 + self.layers.iter().map(of_layer).sum::<usize>()
    }

    pub(crate) fn after_exec(pid: Pid, time: Timestamp) -> Self {
        static NONE: LazyLock<Arc<BTreeMap<Address, Region>>> = LazyLock::new(Arc::default);
        let empty = || Mutex::new(Regions::whole_at(Some(time), NONE.clone()));
        Self::new(pid, [empty(), empty()], false)
    }

    pub(crate) fn forked(&self, pid: Pid) -> Self {
        let layers = self.layers.each_ref().map(|layer| {
            let layer = layer.lock();
            Mutex::new(Regions::whole_at(layer.whole_at, layer.live.clone()))
        });
        Self::new(pid, layers, false)
    }

    pub(crate) fn supersede(&self) {
        self.superseded.store(true, Ordering::Release);
    }

    pub(crate) fn map(&self, layer: Layer, region: Region) {
        if region.start < region.end {
            self.layers[layer as usize].lock().insert(region);
        }
    }

    /// Whether /proc can supply mappings that the layer, followed from `followed_since`, lacks.
    pub fn needs_procfs(&self, layer: Layer, followed_since: Timestamp) -> bool {
        let whole_at = self.layers[layer as usize].lock().whole_at;
        whole_at.is_none_or(|time| time < followed_since)
            && !self.superseded.load(Ordering::Acquire)
    }

    /// Takes in what /proc listed at `time`. The caller must since have applied every pending
    /// side-band record, so that an exec during the read is known.
    pub fn complete(
        &self,
        layer: Layer,
        found: &[Region],
        followed_since: Timestamp,
        time: Timestamp,
    ) {
        if self.needs_procfs(layer, followed_since) {
            let mut regions = self.layers[layer as usize].lock();
            Arc::make_mut(&mut regions.live).retain(|_, region| region.since >= followed_since);
            found.iter().for_each(|region| regions.fill_gaps(region));
            regions.whole_at = Some(time);
        }
    }

    pub fn find(&self, layer: Layer, address: Address, time: Timestamp) -> Option<Region> {
        self.layers[layer as usize].lock().find(address, time).cloned()
    }

    pub(crate) fn lose_leader(&self) {
        self.has_lost_leader.store(true, Ordering::Release);
    }

    /// Its main thread has exited. Others may still run.
    pub fn has_lost_leader(&self) -> bool {
        self.has_lost_leader.load(Ordering::Acquire)
    }

    pub fn is_superseded(&self) -> bool {
        self.superseded.load(Ordering::Acquire)
    }

    pub fn code_files(&self) -> Vec<Arc<Backing>> {
        let live = self.layers[Layer::Code as usize].lock().live.clone();
        live.values()
            .filter(|region| region.backing.is_file())
            .map(|region| region.backing.clone())
            .collect()
    }

    /// Some code of the program that it runs, which the kernel maps below the libraries.
    pub fn executable(&self) -> Option<Region> {
        let live = self.layers[Layer::Code as usize].lock().live.clone();
        let is_library = |region: &Region| {
            let name = region.backing.as_path().file_name().unwrap_or_default().to_string_lossy();
            name.ends_with(".so") || name.contains(".so.")
        };
        live.values().find(|region| region.is_file_code && !is_library(region)).cloned()
    }

    /// The code of the files nearest below and above an address, which may be one's data.
    pub fn files_around(&self, address: Address, time: Timestamp) -> [Option<Region>; 2] {
        let live = self.layers[Layer::Code as usize].lock().live.clone();
        let usable = |region: &&Region| region.backing.is_file() && region.since <= time;
        let below = live.range(..=address).rev().map(|(_, region)| region).find(usable);
        [below.cloned(), live.range(address..).map(|(_, region)| region).find(usable).cloned()]
    }

    /// The code of files that `region` took the place of, or that it borders on.
    pub fn files_touching(&self, region: &Region) -> Vec<Region> {
        let code = self.layers[Layer::Code as usize].lock();
        let replaced = code.replaced.iter().rev().map(|(old, _)| old);
        let neighbours =
            [code.live.range(..region.start).next_back(), code.live.range(region.end..).next()];
        let touches = |other: &&Region| {
            other.is_file_code && other.start <= region.end && region.start <= other.end
        };
        replaced
            .chain(neighbours.into_iter().flatten().map(|(_, it)| it))
            .filter(touches)
            .take(4)
            .cloned()
            .collect()
    }

    /// The span around `time` in which no mapping was replaced, so an address keeps its meaning.
    pub fn unchanged_around(&self, time: Timestamp) -> Span {
        let [code, data] = self.layers.each_ref().map(|layer| layer.lock().unchanged_around(time));
        code.overlap(data)
    }
}
