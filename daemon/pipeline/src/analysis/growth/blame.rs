//! Whose the resident pages of one process are: of who touched them first, or of who wrote last.

use std::collections::BTreeMap;

use cgperf_profile::{Profile, RowId};
use cgperf_record::Address;
use hashbrown::HashMap;

use super::allocators::{from_application, is_in_allocator};
use super::pages::{Page, Pages};
use super::watch::Vote;

/// Votes hold for the addresses around them: as many as one of glibc's arenas has.
const ZONE_SHIFT: u32 = 26;
const LEAST_VOTES: usize = 3;
const CLEAR_MAJORITY: f64 = 0.8;
/// So far may sampling be off, before pages must have been counted that did not stay.
const TOLERANCE: f64 = 1.25;
const TOLERATED_SAMPLES: u64 = 8;
/// Code churns if it has freed a byte for so many that it seems to keep.
const KEPT_FOR_EACH_FREED: u64 = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Zone(u64);

impl Zone {
    pub fn of(address: Address) -> Self {
        Self(address.0 >> ZONE_SHIFT)
    }
}

pub type Votes = BTreeMap<Zone, Vec<Vote>>;

/// Why bytes are not shown under who touched them first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Doubt {
    OtherWriter,
    UnclearWriter,
    Unwatched,
    NoFrames,
    ReusedFrames,
}

#[derive(Default)]
pub struct Blame {
    /// Each with its samples and bytes.
    pub rows: Vec<(RowId, u64, u64)>,
    pub unattributed: u64,
    pub doubts: Vec<(Doubt, u64)>,
}

/// The samples and the bytes of each row.
type Touches = HashMap<RowId, (u64, u64)>;

fn is_majority(part: usize, of: usize) -> bool {
    part as f64 >= CLEAR_MAJORITY * of as f64
}

struct Judge<'a> {
    stacks: &'a Profile,
    votes: &'a Votes,
}

impl Judge<'_> {
    fn agrees(&self, vote: &Vote) -> bool {
        let function = |row: &RowId| {
            let stack = self.stacks.key_of(row.index()).stack;
            from_application(stack.frames()).first().map(|frame| frame.name.clone())
        };
        matches!(vote, Vote::KeptBy { writer, toucher } if function(writer) == function(toucher))
    }

    /// An allocator that cuts small blocks from a heap writes to each new page before its caller does.
    fn has_small_blocks(&self, touches: &Touches) -> bool {
        let is_allocators =
            |row: &RowId| is_in_allocator(self.stacks.key_of(row.index()).stack.frames());
        let of_allocator: u64 =
            touches.iter().filter(|(row, _)| is_allocators(row)).map(|(_, it)| it.0).sum();
        2 * of_allocator > touches.values().map(|it| it.0).sum()
    }

    fn votes_for(&self, zone: Zone, has_small_blocks: bool) -> Vec<Vote> {
        let has_enough = self.votes.get(&zone).is_some_and(|it| it.len() >= LEAST_VOTES);
        let reach = u64::from(has_small_blocks && !has_enough);
        let zones = Zone(zone.0.saturating_sub(reach))..=Zone(zone.0 + reach);
        self.votes.range(zones).flat_map(|(_, votes)| votes).copied().collect()
    }

    fn judge(&self, zone: Zone, touches: &Touches, blame: &mut Blame) {
        let has_small_blocks = self.has_small_blocks(touches);
        let votes = self.votes_for(zone, has_small_blocks);
        let agreeing = votes.iter().filter(|vote| self.agrees(vote)).count();
        let writer = |vote: &Vote| match vote {
            Vote::KeptBy { writer, .. } => Some(*writer),
            Vote::Unclear => None,
        };
        let writers: Vec<_> = votes.iter().filter_map(writer).collect();
        let bytes = touches.values().map(|it| it.1).sum();
        let is_too_few = votes.len() < LEAST_VOTES;
        if is_majority(agreeing, votes.len()) && !(is_too_few && has_small_blocks) {
            blame
                .rows
                .extend(touches.iter().map(|(&row, &(samples, bytes))| (row, samples, bytes)));
        } else if !is_too_few && is_majority(writers.len(), votes.len()) {
            blame.rows.extend(writers.iter().map(|&row| (row, 1, bytes / writers.len() as u64)));
            blame.doubts.push((Doubt::OtherWriter, bytes));
        } else {
            blame.unattributed += bytes;
            blame
                .doubts
                .push((if is_too_few { Doubt::Unwatched } else { Doubt::UnclearWriter }, bytes));
        }
    }
}

/// In anonymous bytes.
#[derive(Clone, Copy)]
pub struct Size {
    pub at_start: u64,
    pub now: u64,
}

fn bytes_of(pages: &[(Address, &Page)]) -> u64 {
    pages.iter().fold(0, |sum, (_, page)| sum.saturating_add(page.bytes))
}

