//! Sends the history's windows to a fleet's store. The history is the queue, so an outage takes no memory.

mod messages;
mod otlp;
mod pusher;
mod pyroscope;
mod receiver;
mod refused;
mod series;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;
use std::time::Duration;

use cgperf_history::UnixMs;
use parking_lot::Mutex;

use pusher::Pusher;
use receiver::Receiver;

use crate::config::Push;
use crate::sessions::Sessions;

/// Counted in windows, but for the failures.
#[derive(Clone, Copy, Default)]
pub struct Progress {
    pub sent: u64,
    pub rejected: u64,
    pub expired: u64,
    pub failures: u64,
    /// The end of the window that is being sent.
    sending: Option<UnixMs>,
}

impl Progress {
    pub fn lag(&self) -> Duration {
        self.sending.map_or(Duration::ZERO, |end| UnixMs::now().since(end))
    }
}

struct Running {
    config: Push,
    progress: Arc<Mutex<Progress>>,
    /// The thread ends once this is dropped.
    leash: mpsc::Sender<()>,
    thread: JoinHandle<()>,
}

#[derive(Default)]
pub struct Pushers(Mutex<BTreeMap<String, Running>>);

pub fn check(name: &str, push: &Push) -> Result<(), String> {
    crate::plan::check_name(name)
        .map_err(|error| error.message.replace("a session", "a target"))?;
    Receiver::new(push).map(drop)
}

impl Pushers {
    pub fn configure(&self, sessions: &Arc<Sessions>) {
        let (wanted, running) = (&sessions.config().push, &mut *self.0.lock());
        let outdated = running.extract_if(.., |name, it| wanted.get(name) != Some(&it.config));
        let mut ending: BTreeMap<_, _> = outdated
            .map(|(name, Running { leash, thread, .. })| (name, (drop(leash), thread).1))
            .collect();
        for (name, config) in
            wanted.iter().filter(|(name, _)| !running.contains_key(*name)).collect::<Vec<_>>()
        {
            let ((leash, stop), progress, previous) =
                (mpsc::channel(), Arc::<Mutex<_>>::default(), ending.remove(name));
            let pusher = Pusher {
                name: name.clone(),
                config: config.clone(),
                sessions: sessions.clone(),
                progress: progress.clone(),
                stop,
            };
            let run = move || {
                // It may be in the middle of a window, and has the position.
                previous.map(JoinHandle::join);
                pusher.run();
            };
            match std::thread::Builder::new().name("cgperf-push".into()).spawn(run) {
                Ok(thread) => {
                    _ = running.insert(
                        name.clone(),
                        Running { config: config.clone(), progress, leash, thread },
                    )
                }
                Err(error) => tracing::error!(
                    to = name,
                    "cannot start pushing, until the next reload: {error}"
                ),
            }
        }
    }

    pub fn progress(&self) -> Vec<(String, Progress)> {
        self.0.lock().iter().map(|(name, it)| (name.clone(), *it.progress.lock())).collect()
    }
}
