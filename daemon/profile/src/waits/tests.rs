use cgperf_record::SourceLine;
use cgperf_record::WaitKind::*;

use super::*;
use crate::{Dso, FrameKind};

/// Leaf first. Each is `name@file`, or a name in the file of the frame before it.
fn stack(text: &str) -> Vec<Arc<Frame>> {
    let mut file = "";
    let frame = |word| {
        let name;
        (name, file) = str::split_once(word, '@').unwrap_or((word, file));
        let path = if file.ends_with(".py") { "[python]" } else { file };
        let source = file.ends_with(".py").then(|| SourceLine {
            file: file.replace("LIB", "/usr/lib/python3.11").into(),
            line: 1,
            function_line: 1,
        });
        let (name, kind) =
            ((name != "?").then(|| name.into()), FrameKind::of(path, file == "kernel"));
        Arc::new(Frame::new(Dso::named(path), 16, name, kind).with_source(source, false))
    };
    text.split_whitespace().map(frame).collect()
}

#[track_caller]
fn check(text: &str, site: &str, kind: WaitKind, pool_from: Option<usize>) {
    let frames = stack(text);
    let found = (&*frames[site_of(&frames)].name, classify(&frames, None));
    assert_eq!(found, (site, Verdict { kind, pool_from }), "{text}");
}

const FUTEX: &str = "schedule@kernel futex_wait do_futex";
const EPOLL: &str = "schedule@kernel ep_poll epoll_wait@libc.so.6";
const START: &str = "start_thread@libc.so.6 clone3";

#[test]
fn the_outermost_function_that_waits_says_what_for() {
    let row_lock =
        "WaitEventSetWait@postgres WaitLatch ProcSleep ? LockAcquireExtended LockAcquire";
    check(
        &format!("{EPOLL} {row_lock} XactLockTableWait heap_update"),
        "XactLockTableWait",
        Lock,
        None,
    );
    let in_socket = "WaitEventSetWait@postgres secure_read ? pq_getbyte";
    check(&format!("{EPOLL} {in_socket} PostgresMain ?"), "PostgresMain", Idle, None);
    check(
        &format!("{EPOLL} {in_socket} CopyGetData a b PostgresMain"),
        "CopyGetData",
        Network,
        None,
    );
    check(&format!("{FUTEX} ?@libc.so.6 pthread_mutex_lock pay@app main"), "pay", Lock, None);
    check("schedule@kernel io_schedule pread64@libc.so.6 load@app", "load", Disk, None);
}

#[test]
fn only_an_event_loops_own_poll_is_idle() {
    check(&format!("{EPOLL} aeProcessEvents@redis aeMain main"), "aeProcessEvents", Idle, None);
    check(&format!("{EPOLL} ask_peer@redis aeProcessEvents aeMain"), "ask_peer", Poll, None);
}

#[test]
fn a_pools_thread_is_idle_until_it_runs_a_task() {
    let park = format!(
        "{FUTEX} pthread_cond_wait@libc.so.6 Parker::park@libjvm.so jdk.internal.misc.Unsafe.park@[java]"
    );
    let (package, run) =
        ("java.util.concurrent", "java.util.concurrent.ThreadPoolExecutor.runWorker");
    let take = format!("{package}.ThreadPoolExecutor.getTask");
    check(&format!("{park} {package}.LinkedBlockingQueue.take {take} {run}"), &take, Idle, None);
    check(&format!("{park} {package}.FutureTask.get Shop.ask {run}"), "Shop.ask", Condition, None);
    check(
        &format!("{park} {package}.LinkedBlockingQueue.take Shop.ask {run}"),
        "Shop.ask",
        Condition,
        None,
    );

    let lock = format!("{FUTEX} sem_wait@libc.so.6 PyThread_acquire_lock_timed@python3");
    let worker = "_worker@LIB/concurrent/futures/thread.py";
    check(&format!("{lock} {worker} Thread.run@LIB/threading.py"), "_worker", Idle, None);
    let task = format!("_WorkItem.run@LIB/concurrent/futures/thread.py {worker}");
    check(&format!("{lock} {task}"), "_WorkItem.run", Lock, None);
    check(
        &format!("{FUTEX} pthread_cond_timedwait@libc.so.6 ?@python3 {worker}"),
        "_worker",
        Lock,
        None,
    );
}

#[test]
fn a_condition_is_a_pools_only_in_the_function_that_a_thread_starts_in() {
    let signal = format!("{FUTEX} pthread_cond_wait@libc.so.6");
    check(&format!("{signal} work@app {START}"), "work", Condition, Some(3));
    check(&format!("{signal} await_reply@app work {START}"), "await_reply", Condition, None);
    check(&format!("{signal} main@app __libc_start_main@libc.so.6"), "main", Condition, None);
    check(
        &format!("{signal} Monitor::wait@libjvm.so VMThread::run {START}"),
        "Monitor::wait",
        Idle,
        None,
    );
}
