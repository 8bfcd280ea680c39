//! The functions through which programs wait, and what each says of the wait.
//!
//! A name is written without its leading underscores, and may start or end in `*`. For Python's
//! standard library it is `file:function`, without the class.

use std::collections::HashMap;
use std::sync::LazyLock;

use cgperf_record::WaitKind::{self, *};

use crate::{Frame, FrameKind};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// It is on the way to some wait, and says no more.
    Passes,
    Waits(WaitKind),
    /// A wait on a condition variable, which may be a pool's.
    WaitsForSignal,
    /// A wait for the next item of a queue.
    Takes,
    /// An event loop, whose own poll is a wait for work.
    Loops,
    /// Nothing but a thread without work waits there.
    Idles,
    /// What it calls is a task, whose waits are not those of the pool around it.
    RunsTask,
}

const IN_KERNEL: &[(Role, &str)] = &[
    (Role::Waits(RunQueue), "preempt_schedule* cond_resched* irqentry_exit*"),
    (Role::Waits(Throttled), "throttle_cfs_rq_work"),
    (
        Role::Waits(Memory),
        "mem_cgroup_handle_over_high try_to_free_* reclaim_throttle do_swap_page handle_userfault",
    ),
    (
        Role::Waits(Disk),
        "io_schedule* blk_io_schedule folio_wait_* wait_on_page_* submit_bio_wait jbd2_log_wait_* \
         balance_dirty_pages* vfs_fsync* do_fsync do_io_getevents",
    ),
    (
        Role::Waits(Lock),
        "mutex_lock* rwsem_down_* down_read* down_write* rt_mutex_* percpu_rwsem_wait futex_lock_pi \
         locks_lock_* flock_lock_* fcntl_setlk* do_lock_file_wait do_semtimedop",
    ),
    (Role::Waits(Idle), "inet_csk_accept unix_accept do_accept sys_accept4*"),
    (
        Role::Waits(Network),
        "sk_wait_data sk_stream_wait_* skb_wait_for_more_packets inet_stream_connect sock_recvmsg \
         sock_sendmsg sock_read_iter sock_write_iter unix_stream_* sock_alloc_send_pskb",
    ),
    (Role::Waits(Pipe), "pipe_read pipe_write anon_pipe_read anon_pipe_write pipe_wait*"),
    (Role::Waits(Poll), "ep_poll* do_epoll_wait do_sys_poll do_poll* do_select* io_cqring_wait"),
    (Role::Waits(Condition), "futex_wait* futex_do_wait do_futex"),
    (Role::Waits(Sleep), "do_nanosleep hrtimer_nanosleep"),
];

