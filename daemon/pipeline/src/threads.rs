//! The threads over which a round spreads a backlog.

/// Fewer would not pay for a thread.
const SAMPLES_FOR_EACH_THREAD: usize = 256;

pub type Job<'a> = Box<dyn FnOnce() + Send + 'a>;

pub trait Threads: Send {
    /// How many jobs are worth running at once.
    fn count(&self) -> usize;
    /// Returns when they have ended. A job may be left out.
    fn run(&self, jobs: Vec<Job<'_>>);
}

pub struct OneThread;

impl Threads for OneThread {
    fn count(&self) -> usize {
        1
    }

    fn run(&self, jobs: Vec<Job<'_>>) {
        jobs.into_iter().for_each(|job| job());
    }
}

impl dyn Threads + '_ {
    /// How many of them so many samples are worth.
    pub(crate) fn count_for(&self, samples: usize) -> usize {
        self.count().min(samples / SAMPLES_FOR_EACH_THREAD).max(1)
    }

    /// Gives each thread a share of the samples, or does nothing where that would not pay. So the
    /// caller must see to whatever `work` has left.
    pub(crate) fn share_out<T: Send>(&self, samples: &mut [T], work: impl Fn(&mut [T]) + Sync) {
        let (count, work) = (self.count_for(samples.len()), &work);
        if count > 1 {
            let shares = samples.chunks_mut(samples.len().div_ceil(count));
            self.run(shares.map(|share| Box::new(move || work(share)) as Job<'_>).collect());
        }
    }
}
