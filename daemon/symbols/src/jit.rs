//! Names for code that a runtime made itself, from its perf map or its jitdump.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant, SystemTime};

use cgperf_record::{Address, Pid, Tid, Words};
use parking_lot::Mutex;
use rustix::fs::OFlags;

use crate::files::OpenFile;
use crate::procfs::StartTime;
use crate::table::name_at;
use crate::{confined, procfs};

/// Of a name in a jitdump, as far as it is read.
const MAX_NAME_BYTES: usize = 16 << 10;
/// The most that one refresh reads, and the most that a file is read in all.
const STEP_BYTES: u64 = 32 << 20;
const MAX_FILE_BYTES: u64 = 1 << 30;
const ENTRY_BYTES: usize = 96;
const DUMP_MAGIC: &[u8; 4] = b"DTiJ";

/// What all processes' names may take together.
#[derive(Debug, Default)]
pub struct Allowance {
    pub used: AtomicUsize,
    pub most: usize,
}

/// A later function replaces those that it overlaps.
#[derive(Debug, Default)]
pub(crate) struct Functions {
    by_start: BTreeMap<u64, (u64, Arc<str>)>,
    bytes: usize,
    room: usize,
    is_full: bool,
}

impl Functions {
    #[cfg(test)]
    pub fn with_room(room: usize) -> Self {
        Self { room, ..Self::default() }
    }

    fn insert(&mut self, start: u64, size: u64, name: Arc<str>) {
        let end = start.saturating_add(size);
        while let Some((&old, _)) =
            self.by_start.range(..end).next_back().filter(|(_, (old_end, _))| *old_end > start)
        {
            self.bytes -=
                self.by_start.remove(&old).map_or(0, |(_, name)| ENTRY_BYTES + name.len());
        }
        let fits = self.bytes + ENTRY_BYTES + name.len() <= self.room;
        self.is_full |= !fits;
        if fits && end > start {
            self.bytes += ENTRY_BYTES + name.len();
            self.by_start.insert(start, (end, name));
        }
    }

    pub fn name(&self, address: u64) -> Option<&Arc<str>> {
        self.by_start
            .range(..=address)
            .next_back()
            .filter(|(_, (end, _))| address < *end)
            .map(|(_, (_, name))| name)
    }

    fn text(name: &[u8]) -> Arc<str> {
        crate::demangle::shorten(String::from_utf8_lossy(name).into_owned()).into()
    }

    /// Reads lines of `START SIZE name`, and returns how many bytes were whole lines.
    pub fn add_map(&mut self, bytes: &[u8]) -> u64 {
        let whole = bytes.iter().rposition(|&byte| byte == b'\n').map_or(0, |last| last + 1);
        for line in bytes[..whole].split(|&byte| byte == b'\n') {
            let mut parts = line.trim_ascii().splitn(3, |&byte| byte == b' ');
            let mut hex = || {
                u64::from_str_radix(
                    std::str::from_utf8(parts.next()?).ok()?.trim_start_matches("0x"),
                    16,
                )
                .ok()
            };
            if let (Some(start), Some(size), Some(name)) = (hex(), hex(), parts.next()) {
                self.insert(start, size, Self::text(name));
            }
        }
        whole as u64
    }

    /// Reads jitdump records, and returns how far they reach. The code in one need not be there.
    pub fn add_dump(&mut self, bytes: &[u8]) -> u64 {
        const LOAD: u32 = 0;
        const MOVE: u32 = 1;
        let mut at = 0;
        while let Some(record) = bytes.get(at..)
            && let Some(header) = Words::new(record).get(0)
        {
            let size = if record.starts_with(DUMP_MAGIC) {
                Words::new(record).get(1).unwrap_or(0) as u32
            } else {
                (header >> 32) as u32
            } as usize;
            let Some(record) = record.get(..size.min(56 + MAX_NAME_BYTES)).filter(|_| size >= 16)
            else {
                break;
            };
            let word = |index| Words::new(record).get(index).unwrap_or(0);
            match header as u32 {
                LOAD => self.insert(word(4), word(5), Self::text(name_at(record, 56))),
                MOVE => self
                    .name(word(4))
                    .cloned()
                    .into_iter()
                    .for_each(|name| self.insert(word(5), word(6), name)),
                _ => {}
            }
            at += size;
        }
        at as u64
    }
}

/// One file, as far as it has been read. Each has its own names, which go if it is written anew.
#[derive(Debug, Default)]
struct NameFile {
    functions: Functions,
    position: u64,
    seen: Option<(u64, u64, SystemTime)>,
    /// What came just before the position, which tells a file that grew from one written anew.
    tail: Vec<u8>,
}

#[derive(Debug, Default)]
struct State {
    map: NameFile,
    dump: NameFile,
    changes: u64,
    asked: Option<Instant>,
}

impl State {
    fn bytes(&self) -> usize {
        self.map.functions.bytes + self.dump.functions.bytes
    }
}