const NATIVE: &[(Role, &str)] = &[
    // The C library, for programs that have it built in.
    (
        Role::Passes,
        "syscall* internal_syscall_cancel futex_* lll_lock_wait* libc_read libc_write libc_recv* \
         libc_send* read write recv recvfrom recvmsg send sendto sendmsg poll ppoll select \
         epoll_wait epoll_pwait* nanosleep clock_nanosleep* usleep sleep fsync fdatasync flock \
         fcntl* timedwait* pthread_join* pthread_clockjoin_ex pthread_barrier_wait",
    ),
    (
        Role::Waits(Lock),
        "pthread_mutex_lock* pthread_mutex_timedlock* pthread_mutex_clocklock* pthread_rwlock_* \
         lll_lock_wait_private lll_mutex_lock* sem_wait* sem_timedwait* sem_clockwait* new_sem_wait*",
    ),
    (Role::WaitsForSignal, "pthread_cond_wait* pthread_cond_timedwait* pthread_cond_clockwait*"),
    // C++.
    (
        Role::Waits(Lock),
        "gthread_mutex_lock std::mutex::* std::recursive_mutex::* std::timed_mutex::* \
         std::shared_mutex::* std::__shared_mutex* std::lock_guard* std::unique_lock* \
         std::scoped_lock* std::shared_lock* absl::Mutex::Lock* absl::Mutex::ReaderLock*",
    ),
    (Role::WaitsForSignal, "gthread_cond_* std::condition_variable* std::__condvar::*"),
    (
        Role::Waits(Condition),
        "std::future* std::__future_base* std::__atomic_futex* std::thread::join*",
    ),
    (Role::Passes, "std::this_thread::sleep* absl::synchronization_internal::*"),
    // Rust.
    (
        Role::Passes,
        "std::sys::pal::unix::futex::* std::sys::sync::thread_parking::* std::thread::park* \
         std::thread::sleep* std::thread::functions::* std::io::* std::net::* std::sys::net::* \
         std::sys::fd::* <std::net::* <std::io::* <std::sys::* <std::fs::* std::fs::* \
         parking_lot_core::* mio::* <mio::*",
    ),
    (
        Role::Waits(Lock),
        "*std::sys::sync::mutex::* *std::sys::sync::rwlock::* *std::sync::poison::mutex::* \
         *std::sync::poison::rwlock::* *std::sync::mutex::* *parking_lot::raw_mutex::* \
         *parking_lot::raw_rwlock::* *lock_api::*",
    ),
    (Role::WaitsForSignal, "*std::sys::sync::condvar::* *::condvar::Condvar*"),
    (
        Role::Takes,
        "*std::sync::mpmc::* *std::sync::mpsc::Receiver* *crossbeam_channel::channel::Receiver*",
    ),
    (
        Role::Idles,
        "*tokio::runtime::scheduler::multi_thread::park::* *tokio::runtime::scheduler::multi_thread::worker::Context::park* \
         *tokio::runtime::blocking::pool::Inner* *rayon_core::sleep::*",
    ),
    (Role::Loops, "*tokio::runtime::io::driver::*"),
    // Go, whose goroutines wait without a thread.
    (
        Role::Passes,
        "syscall.* internal/runtime/syscall* runtime/internal/syscall.* internal/poll.* os.(*File).* runtime.futex* runtime.usleep*",
    ),
    (
        Role::Idles,
        "runtime.stopm runtime.stoplockedm runtime.mPark runtime.sysmon runtime.templateThread \
         runtime.notetsleepg runtime.netpoll",
    ),
    // CPython.
    (
        Role::Waits(Lock),
        "take_gil PyEval_RestoreThread PyEval_AcquireThread PyThread_acquire_lock* PyMutex_Lock*",
    ),
    (Role::Waits(Condition), "PyThread_join_thread PyEvent_Wait*"),
    // HotSpot.
    (Role::Waits(Lock), "ObjectMonitor::enter* ObjectMonitor::EnterI ObjectSynchronizer::enter*"),
    (Role::Waits(Condition), "ObjectMonitor::wait Parker::park"),
    (
        Role::Idles,
        "os::signal_wait Threads::destroy_vm ContinueInNewThread* CallJavaMainInNewThread",
    ),
    // Event loops.
    (
        Role::Loops,
        "uv__io_poll uv_run aeApiPoll aeProcessEvents aeMain ngx_epoll_process_events \
         ngx_process_events_and_timers epoll_dispatch event_base_loop ev_run g_main_context_iterate* \
         g_main_loop_run sd_event_wait sd_event_run",
    ),
    (Role::WaitsForSignal, "uv_cond_wait uv_cond_timedwait"),
    (Role::Passes, "uv__sem_wait"),
    (Role::Idles, "uv_sem_wait *::BlockingPop* bioProcessBackgroundJobs"),
    // PostgreSQL.
    (Role::Passes, "WaitEventSetWait* WaitLatch* pg_usleep pq_recvbuf pq_getbyte SocketBackend"),
    (
        Role::Waits(Lock),
        "ProcSleep WaitOnLock LockAcquire* LWLockAcquire* LWLockWaitForVar PGSemaphoreLock s_lock \
         perform_spin_delay",
    ),
    (Role::Waits(Condition), "ConditionVariableTimedSleep ConditionVariableSleep"),
    (Role::Waits(Network), "secure_read secure_write"),
    (
        Role::Idles,
        "ReadCommand PostgresMain ServerLoop PostmasterMain CheckpointerMain BackgroundWriterMain \
         WalWriterMain AutoVacLauncherMain ApplyLauncherMain SysLoggerMain",
    ),
];

const JAVA: &[(Role, &str)] = &[
    (
        Role::Waits(Lock),
        "*Lock.lock* *Lock.tryLock *Lock$ReadLock.lock* *Lock$WriteLock.lock* *StampedLock.acquire* \
         *.Semaphore.acquire* *.Semaphore.tryAcquire",
    ),
    (
        Role::Waits(Condition),
        "*$ConditionObject.await* *.CountDownLatch.await *Task.get *Future.get *Future.join java.lang.Thread.join",
    ),
    (Role::WaitsForSignal, "java.lang.Object.wait*"),
    (Role::Takes, "*Queue.take *Queue.poll *Deque.take* *Deque.poll*"),
    (Role::Waits(Sleep), "java.lang.Thread.sleep*"),
    (
        Role::Waits(Network),
        "*SocketImpl.read *SocketImpl.write *SocketImpl.connect java.net.Socket*",
    ),
    (
        Role::Idles,
        "*ThreadPoolExecutor.getTask *.ForkJoinPool.awaitWork *.ReferenceQueue.remove* \
         *.Reference.waitForReferencePendingList java.util.TimerThread.mainLoop *.ServerSocket.accept \
         *.ServerSocketChannelImpl.accept *.ProcessHandleImpl.waitForProcessExit0 \
         *.QueuedThreadPool$Runner.idleJobPoll *.ReservedThreadExecutor$ReservedThread.reservedWait",
    ),
    (
        Role::Passes,
        "org.apache.tomcat.util.threads.TaskQueue.* io.netty.channel.epoll.Native.* io.netty.channel.nio.Selected*",
    ),
    (
        Role::Loops,
        "*.NioEventLoop.select *.NioIoHandler.select *.EpollEventLoop.epollWait* *$Poller.run \
         *.ManagedSelector.nioSelect *.ServerImpl$Dispatcher.run sun.nio.ch.Poller.pollLoop",
    ),
    (Role::RunsTask, "*ThreadPoolExecutor.runWorker *.FutureTask.run* *.ForkJoinTask.doExec"),
];

