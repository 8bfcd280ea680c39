//! The ring that the kernel writes one CPU's records to.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU64, Ordering};

use cgperf_record::{DecodeError, RawRecord};

use crate::PerfEvent;

const DATA_HEAD: usize = 1024;
const DATA_TAIL: usize = 1032;

/// How far the kernel had written at some moment. Only [`Ring::head`] makes one.
#[derive(Clone, Copy, Debug)]
pub struct Head(u64);

#[derive(Debug)]
pub struct Ring {
    owner: PerfEvent,
    control: NonNull<u8>,
    page: usize,
    size: usize,
    /// Holds the one record of a lap that straddles the ring's end.
    straddling: Vec<u8>,
}

// SAFETY: the mapping belongs to this value alone, and is tied to no thread.
unsafe impl Send for Ring {}

impl Ring {
    /// `size` must be a power of two, and at least a page.
    pub fn map(owner: PerfEvent, size: usize) -> io::Result<Self> {
        let page = rustix::param::page_size();
        let (access, fd) = (libc::PROT_READ | libc::PROT_WRITE, owner.as_fd().as_raw_fd());
        // SAFETY: the kernel picks the address, so no existing memory is affected.
        let address = unsafe {
            libc::mmap(std::ptr::null_mut(), page + size, access, libc::MAP_SHARED, fd, 0)
        };
        match NonNull::new(address.cast()).filter(|_| address != libc::MAP_FAILED) {
            Some(control) => Ok(Self { owner, control, page, size, straddling: Vec::new() }),
            None => Err(io::Error::last_os_error()),
        }
    }

    pub fn size(&self) -> usize {
        self.size
    }

    pub fn event(&self) -> &PerfEvent {
        &self.owner
    }

    pub(crate) fn word(&self, offset: usize) -> &AtomicU64 {
        assert!(offset < self.page && offset.is_multiple_of(8));
        // SAFETY: it is an aligned word of the control page, which is mapped read-write
        // until `self` drops, and we only access them atomically.
        unsafe { AtomicU64::from_ptr(self.control.as_ptr().add(offset).cast()) }
    }

    pub fn head(&self) -> Head {
        // Acquire makes the records before this position visible to us.
        Head(self.word(DATA_HEAD).load(Ordering::Acquire))
    }

    fn unread(&self, head: Head) -> usize {
        let published = self.head().0.min(head.0);
        let tail = self.word(DATA_TAIL).load(Ordering::Relaxed);
        (published.saturating_sub(tail) as usize).min(self.size)
    }

    pub fn is_empty(&self) -> bool {
        self.free_bytes() == self.size
    }

    pub fn free_bytes(&self) -> usize {
        self.size - self.unread(self.head())
    }

    /// Lends each record before `head` to `visit`, then gives their space back to the kernel.
    /// After an error the rest, up to `head`, is skipped: it can no longer be framed.
    pub fn drain(
        &mut self,
        head: Head,
        visit: impl FnMut(RawRecord<'_>),
    ) -> Result<(), DecodeError> {
        let unread = self.unread(head);
        let tail = self.word(DATA_TAIL).load(Ordering::Relaxed);
        let start = tail as usize & (self.size - 1);
        let before_end = unread.min(self.size - start);
        // SAFETY: both ranges lie in the data pages, as `start + before_end` and `unread` are at
        // most `size`. They hold published records, which the kernel leaves alone until the tail
        // moves, and `&mut self` keeps it still until the slices are gone.
        let (first, second) = unsafe {
            let data = self.control.as_ptr().add(self.page);
            (
                std::slice::from_raw_parts(data.add(start), before_end),
                std::slice::from_raw_parts(data, unread - before_end),
            )
        };
        let outcome = visit_wrapped(first, second, &mut self.straddling, visit);
        self.word(DATA_TAIL).store(tail + unread as u64, Ordering::Release);
        outcome
    }
}

fn visit_wrapped<'a>(
    mut unread: &'a [u8],
    mut after_wrap: &'a [u8],
    straddling: &mut Vec<u8>,
    mut visit: impl FnMut(RawRecord<'_>),
) -> Result<(), DecodeError> {
    while !unread.is_empty() || !after_wrap.is_empty() {
        let record = match RawRecord::split(unread) {
            Ok((record, rest)) => {
                unread = rest;
                record
            }
            Err(_) if unread.is_empty() => {
                unread = std::mem::take(&mut after_wrap);
                continue;
            }
            // Records and the ring are multiples of 8 bytes, so a header never straddles.
            Err(error @ DecodeError::Truncated { need, have }) => {
                let (end, rest) = after_wrap.split_at_checked(need as usize - have).ok_or(error)?;
                straddling.clear();
                straddling.extend_from_slice(unread);
                straddling.extend_from_slice(end);
                (unread, after_wrap) = (rest, &[]);
                RawRecord::split(straddling)?.0
            }
            Err(error) => return Err(error),
        };
        visit(record);
    }
    Ok(())
}

impl AsFd for Ring {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.owner.as_fd()
    }
}

impl Drop for Ring {
    fn drop(&mut self) {
        // SAFETY: this is the range that `map` mapped, and no borrow of it outlives `self`.
        unsafe { libc::munmap(self.control.as_ptr().cast(), self.page + self.size) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn records_come_out_whole_wherever_the_ring_wraps() {
        let records: Vec<Vec<u8>> = [8_u8, 48, 16, 200, 8, 24]
            .map(|size| [9, 0, 0, 0, 0, 0, size, 0].into_iter().chain(8..size).collect())
            .into();
        let bytes = records.concat();
        for wrap in (0..=bytes.len()).step_by(8) {
            let (first, second) = bytes.split_at(wrap);
            let mut seen = Vec::new();
            visit_wrapped(first, second, &mut Vec::new(), |record| {
                seen.push(record.bytes().to_vec())
            })
            .unwrap();
            assert_eq!(seen, records, "wrapping at byte {wrap}");
        }
    }
}
