//! The one thread that writes files: through io_uring, or plainly where that is forbidden.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};

use crate::error::{Cause, Error};

/// The outcome of a write, and its buffer to use again.
pub type Written = oneshot::Receiver<(io::Result<()>, Vec<u8>)>;

struct Write {
    file: Arc<File>,
    offset: u64,
    bytes: Vec<u8>,
    done: oneshot::Sender<(io::Result<()>, Vec<u8>)>,
}

/// The queue is bounded by its users, who each have one write in flight.
type Queue = mpsc::UnboundedSender<Write>;

pub struct Disk {
    directory: PathBuf,
    queue: Mutex<Option<Queue>>,
}

fn submit(queue: &Queue, file: &Arc<File>, offset: u64, bytes: Vec<u8>) -> Written {
    let (done, written) = oneshot::channel();
    let _ = queue.send(Write { file: file.clone(), offset, bytes, done });
    written
}

#[cfg(not(target_env = "musl"))]
fn write_through_ring(runtime: &tokio_uring::Runtime, mut writes: mpsc::UnboundedReceiver<Write>) {
    runtime.block_on(async {
        while let Some(Write { file, offset, bytes, done }) = writes.recv().await {
            tokio_uring::spawn(async move {
                let _ = done.send(match file.try_clone() {
                    Ok(file) => {
                        tokio_uring::fs::File::from_std(file).write_all_at(bytes, offset).await
                    }
                    Err(error) => (Err(error), bytes),
                });
            });
        }
    });
}

fn write_plainly(mut writes: mpsc::UnboundedReceiver<Write>) {
    while let Some(Write { file, offset, bytes, done }) = writes.blocking_recv() {
        let _ = done.send((file.write_all_at(&bytes, offset), bytes));
    }
}

impl Disk {
    /// Nothing is made or started before the first file is needed.
    pub fn new(directory: &Path) -> Self {
        Self { directory: directory.to_owned(), queue: Mutex::default() }
    }

    /// A file without a name, which therefore cannot outlive the daemon.
    pub fn create(&self) -> Result<Arc<File>, Error> {
        self.prepare()
            .and_then(|()| tempfile::tempfile_in(&self.directory))
            .map(Arc::new)
            .map_err(|error| self.error(&error))
    }

    fn prepare(&self) -> io::Result<()> {
        crate::disk::state::create_directory(&self.directory)?;
        let mut queue = self.queue.lock();
        if queue.is_none() {
            *queue = Some(Self::start()?);
        }
        Ok(())
    }

    pub fn write_and_wait(&self, file: &Arc<File>, offset: u64, bytes: Vec<u8>) -> io::Result<()> {
        self.prepare()?;
        outcome(self.write(file, offset, bytes).blocking_recv()).map(drop)
    }

    pub fn error(&self, error: &io::Error) -> Error {
        let directory = self.directory.display();
        Cause::Limit.at("", format!("the daemon cannot write to its state directory {directory}: {error}; make room there, or give it another with --state-dir"))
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

    pub fn write(&self, file: &Arc<File>, offset: u64, bytes: Vec<u8>) -> Written {
        match &*self.queue.lock() {
            Some(queue) => submit(queue, file, offset, bytes),
            None => oneshot::channel().1,
        }
    }
}

/// What became of a write, given the answer on its [`Written`].
pub fn outcome(
    answer: Result<(io::Result<()>, Vec<u8>), oneshot::error::RecvError>,
) -> io::Result<Vec<u8>> {
    let (result, mut buffer) =
        answer.map_err(|_| io::Error::other("the writing thread has ended"))?;
    buffer.clear();
    result.map(|()| buffer)
}