const PYTHON: &[(Role, &str)] = &[
    (Role::Waits(Lock), "threading.py:acquire synchronize.py:__enter__"),
    (
        Role::Waits(Condition),
        "threading.py:join _base.py:result _base.py:wait _base.py:as_completed queue.py:put pool.py:get",
    ),
    (Role::WaitsForSignal, "threading.py:wait"),
    (Role::Takes, "queue.py:get queues.py:get"),
    (
        Role::Waits(Network),
        "socket.py:readinto socket.py:create_connection ssl.py:read ssl.py:send ssl.py:do_handshake",
    ),
    (
        Role::Idles,
        "thread.py:_worker pool.py:worker pool.py:_handle_* process.py:_process_worker \
         threading.py:_shutdown socket.py:accept",
    ),
    (Role::Loops, "base_events.py:_run_once socketserver.py:serve_forever"),
    (Role::RunsTask, "thread.py:run events.py:_run pool.py:mapstar socketserver.py:finish_request"),
];

/// Whole names are found at once, and the patterns are few.
struct Index {
    whole: HashMap<&'static str, Role>,
    patterns: Vec<(&'static str, Role)>,
}

impl Index {
    fn of(table: &[(Role, &'static str)]) -> Self {
        let all = table
            .iter()
            .flat_map(|&(role, names)| names.split_whitespace().map(move |name| (name, role)));
        let (patterns, whole): (Vec<_>, Vec<_>) =
            all.partition(|(name, _)| name.starts_with('*') || name.ends_with('*'));
        Self { whole: whole.into_iter().collect(), patterns }
    }

    /// Of two patterns that match, the later counts.
    fn find(&self, name: &str) -> Option<Role> {
        let matches = |pattern: &str| match (pattern.starts_with('*'), pattern.ends_with('*')) {
            (true, true) => name.contains(pattern.trim_matches('*')),
            (true, false) => name.ends_with(pattern.trim_matches('*')),
            (false, _) => name.starts_with(pattern.trim_matches('*')),
        };
        let by_pattern =
            || self.patterns.iter().rfind(|(it, _)| matches(it)).map(|(_, role)| *role);
        self.whole.get(name).copied().or_else(by_pattern)
    }
}

/// Code that comes with the language, or with the system.
pub fn is_standard(frame: &Frame) -> bool {
    let file = frame.source.as_ref().map_or("", |source| &source.file);
    match frame.kind {
        FrameKind::Kernel => true,
        FrameKind::Native | FrameKind::Jit => frame.dso.is_system_library(),
        FrameKind::Java => ["java.", "javax.", "jdk.", "sun.", "com.sun."]
            .iter()
            .any(|it| frame.name.starts_with(it)),
        FrameKind::Python => {
            let is_in_library = file.contains("/lib/python3") || file.contains("/lib64/python3");
            is_in_library && !file.contains("-packages/") || file.starts_with("<frozen ")
        }
        FrameKind::JavaScript => file.starts_with("node:"),
    }
}

pub fn role_of(frame: &Frame) -> Option<Role> {
    static INDEXES: LazyLock<[Index; 4]> =
        LazyLock::new(|| [IN_KERNEL, NATIVE, JAVA, PYTHON].map(Index::of));
    let [kernel, native, java, python] = &*INDEXES;
    // glibc has aliases such as `__GI___read`, and compilers make copies such as `do_poll.constprop.0`.
    let plain =
        frame.name.trim_start_matches('_').trim_start_matches("GI_").trim_start_matches('_');
    match frame.kind {
        FrameKind::Kernel => kernel.find(plain.split('.').next()?),
        FrameKind::Native | FrameKind::Jit => native.find(plain.trim_end_matches(".abi0")),
        FrameKind::Java => java.find(&frame.name),
        FrameKind::Python => {
            let file =
                frame.source.as_ref().filter(|_| is_standard(frame))?.file.rsplit('/').next()?;
            python.find(&format!("{file}:{}", frame.name.rsplit('.').next()?))
        }
        FrameKind::JavaScript => None,
    }
}
