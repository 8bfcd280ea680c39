//! Programs with known answers. Each says where its code and data are, waits for a line, works, says
//! so, and waits for its input to end.

use std::hint::black_box;
use std::io::{self, Read};
use std::ops::Range;
use std::sync::Barrier;
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

use crate::arguments::Work;
use crate::render::{print, print_json};

pub const FAULTS: u64 = 2000;
/// Each thread's name, and its faults.
pub const THREADS: [(&str, u64); 2] = [("small", 1000), ("large", 5000)];
pub const COUNTED_TURNS: u64 = 30_000_000;
/// More than either loop takes.
const CODE_BYTES: u64 = 128;
const BUSY_TIME: Duration = Duration::from_millis(400);
/// An interrupt that comes while the clock is read lands outside the loop, so that is done seldom.
const TURNS_BETWEEN_CLOCKS: u64 = 20_000_000;
/// 32 MiB, with one link in each 256 bytes.
const LINKS: usize = 1 << 17;
const WORDS_PER_LINK: usize = 32;

#[derive(Default, Serialize, Deserialize)]
pub struct Layout {
    /// Of the function that has the loop.
    pub code: Range<u64>,
    pub data: Range<u64>,
}

#[inline(never)]
fn spin(mut turns: u64) {
    while turns != 0 {
        turns = black_box(turns.wrapping_sub(1));
    }
}

#[inline(never)]
fn chase(table: &[usize], mut turns: u64) {
    let mut place = 0;
    while turns != 0 && place < table.len() {
        place = table[place];
        turns -= 1;
    }
    black_box(place);
}

fn repeat_for(time: Duration, step: impl Fn()) {
    let used = || Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap_or_default();
    let end = used() + time;
    while used() < end {
        step();
    }
}

fn code_of(function: *const ()) -> Range<u64> {
    function.addr() as u64..function.addr() as u64 + CODE_BYTES
}

fn addresses_of<T>(items: &[T]) -> Range<u64> {
    let Range { start, end } = items.as_ptr_range();
    start.addr() as u64..end.addr() as u64
}

/// Memory that has never been touched, as the allocator has so much straight from the kernel.
struct FreshPages(Vec<u8>);

impl FreshPages {
    fn new(pages: u64) -> Self {
        Self(vec![0; (pages as usize + 2) * rustix::param::page_size()])
    }

    /// The first page has the allocator's own header.
    fn whole_pages(&mut self) -> &mut [u8] {
        let page = rustix::param::page_size();
        let (first, length) = (page - self.0.as_ptr().addr() % page, self.0.len() - 2 * page);
        &mut self.0[first..first + length]
    }

    fn touch(&mut self) {
        self.whole_pages().chunks_mut(rustix::param::page_size()).for_each(|page| page[0] = 1);
        black_box(&self.0);
    }
}

/// Returns at the signal to begin.
fn announce(layout: &Layout) -> io::Result<()> {
    print_json(layout)?;
    io::stdin().read_exact(&mut [0])
}

fn two_threads() -> io::Result<()> {
    static GATE: Barrier = Barrier::new(THREADS.len() + 1);
    let mut threads = Vec::new();
    for (name, faults) in THREADS {
        let work = move || {
            let mut pages = FreshPages::new(faults);
            GATE.wait();
            GATE.wait();
            pages.touch();
            repeat_for(BUSY_TIME / 4, || spin(TURNS_BETWEEN_CLOCKS));
        };
        threads.push(std::thread::Builder::new().name(name.into()).spawn(work)?);
    }
    GATE.wait();
    announce(&Layout::default())?;
    GATE.wait();
    threads.into_iter().for_each(|thread| drop(thread.join()));
    Ok(())
}

/// Its steps visit every link, in an order that no prefetcher foresees.
fn chain() -> Vec<usize> {
    let mut table = vec![0; LINKS * WORDS_PER_LINK];
    for link in 0..LINKS {
        table[link * WORDS_PER_LINK] = (link * 1_664_525 + 1_013_904_223) % LINKS * WORDS_PER_LINK;
    }
    table
}

pub fn run(work: Work) -> io::Result<()> {
    // One fault would otherwise bring in many pages.
    rustix::thread::disable_transparent_huge_pages(true)?;
    let of_spin = Layout { code: code_of(spin as *const ()), ..Layout::default() };
    match work {
        Work::Faults => {
            let mut pages = FreshPages::new(FAULTS);
            announce(&Layout { data: addresses_of(pages.whole_pages()), ..Layout::default() })?;
            pages.touch();
        }
        Work::TwoThreads => two_threads()?,
        Work::Spin => {
            announce(&of_spin)?;
            repeat_for(BUSY_TIME, || spin(black_box(TURNS_BETWEEN_CLOCKS)));
        }
        Work::CountedSpin => {
            announce(&of_spin)?;
            spin(black_box(COUNTED_TURNS));
        }
        Work::Chase => {
            let table = chain();
            announce(&Layout { code: code_of(chase as *const ()), data: addresses_of(&table) })?;
            repeat_for(BUSY_TIME, || chase(black_box(&table), black_box(LINKS as u64)));
        }
    }
    print("done")?;
    io::stdin().read_to_end(&mut Vec::new()).map(drop)
}
