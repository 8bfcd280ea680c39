//! What /proc says of processes. A process can hold up whoever reads its memory, its mappings or its
//! `stat`, so those are for the I/O pool. The rest answers at once.

use std::fs::File;
use std::io::BufReader;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, LazyLock, OnceLock};
use std::time::{Duration, SystemTime};

use cgperf_kernel::cgroup::ResidentMemory;
use cgperf_process::Maps;
use cgperf_programs::Lineage;
use cgperf_record::{Address, Pid, Tid};
use cgperf_symbols::{FileError, Shortfall};

use crate::io_pool::{self, Resource};

/// Whether /proc numbers processes as the kernel does for us. One from an outer pid namespace has
/// other processes under our numbers.
pub fn is_of_our_namespace() -> bool {
    static IS_OURS: LazyLock<bool> = LazyLock::new(|| {
        let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
        let numbers = status.lines().find_map(|line| line.strip_prefix("NSpid:"));
        numbers.is_none_or(|numbers| numbers.split_whitespace().count() == 1)
    });
    *IS_OURS
}

/// The path of one of a thread's files.
pub fn path(tid: Tid, file: impl std::fmt::Display) -> Option<String> {
    is_of_our_namespace().then(|| format!("/proc/{tid}/{file}"))
}

pub fn read(tid: Tid, file: impl std::fmt::Display) -> Option<Vec<u8>> {
    std::fs::read(path(tid, file)?).ok()
}

pub fn read_memory(pid: Pid, address: Address, size: usize) -> Option<Vec<u8>> {
    let (memory, mut bytes) = (File::open(path(Tid::leader_of(pid), "mem")?).ok()?, vec![0; size]);
    memory.read_exact_at(&mut bytes, address.0).ok().map(|()| bytes)
}

/// Reads a byte of each page. For one that was never used, the kernel maps its shared page of zeros,
/// which takes no memory.
pub fn bring_in(pid: Pid, addresses: std::ops::Range<u64>) {
    for address in addresses.step_by(rustix::param::page_size()) {
        if read_memory(pid, Address(address), 1).is_none() {
            return;
        }
    }
}

fn read_maps(pid: Pid, tid: Tid) -> Result<Maps, FileError> {
    // A main thread that has exited shows no mappings, so ask through the others too.
    let others = std::iter::once_with(|| threads(pid)).flatten().take(4);
    let attempts = [Tid::leader_of(pid), tid].into_iter().chain(others).map(|tid| {
        let file = path(Tid::leader_of(pid), format_args!("task/{tid}/maps"));
        let text = std::fs::read(file.ok_or(FileError::Absent)?)?;
        if text.is_empty() {
            Err(FileError::Absent)
        } else {
            Ok(Maps { pid, tid, text: Arc::new(text) })
        }
    });
    cgperf_symbols::confined::first_found(attempts)
}

/// Waits for the I/O pool.
pub fn maps(pid: Pid, tid: Tid) -> Result<Maps, Shortfall> {
    Ok(io_pool::call_once(Resource::Process(pid), (), move || read_maps(pid, tid))??)
}

/// A process's first thread can exit before the others, and then stays as a zombie.
pub fn has_exited(pid: Pid) -> bool {
    let leader = Tid::leader_of(pid);
    !cgperf_kernel::thread_exists(pid, leader)
        || status(leader).is_some_and(|it| it.is_zombie()) && threads(pid).len() <= 1
}

fn read_statm(path: &str) -> Option<ResidentMemory> {
    let pages = std::fs::read_to_string(path).ok()?;
    let bytes = |field: usize| {
        Some(pages.split(' ').nth(field)?.parse::<u64>().ok()? * rustix::param::page_size() as u64)
    };
    let (resident, in_files) = (bytes(1)?, bytes(2)?);
    Some(ResidentMemory { anonymous: resident.saturating_sub(in_files), in_files })
}

/// Apart from the daemon's rings.
pub fn own_resident_memory() -> Option<ResidentMemory> {
    read_statm("/proc/self/statm")
}

pub fn resident_memory(pid: Pid) -> Option<ResidentMemory> {
    read_statm(&path(Tid::leader_of(pid), "statm")?)
}

/// A thread's `schedstat`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SchedulerStats {
    pub running_ns: u64,
    pub queued_ns: u64,
    /// How often it has been given a CPU.
    pub runs: u64,
}

impl SchedulerStats {
    pub fn open(tid: Tid) -> Option<File> {
        File::open(path(tid, "schedstat")?).ok()
    }

    pub fn read(file: &File) -> Option<Self> {
        let mut text = [0; 64];
        let length = file.read_at(&mut text, 0).ok()?;
        let mut numbers = std::str::from_utf8(&text[..length]).ok()?.split_whitespace();
        let mut next = || numbers.next()?.parse().ok();
        Some(Self { running_ns: next()?, queued_ns: next()?, runs: next()? })
    }

    pub fn runs_of(tid: Tid) -> Option<u64> {
        Some(Self::read(&Self::open(tid)?)?.runs)
    }
}

pub fn comm(pid: Pid, tid: Tid) -> Option<Arc<str>> {
    let name = read(Tid::leader_of(pid), format_args!("task/{tid}/comm"))?;
    Some(String::from_utf8_lossy(name.strip_suffix(b"\n")?).into())
}

