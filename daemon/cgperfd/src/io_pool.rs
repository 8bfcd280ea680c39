//! Threads for what can hang for ever: a workload's files, `/proc/PID`, debuginfod and the state
//! directory. Nothing else in the daemon touches those.
//!
//! A caller waits for as long as its job is computing, and gives up once that has been blocked for a
//! while. The job goes on, and leaves its result wherever the next try will look. Jobs queue by what
//! they depend on, so one stalled mount holds up a few threads, and nobody else.

mod closing;
mod queue;
mod relay;
#[cfg(test)]
mod tests;

use std::any::{Any, TypeId};
use std::cell::Cell;
use std::collections::VecDeque;
use std::hash::{BuildHasher, Hash};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock, OnceLock, Weak};
use std::time::{Duration, Instant};

use cgperf_record::{Inode, Pid};
use cgperf_symbols::Shortfall;
use hashbrown::HashMap;
use parking_lot::{Condvar, Mutex};

pub use closing::Closing;
use queue::Queue;
use relay::Relay;
pub use relay::call_each;

const MAX_THREADS: usize = 256;
const IDLE_TIME: Duration = Duration::from_secs(20);
/// How often a waiting caller looks at whether its job is blocked.
const TICK: Duration = Duration::from_millis(100);
/// For a job that computes, as one that reads large DWARF does.
const LONGEST_WAIT: Duration = Duration::from_secs(10);

/// A thread that has waited this long for blocked files, within that time, waits only a tick for more.
const MOST_BLOCKED: Duration = Duration::from_secs(3);
const BLOCKED_WITHIN: Duration = Duration::from_secs(15);

/// What a job can hang on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Resource {
    Mount {
        major: u32,
        minor: u32,
    },
    Process(Pid),
    StateDirectory,
    /// The config, and the files that it names.
    Config,
    KubeletLogs,
    Debuginfod,
}

impl Resource {
    pub const KINDS: [&str; 6] =
        ["mount", "process", "state_directory", "config", "kubelet_logs", "debuginfod"];

    pub fn mount_of(inode: Inode) -> Self {
        Self::Mount { major: inode.major, minor: inode.minor }
    }

    pub fn kind(self) -> &'static str {
        Self::KINDS[match self {
            Self::Mount { .. } => 0,
            Self::Process(_) => 1,
            Self::StateDirectory => 2,
            Self::Config => 3,
            Self::KubeletLogs => 4,
            Self::Debuginfod => 5,
        }]
    }

    /// The daemon's own files, which no number of workloads' stalls may keep from a thread.
    fn is_own(self) -> bool {
        matches!(self, Self::StateDirectory | Self::Config)
    }

    /// For how long a job may be blocked before it counts as stalled.
    fn patience(self) -> Duration {
        match self {
            Self::Mount { .. } | Self::Process(_) | Self::KubeletLogs => Duration::from_secs(1),
            Self::StateDirectory | Self::Config | Self::Debuginfod => Duration::from_secs(3),
        }
    }
}

/// The job has not ended in time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("it does not answer")]
pub struct Stalled;

impl From<Stalled> for Shortfall {
    fn from(_: Stalled) -> Self {
        Self::Stalled
    }
}

impl From<Stalled> for std::io::Error {
    fn from(stalled: Stalled) -> Self {
        Self::new(std::io::ErrorKind::TimedOut, stalled)
    }
}

type Work = Box<dyn FnOnce() -> Box<dyn Any + Send> + Send>;

#[derive(Default)]
struct Progress {
    has_ended: bool,
    result: Option<Box<dyn Any + Send>>,
    /// Someone has waited for it in vain, so nobody else need.
    is_given_up: bool,
}

struct Job {
    /// Equal for jobs that would do the same.
    tag: Option<u64>,
    work: Mutex<Option<Work>>,
    /// Where its thread finds its next job.
    relay: Weak<Relay>,
    /// The `stat` file of the thread that has taken it.
    thread: OnceLock<Arc<Path>>,
    progress: Mutex<Progress>,
    ended: Condvar,
}

impl Job {
    fn new<T: Send + 'static>(
        tag: Option<u64>,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Arc<Self> {
        Self::with_relay(tag, Weak::new(), work)
    }

    fn with_relay<T: Send + 'static>(
        tag: Option<u64>,
        relay: Weak<Relay>,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Arc<Self> {
        Arc::new(Self {
            tag,
            relay,
            work: Mutex::new(Some(Box::new(move || Box::new(work())))),
            thread: OnceLock::new(),
            progress: Mutex::default(),
            ended: Condvar::new(),
        })
    }

