//! Many short jobs, each on a resource of its own. Waking a thread costs more than such a job, so one
//! thread goes from each to the next, and more join only if that takes long.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::{Job, POOL, Pool, Resource, Stalled, Starter, State, take_result};

/// One more thread joins after each, since those at work may have stalled.
const WAIT_FOR_HELP: Duration = Duration::from_millis(20);

/// The jobs that have not been queued yet.
pub(super) type Relay = Mutex<VecDeque<(Resource, Arc<Job>)>>;

impl Pool {
    pub(super) fn start_next_of(&'static self, state: &mut State, relay: &Relay, by: Starter) {
        loop {
            let Some((resource, job)) = relay.lock().pop_front() else { return };
            state.queue_of(resource).push(job.clone());
            self.dispatch(state, resource, by);
            // One that has to wait for its resource gives the thread nothing to do.
            if !state.queue_of(resource).is_waiting(&job) {
                return;
            }
        }
    }
}

/// As [`super::call`] for each, on `threads` threads to begin with.
pub fn call_each<T: Send + 'static>(
    all: impl IntoIterator<Item = (Resource, impl FnOnce() -> T + Send + 'static)>,
    threads: usize,
) -> Vec<Result<T, Stalled>> {
    let relay = Arc::<Relay>::default();
    let mut jobs = Vec::new();
    for (resource, work) in all {
        jobs.push((resource, Job::with_relay(None, Arc::downgrade(&relay), work)));
    }
    relay.lock().extend(jobs.iter().cloned());
    let add_thread = || POOL.start_next_of(&mut POOL.state.lock(), &relay, Starter::Caller);
    (0..threads).for_each(|_| add_thread());
    while let Some((_, last)) = jobs.last().filter(|_| !relay.lock().is_empty()) {
        last.ended.wait_while_for(&mut last.progress.lock(), |it| !it.has_ended, WAIT_FOR_HELP);
        add_thread();
    }
    jobs.iter().map(|(resource, job)| take_result(*resource, job)).collect()
}