pub fn threads(pid: Pid) -> Vec<Tid> {
    let directory = path(Tid::leader_of(pid), "task").and_then(|path| std::fs::read_dir(path).ok());
    let entries = directory.into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok().map(Tid)).collect()
}

/// What `/proc/TID/status` says of a thread.
#[derive(Clone, Copy, Debug)]
pub struct Status {
    pub pid: Pid,
    /// In its own pid namespace.
    pub own_pid: Pid,
    pub own_tid: Tid,
    caught_signals: u64,
    /// The letter that `ps` shows.
    pub state: char,
    pub uid: u32,
    pub gid: u32,
    pub resident_bytes: u64,
    /// How often it has left a CPU.
    pub switches: u64,
}

impl Status {
    pub fn is_zombie(&self) -> bool {
        matches!(self.state, 'Z' | 'X')
    }

    pub fn catches(&self, signal: rustix::process::Signal) -> bool {
        self.caught_signals >> (signal.as_raw() - 1) & 1 == 1
    }
}

/// Fields are numbered as in proc_pid_stat(5).
fn stat_fields<const N: usize>(tid: Tid, numbers: [usize; N]) -> Option<[u64; N]> {
    let stat = read(tid, format_args!("task/{tid}/stat"))?;
    let after_name = std::str::from_utf8(stat.rsplit(|&byte| byte == b')').next()?).ok()?;
    let field = |number: usize| after_name.split_whitespace().nth(number - 3)?.parse().ok();
    numbers.into_iter().map(field).collect::<Option<Vec<_>>>()?.try_into().ok()
}

/// `None` while its exec is under way. It can block.
pub fn lineage(pid: Pid) -> Option<Lineage> {
    // A main thread that has exited has none.
    let others = std::iter::once_with(|| threads(pid)).flatten().take(4);
    [Tid::leader_of(pid)].into_iter().chain(others).find_map(|tid| {
        let [start_code, end_code, start_stack] = stat_fields(tid, [26, 27, 28])?;
        (start_code > 1 && end_code > 1).then_some(Lineage { start_stack, start_code, end_code })
    })
}

/// Whether the thread has had a clock tick's worth of user or system time.
pub fn has_cpu_time(tid: Tid) -> bool {
    let times =
        io_pool::call_once(Resource::Process(Pid(tid.0)), (), move || stat_fields(tid, [14, 15]));
    times.ok().flatten().is_some_and(|[user, system]| user > 0 || system > 0)
}

/// When a thread started, counted from the boot. It tells apart two uses of one id.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StartTime(Duration);

impl StartTime {
    /// Waits for the I/O pool. `None` for a thread that is gone.
    pub fn of(tid: Tid) -> Result<Option<Self>, io_pool::Stalled> {
        io_pool::call_once(Resource::Process(Pid(tid.0)), (), move || Self::read(tid))
    }

    pub fn read(tid: Tid) -> Option<Self> {
        let [ticks] = stat_fields(tid, [22])?;
        Some(Self(Duration::from_millis(ticks * 1000 / rustix::param::clock_ticks_per_second())))
    }

    /// By the wall clock as it is set now.
    pub fn wall(self) -> SystemTime {
        let uptime = rustix::time::clock_gettime(rustix::time::ClockId::Boottime);
        SystemTime::now() - Duration::try_from(uptime).unwrap_or_default().saturating_sub(self.0)
    }
}

pub fn status(tid: Tid) -> Option<Status> {
    let bytes = read(tid, "status")?;
    let text = String::from_utf8_lossy(&bytes);
    let field =
        |key| text.lines().find_map(|line| line.strip_prefix(key)?.split_whitespace().next());
    let innermost = |key, fallback| {
        let numbers = text.lines().find_map(|line| line.strip_prefix(key)).or(field(fallback))?;
        numbers.split_whitespace().next_back()?.parse().ok()
    };
    Some(Status {
        pid: Pid(field("Tgid:")?.parse().ok()?),
        own_pid: Pid(innermost("NStgid:", "Tgid:")?),
        own_tid: Tid(innermost("NSpid:", "Pid:")?),
        caught_signals: u64::from_str_radix(field("SigCgt:")?, 16).ok()?,
        state: field("State:")?.chars().next()?,
        uid: field("Uid:")?.parse().ok()?,
        gid: field("Gid:")?.parse().ok()?,
        resident_bytes: field("VmRSS:").and_then(|kib| kib.parse::<u64>().ok()).unwrap_or(0) * 1024,
        switches: field("voluntary_ctxt_switches:")?.parse::<u64>().ok()?
            + field("nonvoluntary_ctxt_switches:")?.parse::<u64>().ok()?,
    })
}

/// As [`cgperf_symbols::interrupt_code`]. Reading kallsyms takes a tenth of a second, so it is done once.
pub fn interrupt_code() -> Arc<[Range<u64>]> {
    static CODE: OnceLock<Arc<[Range<u64>]>> = OnceLock::new();
    if let Some(code) = CODE.get() {
        return code.clone();
    }
    let Ok(kallsyms) = File::open("/proc/kallsyms") else { return Arc::default() };
    CODE.get_or_init(|| cgperf_symbols::interrupt_code(BufReader::new(kallsyms)).into()).clone()
}
