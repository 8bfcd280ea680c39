//! Windows that the receiver refused, which wait for another try while later ones go ahead.

use std::collections::VecDeque;
use std::path::PathBuf;
use std::time::Instant;

use cgperf_history::{Span, UnixMs};
use serde::{Deserialize, Serialize};

use crate::backoff::Backoff;
use crate::disk::state;

/// Its data stays in the history.
#[derive(Serialize, Deserialize)]
pub struct RefusedWindow {
    pub session: String,
    pub start_unix_ms: u64,
    pub end_unix_ms: u64,
    /// Which of its requests have not been taken, by number.
    pub requests: Vec<usize>,
}

impl RefusedWindow {
    pub fn span(&self) -> Span {
        Span { start: UnixMs(self.start_unix_ms), end: UnixMs(self.end_unix_ms) }
    }
}

pub struct RefusedWindows {
    file: PathBuf,
    queue: VecDeque<RefusedWindow>,
    backoff: Backoff,
    next_try: Instant,
}

impl RefusedWindows {
    pub fn load(file: PathBuf) -> Self {
        Self {
            queue: state::load(&file),
            file,
            backoff: Backoff::default(),
            next_try: Instant::now(),
        }
    }

    /// Without the file, a restart forgets them.
    pub fn save(&self) {
        let _ = if self.queue.is_empty() {
            std::fs::remove_file(&self.file)
        } else {
            state::save(&self.file, &self.queue)
        };
    }

    pub fn add(&mut self, window: RefusedWindow) {
        if self.queue.is_empty() {
            self.backoff = Backoff::default();
            self.next_try = Instant::now() + self.backoff.fail();
        }
        self.queue.push_back(window);
        self.save();
    }

    /// They take turns, so that one which is always refused holds up no other.
    pub fn take_due(&mut self) -> Option<RefusedWindow> {
        self.queue.pop_front_if(|_| Instant::now() >= self.next_try)
    }

    pub fn put_back(&mut self, window: RefusedWindow) {
        self.next_try = Instant::now() + self.backoff.fail();
        self.queue.push_back(window);
    }

    /// Removes those that are too old to send, and returns how many they were.
    pub fn expire(&mut self, is_expired: impl Fn(&RefusedWindow) -> bool) -> u64 {
        let before = self.queue.len();
        self.queue.retain(|window| !is_expired(window));
        if self.queue.len() < before {
            self.save();
        }
        (before - self.queue.len()) as u64
    }
}
