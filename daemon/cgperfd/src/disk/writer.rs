//! The one thread that writes files: through io_uring, or plainly where that is forbidden.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc::RecvTimeoutError;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::mpsc;

use crate::error::{Cause, Error};
use crate::io_pool::{self, Closing, Resource};

const PATIENCE: Duration = Duration::from_secs(2);

/// A file without a name, which therefore cannot outlive the daemon.
pub type StateFile = Arc<Closing<Arc<File>>>;

/// A write's buffer, emptied to be used again.
type Outcome = io::Result<Vec<u8>>;

/// One that is under way.
pub struct Write {
    outcome: std::sync::mpsc::Receiver<Outcome>,
    began: Instant,
}

impl Write {
    fn wait_for(&self, time: Duration) -> Option<Outcome> {
        match self.outcome.recv_timeout(time) {
            Ok(outcome) => Some(outcome),
            Err(RecvTimeoutError::Timeout) => None,
            Err(RecvTimeoutError::Disconnected) => {
                Some(Err(io::Error::other("the writing thread has ended")))
            }
        }
    }

    /// `None` once it has taken longer than a working disk would. It may still end later.
    pub fn wait_briefly(&self) -> Option<Outcome> {
        self.wait_for(PATIENCE.saturating_sub(self.began.elapsed()))
    }

    /// For a thread that nobody waits for.
    pub fn wait(self, time: Duration) -> Outcome {
        self.wait_for(time).unwrap_or_else(|| Err(io_pool::Stalled.into()))
    }
}

struct Request {
    file: Arc<File>,
    offset: u64,
    bytes: Vec<u8>,
    done: std::sync::mpsc::Sender<Outcome>,
}

/// The queue is bounded by its users, who each have one write in flight.
type Queue = mpsc::UnboundedSender<Request>;

pub struct Disk {
    directory: PathBuf,
    queue: Mutex<Option<Queue>>,
}

fn emptied(mut bytes: Vec<u8>) -> Vec<u8> {
    bytes.clear();
    bytes
}

#[cfg(not(target_env = "musl"))]
fn write_through_ring(
    runtime: &tokio_uring::Runtime,
    mut writes: mpsc::UnboundedReceiver<Request>,
) {
    runtime.block_on(async {
        while let Some(Request { file, offset, bytes, done }) = writes.recv().await {
            let write = async move {
                let file = tokio_uring::fs::File::from_std(file.try_clone()?);
                let (outcome, bytes) = file.write_all_at(bytes, offset).await;
                outcome.map(|()| emptied(bytes))
            };
            tokio_uring::spawn(async move { done.send(write.await) });
        }
    });
}

fn write_plainly(mut writes: mpsc::UnboundedReceiver<Request>) {
    while let Some(Request { file, offset, bytes, done }) = writes.blocking_recv() {
        let _ = done.send(file.write_all_at(&bytes, offset).map(|()| emptied(bytes)));
    }
}

impl Disk {
    /// Nothing is made or started before the first file is needed.
    pub fn new(directory: &Path) -> Self {
        Self { directory: directory.to_owned(), queue: Mutex::default() }
    }

    pub fn create(&self) -> Result<StateFile, Error> {
        let directory = self.directory.clone();
        let create = move || {
            super::state::create_directory(&directory)?;
            let file = tempfile::tempfile_in(&directory)?;
            Ok(Arc::new(Closing::new(Resource::StateDirectory, Arc::new(file))))
        };
        let created: io::Result<_> =
            io_pool::call(Resource::StateDirectory, create).unwrap_or_else(|it| Err(it.into()));
        created.map_err(|error| self.error(&error))
    }

    pub fn error(&self, error: &io::Error) -> Error {
        let directory = self.directory.display();
        Cause::Limit.at(
            "",
            format!(
                "the daemon cannot write to its state directory {directory}: {error}; make room \
                 there, or give it another with --state-dir"
            ),
        )
    }

    fn start() -> io::Result<Queue> {
        let (queue, writes) = mpsc::unbounded_channel();
        let serve = move || {
            #[cfg(not(target_env = "musl"))]
            if cgperf_kernel::may_enter_io_uring()
                && let Ok(runtime) = tokio_uring::Runtime::new(&tokio_uring::builder())
            {
                return write_through_ring(&runtime, writes);
            }
            tracing::info!(
                "io_uring is not available, so files are written with plain system calls"
            );
            write_plainly(writes);
        };
        std::thread::Builder::new().name("cgperf-disk".into()).spawn(serve).map(|_| queue)
    }

    pub fn write(&self, file: &Arc<File>, offset: u64, bytes: Vec<u8>) -> Write {
        let (done, outcome) = std::sync::mpsc::channel();
        let mut queue = self.queue.lock();
        if queue.is_none() {
            match Self::start() {
                Ok(started) => *queue = Some(started),
                Err(error) => drop(done.send(Err(error))),
            }
        }
        if let Some(queue) = &*queue {
            let _ = queue.send(Request { file: file.clone(), offset, bytes, done });
        }
        Write { outcome, began: Instant::now() }
    }
}
