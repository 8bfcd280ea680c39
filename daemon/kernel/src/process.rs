//! The daemon's own resources, and questions about other tasks.

use cgperf_record::{CpuId, Pid, Tid};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// Sessions hold a descriptor for each event on each CPU, which outgrows the usual soft limit.
pub fn raise_descriptor_limit() -> std::io::Result<()> {
    let hard = getrlimit(Resource::Nofile).maximum;
    Ok(setrlimit(Resource::Nofile, Rlimit { current: hard, maximum: hard })?)
}

/// As far as the daemon may.
pub fn raise_locked_memory_limit() {
    let hard = getrlimit(Resource::Memlock).maximum;
    let raise_to = |limit| setrlimit(Resource::Memlock, Rlimit { current: limit, maximum: limit });
    let _ = raise_to(None).or_else(|_| raise_to(hard));
}

/// glibc otherwise keeps the heap at its high-water mark.
pub fn release_free_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: takes no pointer, and is safe to call from any thread at any time.
    unsafe {
        libc::malloc_trim(0);
    }
}

/// What glibc's allocator has handed out. It wraps at 4 GiB.
pub fn heap_in_use() -> Option<u32> {
    #[cfg(target_env = "gnu")]
    {
        // SAFETY: takes no pointer, and is safe to call from any thread at any time.
        let heap = unsafe { libc::mallinfo() };
        Some(heap.uordblks.wrapping_add(heap.hblkhd).cast_unsigned())
    }
    #[cfg(not(target_env = "gnu"))]
    None
}

/// Makes glibc give large blocks back as they are freed, and keep few heaps. By default it has eight
/// for each CPU, and each holds on to its own high-water mark. Call it before any thread starts.
pub fn tune_allocator() {
    #[cfg(target_env = "gnu")]
    // SAFETY: these take no pointers, and only set the allocator's parameters.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 2);
        // With less, a busy stream's buffers would be faulted in anew in each round.
        libc::mallopt(libc::M_MMAP_THRESHOLD, 4 << 20);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 8 << 20);
    }
}

/// The CPU time of the calling thread.
pub fn thread_cpu_time() -> std::time::Duration {
    let time = rustix::time::clock_gettime(rustix::time::ClockId::ThreadCPUTime);
    time.try_into().unwrap_or_default()
}

/// True for a zombie too.
pub fn thread_exists(pid: Pid, tid: Tid) -> bool {
    // SAFETY: takes no pointer, and signal 0 only checks that the thread exists.
    let result = unsafe { libc::syscall(libc::SYS_tgkill, pid.0, tid.0, 0) };
    result == 0 || std::io::Error::last_os_error().raw_os_error() == Some(libc::EPERM)
}

/// Pins the calling thread.
pub fn run_only_on(cpu: CpuId) -> std::io::Result<()> {
    let (mut cpus, cpu) = (rustix::thread::CpuSet::new(), cpu.0 as usize);
    if cpu < rustix::thread::CpuSet::MAX_CPU {
        cpus.set(cpu);
    }
    Ok(rustix::thread::sched_setaffinity(None, &cpus)?)
}

/// A seccomp profile can allow a ring to be set up and still forbid its use.
pub fn may_enter_io_uring() -> bool {
    // SAFETY: the descriptor is invalid, so the call fails before it reads any other argument.
    unsafe { libc::syscall(libc::SYS_io_uring_enter, -1, 0, 0, 0, 0, 0) };
    std::io::Error::last_os_error().raw_os_error() == Some(libc::EBADF)
}

/// Gives the calling thread the lowest real-time priority, or takes that away. Threads that it starts
/// do not inherit it.
pub fn set_real_time(is_on: bool) -> std::io::Result<()> {
    let (policy, priority) = if is_on { (libc::SCHED_FIFO, 1) } else { (libc::SCHED_OTHER, 0_i32) };
    let policy = policy | libc::SCHED_RESET_ON_FORK;
    // SAFETY: the kernel's `sched_param` is one int, which it only reads.
    match unsafe { libc::syscall(libc::SYS_sched_setscheduler, 0, policy, &priority) } {
        0 => Ok(()),
        _ => Err(std::io::Error::last_os_error()),
    }
}

/// Returns how many bytes there were before one that the thread could not read itself. It can block.
pub fn read_memory(tid: Tid, address: u64, into: &mut [u8]) -> usize {
    let own = libc::iovec { iov_base: into.as_mut_ptr().cast(), iov_len: into.len() };
    let other = libc::iovec { iov_base: address as *mut _, iov_len: into.len() };
    // SAFETY: the kernel writes only to `into`. The other address is not used in this process.
    let read = unsafe { libc::process_vm_readv(tid.0 as i32, &own, 1, &other, 1, 0) };
    read.try_into().unwrap_or(0)
}
