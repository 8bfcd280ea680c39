//! A program that the kernel runs for each task, as a file is read.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use super::{ATTACH_TO_ITERATOR, bpf};

const LINK_CREATE: i32 = 28;
const ITERATOR_CREATE: i32 = 33;

pub struct TaskIterator {
    link: OwnedFd,
}

impl TaskIterator {
    pub fn new(program: &OwnedFd) -> io::Result<Self> {
        let (target, flags) = (0, 0);
        let attr = [program.as_raw_fd() as u32, target, ATTACH_TO_ITERATOR, flags];
        // SAFETY: the attr has no pointers, and the result is a descriptor that nothing else owns.
        Ok(Self { link: unsafe { OwnedFd::from_raw_fd(bpf(LINK_CREATE, &attr)?) } })
    }

    /// What the program writes in one pass. Each read runs it until there are as many bytes as were
    /// asked for, unless some are left from the read before.
    pub fn open(&self) -> io::Result<File> {
        let attr = [self.link.as_raw_fd() as u32, 0];
        // SAFETY: the attr has no pointers, and the result is a descriptor that nothing else owns.
        Ok(unsafe { File::from_raw_fd(bpf(ITERATOR_CREATE, &attr)?) })
    }
}