/// The kernel can give a freed address the very frame that it had, and the page then seems to have stayed.
fn drop_those_of_churning_code(resident: &mut Vec<(Address, &Page)>, pages: &Pages) {
    let mut kept = HashMap::<RowId, u64>::new();
    for (_, page) in resident.iter() {
        let bytes = kept.entry(page.toucher).or_default();
        *bytes = bytes.saturating_add(page.bytes);
    }
    let freed = |row| pages.freed.get(&row).copied().unwrap_or(0);
    kept.retain(|&row, bytes| freed(row) <= *bytes / KEPT_FOR_EACH_FREED);
    resident.retain(|(_, page)| kept.contains_key(&page.toucher));
}

/// `stacks` has the rows.
pub fn blame(pages: &Pages, votes: &Votes, size: Size, stacks: &Profile) -> Blame {
    let growth = size.now.saturating_sub(size.at_start);
    let mut resident: Vec<_> = pages.confirmed().collect();
    let of_all = bytes_of(&resident);
    let lightest = pages.confirmed().map(|(_, page)| page.bytes).min().unwrap_or(0);
    let most = TOLERANCE * growth as f64 + lightest.saturating_mul(TOLERATED_SAMPLES) as f64;
    let is_too_much = of_all as f64 > most;
    if is_too_much && pages.lacks_frames {
        return Blame {
            unattributed: growth,
            doubts: vec![(Doubt::NoFrames, growth)],
            ..Blame::default()
        };
    }
    if is_too_much {
        drop_those_of_churning_code(&mut resident, pages);
    }
    let estimate = bytes_of(&resident);
    // One sample of a huge page can stand for more than the process has.
    let scale = (size.now as f64 / estimate as f64).min(1.0);
    let mut zones = BTreeMap::<Zone, Touches>::new();
    for (address, page) in resident {
        let (samples, bytes) =
            zones.entry(Zone::of(address)).or_default().entry(page.toucher).or_default();
        *samples += 1;
        *bytes += (page.bytes as f64 * scale) as u64;
    }
    let mut blame = Blame { unattributed: growth.saturating_sub(estimate), ..Blame::default() };
    blame.doubts.extend((estimate < of_all).then_some((Doubt::ReusedFrames, blame.unattributed)));
    zones
        .iter()
        .for_each(|(&zone, touches)| Judge { stacks, votes }.judge(zone, touches, &mut blame));
    blame
}

impl Doubt {
    pub fn sentence(self, bytes: u64) -> String {
        let size = bytesize::ByteSize(bytes);
        match self {
            Self::OtherWriter => format!(
                "For {size}, the first to touch a page and the last to write to it disagree, as \
                 with small blocks in one heap. Those are shown under the last writers."
            ),
            Self::UnclearWriter => format!(
                "Who keeps {size} cannot be told, so that is [unattributed]: the last to write \
                 there had written there before, as code does that frees its blocks."
            ),
            Self::Unwatched => format!(
                "Who keeps {size} cannot be told, so that is [unattributed]: the first to touch a \
                 page may not be who keeps it, and too few writes were watched. Watch for longer."
            ),
            Self::NoFrames => format!(
                "Who keeps {size} cannot be told, so that is [unattributed]: addresses were freed \
                 and used again. Grant the daemon CAP_SYS_ADMIN, with which it can see that."
            ),
            Self::ReusedFrames => format!(
                "Who keeps {size} cannot be told, so that is [unattributed]: addresses were freed \
                 and used again, and code that frees much seemed to keep more than the process grew."
            ),
        }
    }
}

#[cfg(test)]
mod tests {
    use cgperf_profile::{Labels, RowKey, Stack};
    use cgperf_record::Timestamp;

    use super::*;

    const SAMPLE: u64 = 1 << 18;

    #[test]
    fn churn_that_seems_to_have_stayed_is_blamed_only_if_the_process_grew_by_that_much() {
        let (mut stacks, mut pages) = (Profile::new(Vec::new(), 1 << 20), Pages::default());
        let [keep, churn] = ["keep", "churn"].map(|name| {
            let (stack, task, detail) =
                (Stack::placeholder(name), Labels::default(), Labels::default());
            stacks.row(&RowKey { event: 0, cpu: None, stack, task, detail })
        });
        // It touches each of its addresses twice.
        let touches = (0..100).map(|it| (keep, it)).chain((0..400).map(|it| (churn, 100 + it / 2)));
        for (toucher, number) in touches {
            let (touched, physical) = (Timestamp(0), Some(number));
            let page = Page { toucher, touched, bytes: SAMPLE, physical, is_confirmed: true };
            pages.add(Address(number << 12), page);
        }
        let after_growing = |samples: u64| {
            let size = Size { at_start: 1 << 30, now: (1 << 30) + samples * SAMPLE };
            let Blame { mut rows, unattributed, .. } = blame(&pages, &Votes::new(), size, &stacks);
            rows.sort_by_key(|row| row.1);
            (rows, unattributed / SAMPLE)
        };
        let [kept, churned] = [(keep, 100, 100 * SAMPLE), (churn, 200, 200 * SAMPLE)];
        assert_eq!(after_growing(110), (vec![kept], 10));
        assert_eq!(after_growing(300), (vec![kept, churned], 0));
    }
}
