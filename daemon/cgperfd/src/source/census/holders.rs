//! Who has the lock that a thread waits for.

use std::time::{Duration, Instant};

use cgperf_kernel::{Awaited, read_memory};
use cgperf_record::{Pid, Tid};
use hashbrown::HashMap;

use crate::procfs;

/// What glibc's waiters expect in the futex of a mutex, and of a lock that a writer has.
const CONTENDED_MUTEX: u32 = 2;
const CONTENDED_BY_WRITER: u32 = 3;
/// In bytes from the aligned word that has the futex.
const MUTEX_OWNER: u64 = 8;
const WRITER: u64 = 16;
/// In the futex of a robust or priority-inheriting mutex.
const HAS_WAITERS: u32 = 1 << 31;
const TID_BITS: u32 = (1 << 30) - 1;
/// musl's plain mutexes have this in the place of an id.
const EBUSY: u32 = 16;
const LISTING_LIFE: Duration = Duration::from_secs(1);

/// The threads of one process, by their ids in its own pid namespace.
struct Listing {
    pid: Pid,
    made: Instant,
    threads: HashMap<Tid, Tid>,
}

#[derive(Default)]
pub struct Holders {
    listing: Option<Listing>,
}

fn word_at(tid: Tid, address: u64) -> Option<u32> {
    let mut bytes = [0; 4];
    (read_memory(tid, address, &mut bytes) == bytes.len()).then(|| u32::from_le_bytes(bytes))
}

/// In `/proc/locks`, a waiter's line has an arrow, and the number of the lock that it waits for.
fn holder_in_locks(locks: &str, waiter: Pid) -> Option<Pid> {
    let lines = || locks.lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
    let pid = waiter.to_string();
    let mut awaited = lines().filter_map(|fields| match fields[..] {
        [number, "->", _, _, _, owner, ..] if owner == pid => Some(number),
        _ => None,
    });
    // Which of its threads waits for which is not told.
    let number = awaited.next().filter(|first| awaited.all(|other| other == *first))?;
    lines().find_map(|fields| match fields[..] {
        [found, kind, _, _, owner, ..] if found == number && kind != "->" => {
            owner.parse().ok().map(Pid)
        }
        _ => None,
    })
}

impl Holders {
    fn thread_of(&mut self, pid: Pid, own_id: Tid) -> Option<Tid> {
        let is_it = |tid: &Tid| {
            procfs::status(*tid).is_some_and(|it| it.pid == pid && it.own_tid == own_id)
        };
        if is_it(&own_id) {
            return Some(own_id);
        }
        procfs::status(Tid::leader_of(pid)).filter(|leader| leader.own_pid != pid)?;
        self.listing.take_if(|it| it.pid != pid || it.made.elapsed() > LISTING_LIFE);
        let listing = self.listing.get_or_insert_with(|| {
            let own = |tid| Some((procfs::status(tid)?.own_tid, tid));
            Listing {
                pid,
                made: Instant::now(),
                threads: procfs::threads(pid).into_iter().filter_map(own).collect(),
            }
        });
        listing.threads.get(&own_id).copied()
    }

    /// For a plain futex it is a guess, until the stack shows that this is one of a lock.
    pub fn of(&mut self, pid: Pid, tid: Tid, awaited: Awaited) -> Option<Tid> {
        let own_id = match awaited {
            Awaited::Futex { address, value: CONTENDED_MUTEX } => {
                word_at(tid, address.checked_add(MUTEX_OWNER)?)?
            }
            Awaited::Futex { address, value: CONTENDED_BY_WRITER } => {
                word_at(tid, (address & !7).checked_add(WRITER)?)?
            }
            Awaited::Futex { address, value } if value & HAS_WAITERS != 0 => {
                Some(word_at(tid, address)? & TID_BITS).filter(|&id| id != EBUSY)?
            }
            Awaited::PriorityFutex { address } => word_at(tid, address)? & TID_BITS,
            Awaited::FileLock => {
                let locks = std::fs::read_to_string("/proc/locks").ok()?;
                // A lock of its own process is some other thread's.
                return holder_in_locks(&locks, pid).filter(|&it| it != pid).map(Tid::leader_of);
            }
            _ => return None,
        };
        self.thread_of(pid, Some(Tid(own_id)).filter(|id| id.0 != 0)?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_locks_holder_is_on_the_line_that_its_waiters_follow() {
        let locks = "1: POSIX  ADVISORY  WRITE 40 fe:00:77 0 EOF\n\
                     2: FLOCK  ADVISORY  WRITE 41 fe:00:78 0 EOF\n\
                     2: -> FLOCK  ADVISORY  WRITE 50 fe:00:78 0 EOF\n\
                     2:  -> FLOCK  ADVISORY  WRITE 51 fe:00:78 0 EOF\n\
                     3: OFDLCK ADVISORY  WRITE -1 fe:00:79 0 EOF\n\
                     3: -> POSIX  ADVISORY  WRITE 52 fe:00:79 0 EOF\n";
        let holders = [50, 51, 52, 41].map(|pid| holder_in_locks(locks, Pid(pid)).map(|it| it.0));
        assert_eq!(holders, [Some(41), Some(41), None, None]);
        for length in 0..locks.len() {
            assert!([None, Some(Pid(41))].contains(&holder_in_locks(&locks[..length], Pid(50))));
        }
    }
}
