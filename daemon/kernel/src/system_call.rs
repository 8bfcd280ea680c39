//! What the system call that a thread is blocked in says of its wait.

use cgperf_record::WaitKind;

#[derive(Clone, Copy, Debug)]
pub struct SystemCall {
    /// On this architecture. It is negative for a thread that is in a fault or an interrupt.
    pub number: i64,
    pub arguments: [u64; 3],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Awaited {
    Kind(WaitKind),
    /// It depends on what this descriptor is.
    Descriptor(u32),
    FileLock,
    /// For the word at the address to be other than the value.
    Futex {
        address: u64,
        value: u32,
    },
    /// A futex that has its holder's id.
    PriorityFutex {
        address: u64,
    },
}

#[cfg(target_arch = "x86_64")]
const OLDER_POLLS: &[i64] = &[libc::SYS_poll, libc::SYS_select, libc::SYS_epoll_wait];
#[cfg(not(target_arch = "x86_64"))]
const OLDER_POLLS: &[i64] = &[];

impl SystemCall {
    fn of_futex(self) -> Awaited {
        const OPERATION: u64 = 0x7f;
        const LOCK_PI2: i32 = 13;
        let [address, operation, value] = self.arguments;
        match (operation & OPERATION) as i32 {
            libc::FUTEX_LOCK_PI | LOCK_PI2 => Awaited::PriorityFutex { address },
            _ => Awaited::Futex { address, value: value as u32 },
        }
    }

    pub fn awaited(self) -> Awaited {
        let [first, second, _] = self.arguments;
        let is_lock = [libc::F_SETLKW, libc::F_OFD_SETLKW].contains(&(second as i32));
        Awaited::Kind(match self.number {
            libc::SYS_futex => return self.of_futex(),
            libc::SYS_flock => return Awaited::FileLock,
            libc::SYS_fcntl if is_lock => return Awaited::FileLock,
            libc::SYS_read
            | libc::SYS_write
            | libc::SYS_readv
            | libc::SYS_writev
            | libc::SYS_preadv2
            | libc::SYS_pwritev2 => return Awaited::Descriptor(first as u32),
            libc::SYS_pread64
            | libc::SYS_pwrite64
            | libc::SYS_preadv
            | libc::SYS_pwritev
            | libc::SYS_fsync
            | libc::SYS_fdatasync
            | libc::SYS_sync
            | libc::SYS_syncfs
            | libc::SYS_sync_file_range
            | libc::SYS_msync
            | libc::SYS_io_getevents => WaitKind::Disk,
            libc::SYS_connect
            | libc::SYS_recvfrom
            | libc::SYS_recvmsg
            | libc::SYS_recvmmsg
            | libc::SYS_sendto
            | libc::SYS_sendmsg
            | libc::SYS_sendmmsg => WaitKind::Network,
            libc::SYS_accept | libc::SYS_accept4 => WaitKind::Idle,
            libc::SYS_semop | libc::SYS_semtimedop => WaitKind::Lock,
            libc::SYS_nanosleep | libc::SYS_clock_nanosleep => WaitKind::Sleep,
            libc::SYS_ppoll
            | libc::SYS_pselect6
            | libc::SYS_epoll_pwait
            | libc::SYS_epoll_pwait2
            | libc::SYS_io_uring_enter => WaitKind::Poll,
            number if OLDER_POLLS.contains(&number) => WaitKind::Poll,
            _ => WaitKind::Other,
        })
    }
}
