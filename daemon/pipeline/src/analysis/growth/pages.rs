//! The sampled pages of one process, as far as they are still resident.

use std::collections::BTreeMap;

use cgperf_profile::RowId;
use cgperf_record::{Address, Pid, Timestamp};
use hashbrown::HashMap;

use super::inspector::Inspector;

/// The kernel moves pages about, so one that has lasted this long may have another frame.
const SETTLING_NS: u64 = 60_000_000_000;

#[derive(Clone, Copy)]
pub struct Page {
    /// Who touched it first.
    pub toucher: RowId,
    pub touched: Timestamp,
    /// Of all the pages that it stands for.
    pub bytes: u64,
    pub physical: Option<u64>,
    /// It has been seen to be the process's own. Reading untouched memory takes none.
    pub is_confirmed: bool,
}

#[derive(Clone, Default)]
pub struct Pages {
    pub by_start: BTreeMap<Address, Page>,
    /// A page that was freed and touched again could not be told from one that stayed.
    pub lacks_frames: bool,
    /// The bytes that each has touched first, and that are gone.
    pub freed: HashMap<RowId, u64>,
}

fn note_freed(freed: &mut HashMap<RowId, u64>, page: &Page) {
    let bytes = freed.entry(page.toucher).or_default();
    *bytes = bytes.saturating_add(page.bytes);
}

impl Pages {
    /// Returns whether its address is a new one.
    pub fn add(&mut self, start: Address, page: Page) -> bool {
        let earlier = self.by_start.insert(start, page);
        earlier.inspect(|earlier| note_freed(&mut self.freed, earlier)).is_none()
    }

    /// Forgets those that have been freed. Returns whether the process could be read.
    pub fn check(&mut self, pid: Pid, time: Timestamp, inspector: &dyn Inspector) -> bool {
        let Some(found) = inspector.pages(pid, self.by_start.keys().copied().collect()) else {
            return false;
        };
        let mut found = found.into_iter();
        let mut has_stayed = |page: &mut Page| {
            let Some(now) = found.next().flatten() else { return false };
            let has_moved = now.physical.zip(page.physical).is_some_and(|(a, b)| a != b);
            let has_settled = page.is_confirmed && time.0 > page.touched.0 + SETTLING_NS;
            self.lacks_frames |= now.physical.is_none();
            page.physical = now.physical;
            page.is_confirmed |= now.is_exclusive;
            !has_moved || has_settled
        };
        for (_, page) in self.by_start.extract_if(.., |_, page| !has_stayed(page)) {
            note_freed(&mut self.freed, &page);
        }
        true
    }

    /// Half of them then stand for all.
    pub fn thin(&mut self, random: &mut fastrand::Rng) {
        let mut is_kept = random.bool();
        self.by_start.retain(|_, page| {
            page.bytes = page.bytes.saturating_mul(2);
            is_kept = !is_kept;
            is_kept
        });
    }

    pub fn confirmed(&self) -> impl Iterator<Item = (Address, &Page)> {
        self.by_start.iter().filter(|(_, page)| page.is_confirmed).map(|(at, page)| (*at, page))
    }
}
