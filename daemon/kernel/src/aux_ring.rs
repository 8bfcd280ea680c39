//! The second ring, to which a PMU such as SPE writes its own bytes, and the clock that stamps them.

use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::ptr::NonNull;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use cgperf_record::Timestamp;
use cgperf_record::spe::TimeConversion;

use crate::{Ring, now};

// Words of the control page.
const SEQUENCE: usize = 8;
const CAPABILITIES: usize = 40;
const TIME_SCALE: usize = 48;
const TIME_ZERO: usize = 64;
const TIME_CYCLES: usize = 80;
const TIME_MASK: usize = 88;
const AUX_HEAD: usize = 1056;
const AUX_TAIL: usize = 1064;
const AUX_OFFSET: usize = 1072;
const AUX_SIZE: usize = 1080;

const HAS_TIME_ZERO: u64 = 1 << 4;
const HAS_SHORT_TIMER: u64 = 1 << 5;

#[derive(Debug)]
pub struct AuxRing {
    /// Its event is the one that traces.
    pub records: Ring,
    bytes: NonNull<u8>,
    size: usize,
}

// SAFETY: the mapping belongs to this value alone, and is tied to no thread.
unsafe impl Send for AuxRing {}

impl AuxRing {
    /// `size` must be a power of two, and at least two pages.
    pub fn map(records: Ring, size: usize) -> io::Result<Self> {
        let offset = rustix::param::page_size() + records.size();
        records.word(AUX_OFFSET).store(offset as u64, Relaxed);
        records.word(AUX_SIZE).store(size as u64, Relaxed);
        let (access, fd) = (libc::PROT_READ | libc::PROT_WRITE, records.as_fd().as_raw_fd());
        // SAFETY: the kernel picks the address, so no existing memory is affected.
        let address = unsafe {
            libc::mmap(std::ptr::null_mut(), size, access, libc::MAP_SHARED, fd, offset as i64)
        };
        match NonNull::new(address.cast()).filter(|_| address != libc::MAP_FAILED) {
            Some(bytes) => Ok(Self { records, bytes, size }),
            None => Err(io::Error::last_os_error()),
        }
    }

    /// How many bytes the PMU has published since its start.
    pub fn head(&self) -> u64 {
        self.records.word(AUX_HEAD).load(Acquire)
    }

    pub fn is_empty(&self) -> bool {
        self.head() == self.records.word(AUX_TAIL).load(Relaxed)
    }

    /// Lends the bytes before `head` to `visit`, with their position, then gives their space back.
    pub fn drain(&mut self, head: u64, mut visit: impl FnMut(u64, &[u8])) {
        let mut tail = self.records.word(AUX_TAIL).load(Relaxed);
        while let unread @ 1.. = head.min(self.head()).saturating_sub(tail) as usize {
            let start = tail as usize & (self.size - 1);
            let length = unread.min(self.size - start);
            // SAFETY: the range lies in the mapping, as `start + length` is at most `size`. It has
            // been published, and the PMU leaves it alone until the tail moves past it.
            visit(tail, unsafe {
                std::slice::from_raw_parts(self.bytes.as_ptr().add(start), length)
            });
            tail += length as u64;
            self.records.word(AUX_TAIL).store(tail, Release);
        }
    }

    /// Makes the PMU publish what it has, and starts it again if a full ring had stopped it.
    pub fn restart(&self) -> io::Result<()> {
        self.records.event().disable().and_then(|()| self.records.event().enable())
    }

    /// From the PMU's ticks to perf's default clock. `None` where the kernel does not say.
    pub fn clock(&self) -> Option<TimeConversion> {
        loop {
            let words =
                [SEQUENCE, CAPABILITIES, TIME_SCALE, TIME_ZERO, TIME_CYCLES, TIME_MASK, SEQUENCE];
            let [before, capabilities, scale, zero, cycles, mask, after] =
                words.map(|word| self.records.word(word).load(Acquire));
            if before == after && before & 1 == 0 {
                let short = (capabilities & HAS_SHORT_TIMER != 0).then_some((cycles, mask));
                let clock = TimeConversion {
                    shift: (scale >> 16) as u16,
                    multiplier: (scale >> 32) as u32,
                    zero,
                    short,
                };
                return (capabilities & HAS_TIME_ZERO != 0).then_some(clock);
            }
        }
    }

    /// One instant on perf's default clock, and on [`crate::CLOCK`].
    pub fn both_clocks(clock: &TimeConversion) -> (Timestamp, Timestamp) {
        // A reading that was interrupted is a poor one.
        let read = |_| (ticks(), now(), ticks());
        let (before, time, after) = (0..3)
            .map(read)
            .min_by_key(|(before, _, after)| after.wrapping_sub(*before))
            .unwrap_or_default();
        (clock.time_of(before.midpoint(after)), time)
    }
}

#[cfg(target_arch = "aarch64")]
fn ticks() -> u64 {
    let ticks;
    // SAFETY: Linux lets every program read this register, and the read has no effect.
    unsafe { std::arch::asm!("isb", "mrs {}, cntvct_el0", out(reg) ticks, options(nostack)) };
    ticks
}

#[cfg(target_arch = "x86_64")]
fn ticks() -> u64 {
    // SAFETY: every x86-64 CPU has the instruction, and it has no effect.
    unsafe { std::arch::x86_64::_rdtsc() }
}

impl Drop for AuxRing {
    fn drop(&mut self) {
        // SAFETY: this is the range that `map` mapped, and no borrow of it outlives `self`.
        unsafe { libc::munmap(self.bytes.as_ptr().cast(), self.size) };
    }
}
