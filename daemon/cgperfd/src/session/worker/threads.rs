//! The threads over which a worker spreads a backlog of stacks to unwind and name.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use cgperf_pipeline::{Job, Threads};

use crate::session::Progress;

const MAX_THREADS: usize = 16;

pub struct UnwindingThreads {
    count: usize,
    progress: Arc<Progress>,
}

impl UnwindingThreads {
    /// They take at most half of the CPUs that the daemon may use, and leave the rest to the workload.
    pub fn new(progress: &Arc<Progress>) -> Self {
        let cpus = std::thread::available_parallelism().map_or(1, usize::from);
        Self { count: (cpus / 2).clamp(1, MAX_THREADS), progress: progress.clone() }
    }
}

impl Threads for UnwindingThreads {
    fn count(&self) -> usize {
        self.count
    }

    fn run(&self, mut jobs: Vec<Job<'_>>) {
        let own = jobs.pop();
        let spent = &self.progress.sampling_cpu_ns;
        std::thread::scope(|scope| {
            for job in jobs {
                let run = move || {
                    job();
                    spent.fetch_add(
                        cgperf_kernel::thread_cpu_time().as_nanos() as u64,
                        Ordering::Relaxed,
                    );
                };
                // The worker does what a thread that could not start has left.
                let _ = std::thread::Builder::new()
                    .name("cgperf-unwind".into())
                    .spawn_scoped(scope, run);
            }
            own.into_iter().for_each(|job| job());
        });
    }
}