    /// It is on a CPU, or waits for one.
    fn is_computing(&self) -> bool {
        let Some(stat) = self.thread.get().and_then(|path| std::fs::read(path).ok()) else {
            return false;
        };
        stat.rsplit(|&byte| byte == b')').next().is_some_and(|rest| rest.starts_with(b" R"))
    }
}

#[derive(Default)]
struct State {
    queues: HashMap<Resource, Queue>,
    /// Jobs whose turn has come, and that no thread has taken yet.
    ready: VecDeque<(Resource, Arc<Job>)>,
    threads: usize,
    idle_threads: usize,
}

impl State {
    fn queue_of(&mut self, resource: Resource) -> &mut Queue {
        let new = || Queue::new(resource.patience(), Instant::now());
        self.queues.entry(resource).or_insert_with(new)
    }
}

/// Who starts a job.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Starter {
    Caller,
    /// It has just ended one, and takes the next itself.
    PoolThread,
}

#[derive(Default)]
struct Pool {
    state: Mutex<State>,
    has_work: Condvar,
    hasher: std::hash::RandomState,
}

static POOL: LazyLock<Pool> = LazyLock::new(Pool::default);

thread_local! {
    /// How long this thread has waited for blocked jobs, and since when.
    static BLOCKED: Cell<(Duration, Instant)> = Cell::new((Duration::ZERO, Instant::now()));
}

/// Returns whether this thread may wait some more. Else each of many stalled mounts would cost it a second.
fn charge_thread(time: Duration) -> bool {
    let (mut blocked, mut since) = BLOCKED.get();
    if since.elapsed() > BLOCKED_WITHIN {
        (blocked, since) = (Duration::ZERO, Instant::now());
    }
    BLOCKED.set((blocked + time, since));
    blocked + time < MOST_BLOCKED
}

impl Pool {
    /// Starts those of the resource's jobs whose turn has come.
    fn dispatch(&'static self, state: &mut State, resource: Resource, by: Starter) {
        while let Some(job) =
            state.queues.get_mut(&resource).and_then(|queue| queue.start_next(Instant::now()))
        {
            if resource.is_own() {
                state.ready.push_front((resource, job));
            } else {
                state.ready.push_back((resource, job));
            }
            if state.idle_threads >= state.ready.len() {
                if by == Starter::Caller || state.ready.len() > 1 {
                    self.has_work.notify_one();
                }
            } else if state.threads < MAX_THREADS || resource.is_own() {
                let thread = std::thread::Builder::new().name("cgperf-io".into());
                if thread.spawn(|| self.serve()).is_ok() {
                    state.threads += 1;
                    state.idle_threads += 1;
                }
            }
        }
    }

    fn serve(&'static self) {
        let own = std::fs::read_link("/proc/thread-self").unwrap_or_default();
        let stat: Arc<Path> = PathBuf::from("/proc").join(own).join("stat").into();
        let mut state = self.state.lock();
        loop {
            let Some((resource, job)) = state.ready.pop_front() else {
                if self.has_work.wait_for(&mut state, IDLE_TIME).timed_out()
                    && state.ready.is_empty()
                {
                    state.threads -= 1;
                    state.idle_threads -= 1;
                    return;
                }
                continue;
            };
            state.idle_threads -= 1;
            drop(state);
            let _ = job.thread.set(stat.clone());
            let work = job.work.lock().take();
            let result = work.and_then(|work| catch_unwind(AssertUnwindSafe(work)).ok());

            state = self.state.lock();
            state.idle_threads += 1;
            if let Some(queue) = state.queues.get_mut(&resource) {
                queue.finish(&job, Instant::now());
            }
            self.dispatch(&mut state, resource, Starter::PoolThread);
            let relay = job.relay.upgrade();
            if let Some(relay) = &relay {
                self.start_next_of(&mut state, relay, Starter::PoolThread);
            }
            let now = Instant::now();
            state.queues.retain(|_, queue| !queue.is_forgettable(now));
            // A result that nobody takes is dropped here, and may have files to close.
            parking_lot::MutexGuard::unlocked(&mut state, move || {
                *job.progress.lock() = Progress { has_ended: true, result, is_given_up: false };
                job.ended.notify_all();
                drop(relay);
            });
        }
    }

