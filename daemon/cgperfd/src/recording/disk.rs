//! The one thread that writes files: through io_uring, or plainly where that is forbidden.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};

use crate::refusal::{Cause, Refusal};

/// A seccomp profile can allow a ring to be set up and still forbid its use.
const PROBE_TIME: Duration = Duration::from_secs(1);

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

fn write_through_ring(mut writes: mpsc::UnboundedReceiver<Write>) {
    let Ok(runtime) = tokio_uring::Runtime::new(&tokio_uring::builder()) else { return };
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
    pub fn create(&self) -> Result<Arc<File>, Refusal> {
        self.prepare()
            .and_then(|()| tempfile::tempfile_in(&self.directory))
            .map(Arc::new)
            .map_err(|error| self.refusal(&error))
    }

    fn prepare(&self) -> io::Result<()> {
        crate::state::create_directory(&self.directory)?;
        let mut queue = self.queue.lock();
        if queue.is_none() {
            *queue = Some(self.start()?);
        }
        Ok(())
    }

    pub fn write_and_wait(&self, file: &Arc<File>, offset: u64, bytes: Vec<u8>) -> io::Result<()> {
        self.prepare()?;
        outcome(self.write(file, offset, bytes).blocking_recv()).map(drop)
    }

    pub fn refusal(&self, error: &io::Error) -> Refusal {
        let directory = self.directory.display();
        Cause::Limit.at("", format!("the daemon cannot write to its state directory {directory}: {error}; make room there, or give it another with --state-dir"))
    }

    fn start(&self) -> io::Result<Queue> {
        let spawn = |serve: fn(mpsc::UnboundedReceiver<Write>)| {
            let (queue, writes) = mpsc::unbounded_channel();
            std::thread::Builder::new()
                .name("cgperf-disk".into())
                .spawn(move || serve(writes))
                .map(|_| queue)
        };
        let queue = spawn(write_through_ring)?;
        let mut probe =
            submit(&queue, &Arc::new(tempfile::tempfile_in(&self.directory)?), 0, vec![0]);
        let deadline = std::time::Instant::now() + PROBE_TIME;
        loop {
            match probe.try_recv() {
                Ok((Ok(()), _)) => return Ok(queue),
                Err(oneshot::error::TryRecvError::Empty)
                    if std::time::Instant::now() < deadline =>
                {
                    std::thread::sleep(Duration::from_micros(200))
                }
                _ => break,
            }
        }
        tracing::info!("io_uring is not available, so files are written with plain system calls");
        spawn(write_plainly)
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
