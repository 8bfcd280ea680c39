//! Maps. A sample that interrupts a system call on one is dropped, so what changes while events run
//! is in a [`SharedArray`].

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::atomic::AtomicU64;

use super::bpf;

const MAP_CREATE: i32 = 0;
const MAP_UPDATE: i32 = 2;
const ARRAY: u32 = 2;
const PERF_EVENT_ARRAY: u32 = 4;
const CGROUP_ARRAY: u32 = 8;
const CAN_BE_MAPPED: u32 = 1 << 10;

#[repr(C)]
struct MapCreate {
    kind: u32,
    key_size: u32,
    value_size: u32,
    entries: u32,
    flags: u32,
}

#[repr(C)]
struct MapUpdate {
    map: u64,
    key: *const u32,
    value: *const i32,
    flags: u64,
}

#[derive(Debug)]
pub struct Map {
    fd: OwnedFd,
    value_bytes: usize,
}

impl Map {
    fn create(kind: u32, value_bytes: usize, entries: usize, flags: u32) -> io::Result<Self> {
        let [value_size, entries] = [value_bytes, entries].map(|it| it.try_into().unwrap_or(0));
        let attr = MapCreate { kind, key_size: 4, value_size, entries, flags };
        // SAFETY: the attr has no pointers, and the result is a descriptor that nothing else owns.
        Ok(Self { fd: unsafe { OwnedFd::from_raw_fd(bpf(MAP_CREATE, &attr)?) }, value_bytes })
    }

    /// For programs alone.
    pub fn array(value_bytes: usize, entries: usize) -> io::Result<Self> {
        Self::create(ARRAY, value_bytes, entries, 0)
    }

    /// The kernel empties it when this is dropped, even if a program still has it.
    pub fn of_perf_events(entries: usize) -> io::Result<Self> {
        Self::create(PERF_EVENT_ARRAY, size_of::<i32>(), entries, 0)
    }

    pub fn of_cgroups(entries: usize) -> io::Result<Self> {
        Self::create(CGROUP_ARRAY, size_of::<i32>(), entries, 0)
    }

    /// For a program to refer to while it is loaded.
    pub fn descriptor(&self) -> i32 {
        self.fd.as_raw_fd()
    }

    /// Puts an event or a cgroup in a map of those.
    pub fn set(&self, index: u32, entry: BorrowedFd<'_>) -> io::Result<()> {
        if self.value_bytes != size_of::<i32>() {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        let value = entry.as_raw_fd();
        let attr =
            MapUpdate { map: self.descriptor() as u64, key: &index, value: &value, flags: 0 };
        // SAFETY: the kernel reads one key and one value, which have those sizes and outlive the call.
        unsafe { bpf(MAP_UPDATE, &attr) }.map(drop)
    }
}

/// An array that programs and the daemon both have in memory.
#[derive(Debug)]
pub struct SharedArray {
    pub map: Map,
    start: NonNull<AtomicU64>,
    words: usize,
}

// SAFETY: the mapping belongs to this value alone, and is tied to no thread.
unsafe impl Send for SharedArray {}
// SAFETY: it is reached only through atomics.
unsafe impl Sync for SharedArray {}

impl SharedArray {
    pub fn new(words_each: usize, entries: usize) -> io::Result<Self> {
        let map = Map::create(ARRAY, 8 * words_each, entries, CAN_BE_MAPPED)?;
        let (words, access) = (words_each * entries, libc::PROT_READ | libc::PROT_WRITE);
        // SAFETY: the kernel picks the address, so no existing memory is affected.
        let address = unsafe {
            libc::mmap(
                std::ptr::null_mut(),
                8 * words,
                access,
                libc::MAP_SHARED,
                map.descriptor(),
                0,
            )
        };
        match NonNull::new(address.cast()).filter(|_| address != libc::MAP_FAILED) {
            Some(start) => Ok(Self { map, start, words }),
            None => Err(io::Error::last_os_error()),
        }
    }

    /// The words of each entry.
    pub fn entries(&self) -> std::slice::ChunksExact<'_, AtomicU64> {
        // SAFETY: so many aligned words are mapped read-write until `self` drops.
        let words = unsafe { std::slice::from_raw_parts(self.start.as_ptr(), self.words) };
        words.chunks_exact(self.map.value_bytes / 8)
    }
}

impl Drop for SharedArray {
    fn drop(&mut self) {
        // SAFETY: this is the range that `new` mapped, and no borrow of it outlives `self`.
        unsafe { libc::munmap(self.start.as_ptr().cast(), 8 * self.words) };
    }
}