    /// Returns the job that will do the work: this one, or an equal one. Only one that
    /// `is_droppable` can be refused.
    fn submit(
        &'static self,
        resource: Resource,
        job: Arc<Job>,
        is_droppable: bool,
    ) -> Result<Arc<Job>, Stalled> {
        let mut state = self.state.lock();
        let queue = state.queue_of(resource);
        let outcome = match job.tag.and_then(|tag| queue.find(tag)) {
            Some(equal) => Ok(equal),
            None if is_droppable && queue.is_full() => Err(Stalled),
            None => {
                queue.push(job.clone());
                Ok(job.clone())
            }
        };
        self.dispatch(&mut state, resource, Starter::Caller);
        drop(state);
        outcome
    }

    /// The jobs that `job` waits for: itself once it has started, and else those ahead of it. Also
    /// whether all of those are overdue.
    fn blockers(&self, resource: Resource, job: &Arc<Job>) -> (Vec<Arc<Job>>, bool) {
        let state = self.state.lock();
        match state.queues.get(&resource).filter(|queue| queue.is_waiting(job)) {
            Some(queue) => (queue.running(), queue.is_stuck(Instant::now())),
            None => (vec![job.clone()], false),
        }
    }

    fn wait(&self, resource: Resource, job: &Arc<Job>) -> Result<(), Stalled> {
        let began = Instant::now();
        let mut blocked = Duration::ZERO;
        let (ahead, are_overdue) = self.blockers(resource, job);
        let mut has_patience = !are_overdue || ahead.iter().any(|job| job.is_computing());
        drop(ahead);
        loop {
            let mut progress = job.progress.lock();
            if has_patience && !progress.is_given_up {
                job.ended.wait_while_for(&mut progress, |it| !it.has_ended, TICK);
            }
            if progress.has_ended {
                return Ok(());
            }
            if !has_patience || progress.is_given_up {
                progress.is_given_up = true;
                drop(progress);
                // The caller will ask again, so what has not started need not.
                if let Some(queue) = self.state.lock().queues.get_mut(&resource) {
                    queue.withdraw(job);
                }
                return Err(Stalled);
            }
            drop(progress);
            if !self.blockers(resource, job).0.iter().any(|job| job.is_computing()) {
                blocked += TICK;
                let mut state = self.state.lock();
                has_patience = state
                    .queues
                    .get_mut(&resource)
                    .is_none_or(|it| it.charge_wait(TICK, Instant::now()));
                has_patience &= resource.is_own() || charge_thread(TICK);
            }
            has_patience &= blocked < resource.patience() && began.elapsed() < LONGEST_WAIT;
        }
    }
}

pub fn call<T: Send + 'static>(
    resource: Resource,
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T, Stalled> {
    let job = POOL.submit(resource, Job::new(None, work), true)?;
    take_result(resource, &job)
}

fn take_result<T: 'static>(resource: Resource, job: &Arc<Job>) -> Result<T, Stalled> {
    POOL.wait(resource, job)?;
    let result = job.progress.lock().result.take().ok_or(Stalled)?;
    result.downcast().map(|result| *result).map_err(|_| Stalled)
}

/// For work that is asked for again and again. While a job with the same `tag` is under way, this
/// waits for that one, or not at all if someone has already given up on it.
pub fn call_once<T: Clone + Send + 'static>(
    resource: Resource,
    tag: impl Hash,
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T, Stalled> {
    let tag = POOL.hasher.hash_one((TypeId::of::<T>(), tag));
    let job = POOL.submit(resource, Job::new(Some(tag), work), true)?;
    POOL.wait(resource, &job)?;
    job.progress
        .lock()
        .result
        .as_ref()
        .and_then(|result| result.downcast_ref())
        .cloned()
        .ok_or(Stalled)
}

/// Does not wait. It is refused if too many jobs wait for the resource already.
pub fn spawn(resource: Resource, work: impl FnOnce() + Send + 'static) -> Result<(), Stalled> {
    POOL.submit(resource, Job::new(None, work), true).map(drop)
}

/// Does not wait, and adds nothing while a job with the same `tag` is under way.
pub fn spawn_once(resource: Resource, tag: impl Hash, work: impl FnOnce() + Send + 'static) {
    let _ = POOL.submit(resource, Job::new(Some(POOL.hasher.hash_one(tag)), work), true);
}

/// The resource of each job that has taken longer than it should.
pub fn overdue() -> Vec<Resource> {
    let state = POOL.state.lock();
    let of_queue = |(resource, queue): (&Resource, &Queue)| {
        std::iter::repeat_n(*resource, queue.overdue(Instant::now()))
    };
    state.queues.iter().flat_map(of_queue).collect()
}
