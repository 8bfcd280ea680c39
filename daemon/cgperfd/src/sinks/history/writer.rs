//! Appends a session's closed windows to the history, on a thread of its own.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use cgperf_history::{Appender, Losses, Window};
use parking_lot::{Condvar, Mutex};

use super::losses;
use crate::budget::Share;

/// A write that takes longer has stalled.
const LONGEST_WRITE: Duration = Duration::from_secs(5);

struct State {
    /// The first may be being written.
    waiting: VecDeque<Arc<Window>>,
    memory: Share,
    /// The part of that which the appender keeps between windows.
    dictionary_bytes: usize,
    writing_since: Option<Instant>,
    is_closed: bool,
    /// Those of windows that could not be written. The next that can be tells of them.
    untold_losses: Losses,
    outcome: Outcome,
}

#[derive(Clone, Default)]
pub struct Outcome {
    /// Samples in windows that could not be written.
    pub dropped: u64,
    /// Why the last window could not be written.
    pub trouble: Option<String>,
}

pub struct HistoryWriter {
    session: String,
    state: Mutex<State>,
    has_changed: Condvar,
}

fn bytes_of(window: &Window) -> usize {
    const ENTRY_BYTES: usize = 256;
    let of_entries: usize =
        window.entries.iter().map(|entry| ENTRY_BYTES + 8 * entry.stack.frames().len()).sum();
    of_entries + ENTRY_BYTES * (4 + window.starvation.len())
}

impl HistoryWriter {
    pub fn start(session: &str, appender: Appender, memory: Share) -> io::Result<Arc<Self>> {
        let state = State {
            waiting: VecDeque::new(),
            memory,
            dictionary_bytes: 0,
            writing_since: None,
            is_closed: false,
            untold_losses: Losses::new(),
            outcome: Outcome::default(),
        };
        let writer = Arc::new(Self {
            session: session.to_owned(),
            state: Mutex::new(state),
            has_changed: Condvar::new(),
        });
        let own = writer.clone();
        std::thread::Builder::new()
            .name("cgperf-history".into())
            .spawn(move || own.run(appender))?;
        Ok(writer)
    }

    fn note_outcome(&self, state: &mut State, window: &Window, trouble: Option<String>) {
        match (&trouble, &state.outcome.trouble) {
            (Some(why), None) => tracing::error!(
                session = self.session,
                "cannot write history, and goes on without: {why}"
            ),
            (None, Some(_)) => tracing::info!(session = self.session, "writes history again"),
            _ => {}
        }
        if trouble.is_some() {
            state.outcome.dropped += window.samples();
            losses::add(&mut state.untold_losses, &window.losses);
        }
        state.outcome.trouble = trouble;
    }

    pub fn push(&self, mut window: Window) {
        let mut state = self.state.lock();
        losses::add(&mut window.losses, &std::mem::take(&mut state.untold_losses));
        if state.waiting.is_empty() {
            let bytes = state.dictionary_bytes + bytes_of(&window);
            state.memory.set(bytes);
        } else if !state.memory.try_grow(bytes_of(&window)) {
            let why = "the state directory does not keep up, and limits.memory has no room to wait";
            return self.note_outcome(&mut state, &window, Some(why.into()));
        }
        state.waiting.push_back(Arc::new(window));
        self.has_changed.notify_all();
    }

    fn run(&self, mut appender: Appender) {
        let mut state = self.state.lock();
        loop {
            self.has_changed.wait_while(&mut state, |it| it.waiting.is_empty() && !it.is_closed);
            let Some(window) = state.waiting.front().cloned() else { return state.memory.set(0) };
            state.writing_since = Some(Instant::now());
            let outcome =
                parking_lot::MutexGuard::unlocked(&mut state, || appender.append(&window));
            state.writing_since = None;
            state.waiting.pop_front();
            let left = state.memory.bytes() - bytes_of(&window) - state.dictionary_bytes;
            state.dictionary_bytes = appender.bytes();
            state.memory.set(left + appender.bytes());
            self.note_outcome(&mut state, &window, outcome.err().map(|error| error.to_string()));
            self.has_changed.notify_all();
        }
    }

    /// The first may be in the store as well.
    pub fn waiting(&self) -> Vec<Arc<Window>> {
        self.state.lock().waiting.iter().cloned().collect()
    }

    /// For samples that will never be in a window.
    pub fn count_as_dropped(&self, samples: u64) {
        self.state.lock().outcome.dropped += samples;
    }

    pub fn outcome(&self) -> Outcome {
        self.state.lock().outcome.clone()
    }

    /// For how long a write has been stalled.
    pub fn stall(&self) -> Option<Duration> {
        self.state
            .lock()
            .writing_since
            .map(|since| since.elapsed())
            .filter(|time| *time >= LONGEST_WRITE)
    }

    /// Returns whether all windows were dealt with in that time.
    pub fn wait_until_written(&self, time: Duration) -> bool {
        let mut state = self.state.lock();
        self.has_changed.wait_while_for(&mut state, |it| !it.waiting.is_empty(), time);
        state.waiting.is_empty()
    }

    /// The thread ends once it has written what waits.
    pub fn close(&self) {
        self.state.lock().is_closed = true;
        self.has_changed.notify_all();
    }
}
