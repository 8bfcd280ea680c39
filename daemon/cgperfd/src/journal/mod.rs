//! Cuts a session's sums into windows, and writes them to the history.

mod losses;
mod services;
mod throttling;

use std::sync::Arc;
use std::time::{Duration, Instant};

use cgperf_history::{Appender, Column, Entry, Losses, Span, UnixMs, Window};
use cgperf_kernel::cgroup::Cgroup;
use cgperf_profile::{Frame, Key, Labels, Row, Snapshot, Stack, Value};
use cgperf_proto as api;
use hashbrown::HashMap;

pub use losses::accounting_of;
pub use services::Services;
use throttling::Throttling;

use crate::digest::Digest;
use crate::discovery::Catalog;
use crate::shape::Shape;

pub const WINDOW: Duration = Duration::from_secs(10);

pub struct Journal {
    pub services: Arc<Services>,
    /// Samples in windows that could not be written.
    pub dropped: u64,
    pub written: u64,
    /// Why the last window could not be written.
    pub trouble: Option<String>,
    /// For the open window.
    pub notes: Vec<String>,
    appender: Appender,
    catalog: Arc<Catalog>,
    throttling: Throttling,
    opened: (UnixMs, Instant),
    /// The session's sums and losses when the window opened.
    sums: Snapshot,
    losses: Losses,
}

impl Journal {
    pub fn new(
        appender: Appender,
        catalog: &Arc<Catalog>,
        cgroup: &Cgroup,
        max_series: usize,
    ) -> Self {
        Self {
            services: Arc::new(Services::new(max_series)),
            dropped: 0,
            written: 0,
            trouble: None,
            notes: Vec::new(),
            appender,
            catalog: catalog.clone(),
            throttling: Throttling::new(cgroup),
            opened: (UnixMs::now(), Instant::now()),
            sums: Snapshot::default(),
            losses: Losses::new(),
        }
    }

    /// Windows end on round times, so that those of all hosts line up.
    pub fn time_to_close(&self) -> Duration {
        let now = UnixMs::now();
        let was_clock_set_back = now.plus(WINDOW) < self.opened.0;
        if was_clock_set_back {
            Duration::ZERO
        } else {
            self.opened.0.floor(WINDOW).plus(WINDOW).since(now)
        }
    }

    /// The digest has forgotten its rows.
    pub fn start_from_nothing(&mut self) {
        self.sums = Snapshot::default();
    }

    /// The window as it would be if it closed now, but for its throttling.
    pub fn open_window(
        &self,
        digest: &Digest,
        shape: &Shape,
        accounting: &api::Accounting,
    ) -> Window {
        let table = digest.query(
            &[Key::CGROUP, Key::COMM, Key::EVENT, Key::STACK],
            Some(&mut self.sums.clone()),
            false,
        );
        let counted: Vec<_> = (0..shape.events.len())
            .filter(|&event| {
                !accounting.not_counted.iter().any(|name| **name == *shape.events[event].name)
            })
            .collect();
        let (mut tasks, mut functions) =
            (HashMap::<_, Labels>::new(), HashMap::<*const Frame, _>::new());
        let entry = |Row { cells, own, .. }: &Row| -> Option<Entry> {
            let [cgroup, comm, Value::Text(event), Value::Stack(stack)] = &cells[..] else {
                return None;
            };
            let task = tasks.entry((cgroup.clone(), comm.clone())).or_insert_with(|| {
                let labels = if let Value::Text(path) = cgroup {
                    self.catalog.labels_of(path)
                } else {
                    Labels::default()
                };
                labels
                    .iter()
                    .cloned()
                    .chain((!shape.counting).then(|| (Key::COMM, comm.clone())))
                    .collect()
            });
            let function = |frame: &Arc<Frame>| {
                functions
                    .entry(Arc::as_ptr(frame))
                    .or_insert_with(|| Arc::new(frame.whole_function()))
                    .clone()
            };
            Some(Entry {
                task: task.clone(),
                event: counted
                    .iter()
                    .position(|&known| shape.events[known].name == *event)
                    .or(counted.first().map(|_| 0))?,
                stack: Stack::new(&stack.frames().iter().map(function).collect::<Vec<_>>()),
                counts: cgperf_profile::Counts {
                    samples: own.samples,
                    values: counted.iter().map(|&event| own.values[event]).collect(),
                },
            })
        };
        let column = |&event: &usize| Column {
            event: table.events[event].clone(),
            generic_name: shape.events[event].generic_name.clone(),
        };
        let (start, opened) = self.opened;
        Window {
            span: Span {
                start,
                end: Some(UnixMs::now())
                    .filter(|now| *now > start)
                    .unwrap_or(start.plus(opened.elapsed().max(Duration::from_millis(1)))),
            },
            columns: counted.iter().map(column).collect(),
            entries: table.rows.iter().filter_map(entry).collect(),
            throttled: Vec::new(),
            losses: losses::since(&self.losses, accounting),
            notes: self.notes.clone(),
        }
    }

    pub fn close(
        &mut self,
        digest: &mut Digest,
        shape: &Shape,
        session: &api::Session,
        is_last: bool,
    ) {
        // Its labels are for good, so a pod of the last second must have its name by now.
        self.catalog.read_logs();
        let accounting = session.accounting.clone().unwrap_or_default();
        let (mut window, now) = (self.open_window(digest, shape, &accounting), UnixMs::now());
        let next = if now < window.span.start { now } else { now.floor(WINDOW) };
        if !is_last && next > window.span.start {
            window.span.end = next;
        }
        window.compact();
        let throttled = self
            .throttling
            .rises(window.entries.iter().map(|entry| entry.task.text(Key::CGROUP.as_ref())));
        window.throttled = throttled
            .into_iter()
            .map(|(path, time)| (self.catalog.labels_of(&path.to_string()), time.as_nanos() as u64))
            .collect();
        self.sums = digest.profile().snapshot();
        self.opened = (next, Instant::now());
        self.notes.clear();
        Arc::make_mut(&mut self.services).add(&window);

        let trouble = self.appender.append(&window).err().map(|error| error.to_string());
        match trouble {
            // The next window that can be written tells of this one's losses too.
            Some(_) => self.dropped += window.samples(),
            None => {
                (self.losses, self.written) =
                    (losses::since(&Losses::new(), &accounting), self.written + window.samples())
            }
        }
        match (&trouble, &self.trouble) {
            (Some(why), None) => tracing::error!(
                session = session.name,
                "cannot write history, and goes on without: {why}"
            ),
            (None, Some(_)) => tracing::info!(session = session.name, "writes history again"),
            _ => {}
        }
        self.trouble = trouble;
    }
}
