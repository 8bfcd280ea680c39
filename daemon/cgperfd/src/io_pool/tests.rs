use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc;

use super::*;

const SECOND: Duration = Duration::from_secs(1);

#[test]
fn a_stalled_job_is_waited_for_once_and_holds_up_no_other() {
    let mount = Resource::Mount { major: 1, minor: 1 };
    let (release, released) = mpsc::channel::<()>();
    let started = Arc::new(AtomicUsize::new(0));
    let count = started.clone();
    let stall = move || {
        count.fetch_add(1, Ordering::Relaxed);
        released.recv().is_ok()
    };
    assert_eq!(call_once(mount, "file", stall), Err(Stalled));
    assert_eq!(call_once(mount, "file", || true), Err(Stalled));
    assert_eq!(call_once(mount, "another file", || true), Ok(true));
    assert!(overdue().contains(&mount));
    drop(release);
    while call_once(mount, "file", || true) != Ok(true) {
        std::thread::yield_now();
    }
    assert_eq!(started.load(Ordering::Relaxed), 1);
}

#[test]
fn a_job_that_computes_is_waited_for() {
    let compute = || {
        let began = Instant::now();
        while began.elapsed() < SECOND * 3 / 2 {}
    };
    assert_eq!(call(Resource::Mount { major: 1, minor: 2 }, compute), Ok(()));
}

#[test]
fn a_stalled_resource_gets_a_few_threads_and_is_tried_ever_more_seldom() {
    let origin = Instant::now();
    let mut queue = Queue::new(SECOND, origin);
    (0..100).for_each(|_| queue.push(Job::new(None, || ())));
    let mut starts = Vec::new();
    for second in 0..60 {
        while queue.start_next(origin + SECOND * second).is_some() {
            starts.push(second);
        }
    }
    assert_eq!(starts, [0, 0, 0, 0, 2, 6, 14, 30]);

    // One that ends shows that the others are stuck on something else.
    let last = queue.running().pop().unwrap();
    queue.finish(&last, origin + SECOND * 60);
    assert_eq!(std::iter::from_fn(|| queue.start_next(origin + SECOND * 60)).count(), 4);
}

#[test]
fn a_slow_resource_cannot_keep_callers_waiting_all_the_time() {
    let origin = Instant::now();
    let mut queue = Queue::new(SECOND, origin);
    let waits = (0..600).take_while(|&tick| queue.charge_wait(TICK, origin + TICK * tick));
    assert_eq!(waits.count(), 49);
    assert!(queue.charge_wait(TICK, origin + SECOND * 10));
}

#[test]
fn a_job_that_stalls_among_many_holds_up_none_of_those_after_it() {
    let (release, released) = mpsc::channel::<()>();
    let released = Arc::new(Mutex::new(released));
    let job = |number: u32| {
        let released = released.clone();
        let work = move || {
            if number == 1 {
                let _ = released.lock().recv();
            }
            number
        };
        (Resource::Process(Pid(number)), work)
    };
    assert_eq!(call_each((0..4).map(job), 1), [Ok(0), Err(Stalled), Ok(2), Ok(3)]);
    assert!(overdue().contains(&Resource::Process(Pid(1))));
    drop(release);
}
