//! Where a file's bytes lie on its disk.

use std::os::fd::{AsFd, AsRawFd};

const FS_IOC_FIEMAP: u32 = 0xc020_660b;
/// Unknown, not yet allocated, and stored among metadata.
const HAS_NO_PLACE: u32 = 0x2 | 0x4 | 0x100 | 0x200 | 0x400;

/// The kernel's `fiemap`, with room for one `fiemap_extent`.
#[repr(C)]
#[derive(Default)]
struct Request {
    start: u64,
    length: u64,
    flags: u32,
    extents_found: u32,
    extents_wanted: u32,
    _reserved: u32,
    extent: Extent,
}

#[repr(C)]
#[derive(Default)]
struct Extent {
    logical: u64,
    physical: u64,
    length: u64,
    _reserved: [u64; 2],
    flags: u32,
    _more_reserved: [u32; 3],
}

/// The offset of the file's first byte on its disk. `None` until it has been written there, and on
/// file systems without a disk. It can block.
pub fn place_on_disk(file: impl AsFd) -> Option<u64> {
    let mut request = Request { length: 1, extents_wanted: 1, ..Request::default() };
    // SAFETY: `request` has the kernel's layout, and room for the one extent that it asks for.
    let outcome =
        unsafe { libc::ioctl(file.as_fd().as_raw_fd(), FS_IOC_FIEMAP as _, &mut request) };
    let is_placed = request.extents_found == 1 && request.extent.flags & HAS_NO_PLACE == 0;
    (outcome == 0 && is_placed).then_some(request.extent.physical)
}