/// One process's.
#[derive(Debug)]
pub struct JitCode {
    pub pid: Pid,
    /// As the process itself knows it.
    pub(crate) own_pid: Pid,
    pub(crate) root: OwnedFd,
    /// Kept, since a runtime may write it out only as it exits.
    pub(crate) dump: OnceLock<Arc<OpenFile>>,
    uid: u32,
    started: StartTime,
    allowance: Arc<Allowance>,
    state: Mutex<State>,
}

impl Drop for JitCode {
    fn drop(&mut self) {
        self.allowance.used.fetch_sub(self.state.get_mut().bytes(), Relaxed);
    }
}

impl NameFile {
    /// Returns whether anything was read.
    fn follow(
        &mut self,
        file: &File,
        spare_bytes: usize,
        add: fn(&mut Functions, &[u8]) -> u64,
    ) -> Option<bool> {
        const PART_BYTES: u64 = 256 << 10;
        let functions = &mut self.functions;
        functions.room = functions.bytes + spare_bytes;
        let facts = file.metadata().ok()?;
        let (seen, end) = (
            Some((facts.ino(), facts.len(), facts.modified().ok()?)),
            facts.len().min(MAX_FILE_BYTES),
        );
        if self.seen == seen {
            return Some(false);
        }
        let read = |range: std::ops::Range<u64>| {
            let mut bytes = vec![0; range.end.saturating_sub(range.start) as usize];
            file.read_exact_at(&mut bytes, range.start).ok().map(|()| bytes)
        };
        if !self.tail.is_empty()
            && read(self.position - self.tail.len() as u64..self.position).as_ref()
                != Some(&self.tail)
        {
            (self.position, functions.by_start, functions.bytes) = Default::default();
        }
        let (first, stop) = (self.position, end.min(self.position + STEP_BYTES));
        while self.position < stop {
            let part = read(self.position..end.min(self.position + PART_BYTES))?;
            match add(functions, &part) {
                0 if (part.len() as u64) < PART_BYTES => break,
                0 => self.position += PART_BYTES,
                taken => self.position += taken,
            }
        }
        self.tail = read(self.position.saturating_sub(64)..self.position).unwrap_or_default();
        self.seen = seen.filter(|_| stop == end);
        Some(self.position != first)
    }
}

impl JitCode {
    /// `None` once the process is gone.
    pub(crate) fn of(pid: Pid, allowance: &Arc<Allowance>) -> Option<Self> {
        let (tid, status) = procfs::threads(pid)
            .into_iter()
            .rev()
            .find_map(|tid| Some((tid, procfs::status(tid)?)))?;
        let root = confined::locate(procfs::path(tid, "root")?)?;
        Some(Self {
            pid,
            own_pid: status.own_pid,
            root,
            dump: OnceLock::new(),
            uid: status.uid,
            started: StartTime::of(Tid::leader_of(pid))?,
            allowance: allowance.clone(),
            state: Mutex::default(),
        })
    }

    pub fn is_alive(&self) -> bool {
        StartTime::of(Tid::leader_of(self.pid)) == Some(self.started)
    }

    /// Anyone can leave a file in /tmp, and so can an earlier process with this id.
    fn open_map(&self) -> Option<File> {
        let file = confined::open_regular(confined::locate_in(
            &self.root,
            format!("/tmp/perf-{}.map", self.own_pid),
            OFlags::NOFOLLOW,
        )?)?;
        let facts = file.metadata().ok()?;
        let is_current = facts.modified().ok()? + Duration::from_secs(1) >= self.started.wall();
        (is_current && facts.nlink() == 1 && [0, self.uid].contains(&facts.uid())).then_some(file)
    }

    /// Reads what the files have gained. The result changes when a name may have.
    pub fn refresh(&self) -> u64 {
        let state = &mut *self.state.lock();
        let (before, Allowance { used, most }) = (state.bytes(), &*self.allowance);
        let room =
            before + most.saturating_sub(used.load(Relaxed)).min((most / 2).saturating_sub(before));
        let spare = |state: &State| room.saturating_sub(state.bytes());
        let of_map = self.open_map().and_then(|file| {
            let spare = spare(state);
            state.map.follow(&file, spare, Functions::add_map)
        });
        let of_dump = self.dump.get().and_then(|open| {
            let spare = spare(state);
            state.dump.follow(&open.file, spare, Functions::add_dump)
        });
        used.fetch_add(state.bytes().wrapping_sub(before), Relaxed);
        state.changes += u64::from([of_map, of_dump].contains(&Some(true)));
        state.changes
    }

    /// The jitdump comes first, since it follows code that moves.
    pub fn name(&self, address: Address) -> Option<Arc<str>> {
        let State { map, dump, .. } = &*self.state.lock();
        dump.functions.name(address.0).or(map.functions.name(address.0)).cloned()
    }

    pub fn is_incomplete(&self) -> bool {
        let State { map, dump, .. } = &*self.state.lock();
        map.functions.is_full || dump.functions.is_full
    }

    /// True at most once in each `interval`.
    pub(crate) fn may_ask(&self, interval: Duration) -> bool {
        let asked = &mut self.state.lock().asked;
        asked.is_none_or(|time| time.elapsed() >= interval) && {
            *asked = Some(Instant::now());
            true
        }
    }
}
