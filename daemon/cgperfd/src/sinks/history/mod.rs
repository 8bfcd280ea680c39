//! Cuts a session's sums into windows, by the time when the samples were taken.

mod losses;
mod services;
#[cfg(test)]
mod tests;
mod timer;
mod window;
mod writer;

use std::sync::Arc;

use cgperf_history::{SLOT, Span, Starvations, WINDOW};
use cgperf_pipeline::Sums;
use cgperf_pipeline::gather::WindowGrid;
use cgperf_profile::{Counters, Snapshot};

pub use losses::accounting_of;
pub use services::Services;
pub use timer::Now;
use timer::WindowTimer;
pub use window::OpenWindow;
pub use writer::HistoryWriter;

use crate::discovery::Catalog;

/// What a window takes from its session's accounting.
#[derive(Clone, Default)]
pub struct Accounts {
    pub counters: Counters,
    pub not_counted: Vec<String>,
}

pub struct Windows {
    pub timer: WindowTimer,
    pub grid: Arc<WindowGrid>,
    pub services: Arc<Services>,
    pub writer: Arc<HistoryWriter>,
    /// In all windows that have closed.
    pub closed_samples: u64,
    /// Of the open window.
    pub starvation: Starvations,
    notes: Vec<String>,
    /// The session's sums and counters when it opened.
    since: Arc<Snapshot>,
    counters_before: Counters,
    catalog: Arc<Catalog>,
}

impl Drop for Windows {
    fn drop(&mut self) {
        self.writer.close();
    }
}

impl Windows {
    pub fn new(
        writer: Arc<HistoryWriter>,
        catalog: &Arc<Catalog>,
        max_series: usize,
        now: Now,
    ) -> Self {
        let timer = WindowTimer::new(now);
        let grid = Arc::new(WindowGrid::new(WINDOW, SLOT));
        grid.align(timer.end());
        Self {
            timer,
            grid,
            services: Arc::new(Services::new(max_series)),
            writer,
            closed_samples: 0,
            starvation: Starvations::default(),
            notes: Vec::new(),
            since: Arc::default(),
            counters_before: Counters::default(),
            catalog: catalog.clone(),
        }
    }

    /// For the open window.
    pub fn note(&mut self, note: String) {
        if !self.notes.contains(&note) {
            self.notes.push(note);
        }
    }

    /// The session has forgotten its rows.
    pub fn start_from_nothing(&mut self) {
        self.since = Arc::default();
    }

    /// After a time in which the session counted nothing, and that is to have no window.
    pub fn start_anew(&mut self, now: Now) {
        self.timer = WindowTimer::new(now);
        self.grid.align(self.timer.end());
    }

    fn spanning(&self, span: Span, accounts: &Accounts) -> OpenWindow {
        OpenWindow {
            span,
            timer: self.timer,
            since: self.since.clone(),
            starvation: self.starvation.clone(),
            losses: losses::between(&self.counters_before, &accounts.counters),
            notes: self.notes.clone(),
            not_counted: accounts.not_counted.clone(),
        }
    }

    /// As it would be if it closed now.
    pub fn open_window(&self, accounts: &Accounts, now: Now) -> OpenWindow {
        self.spanning(self.timer.span(now), accounts)
    }

    /// The sums must hold all that was taken before the window's end, and nothing later.
    pub fn close_at_end(&mut self, sums: &mut Sums, accounts: &Accounts, now: Now) {
        let mut next = self.timer;
        self.close(next.close_at_end(now), next, sums, accounts);
    }

    /// For the last window, and for one in which the clock has jumped.
    pub fn close_early(&mut self, sums: &mut Sums, accounts: &Accounts, now: Now) -> Span {
        let mut next = self.timer;
        let span = next.close_early(now);
        self.close(span, next, sums, accounts);
        span
    }

    fn close(&mut self, span: Span, next: WindowTimer, sums: &mut Sums, accounts: &Accounts) {
        let window = self.spanning(span, accounts).build(sums, &self.catalog);
        self.timer = next;
        Arc::make_mut(&mut self.services).add(&window);
        self.closed_samples += window.samples();
        self.writer.push(window);
        self.grid.align(self.timer.end());
        self.starvation = Starvations::default();
        self.notes.clear();
        self.since = Arc::new(sums.close_window());
        self.counters_before = accounts.counters;
    }
}
