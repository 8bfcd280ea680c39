//! Cuts a session's sums into windows, and writes them to the history.

mod losses;
mod services;

mod timer;

use std::sync::Arc;
use std::time::Duration;

use cgperf_history::{Appender, Column, Entry, Losses, Moment, Starvations, Window};

use cgperf_profile::{Frame, Key, Labels, Query, Row, Snapshot, Stack, Value};
use cgperf_proto as api;
use hashbrown::HashMap;

pub use losses::accounting_of;
pub use services::Services;

pub use timer::WINDOW;
use timer::WindowTimer;

use crate::digest::Aggregator;
use crate::discovery::Catalog;
use crate::schema::Schema;

pub struct HistoryWriter {
    pub services: Arc<Services>,
    /// Samples in windows that could not be written.
    pub dropped: u64,
    pub written: u64,
    /// Why the last window could not be written.
    pub trouble: Option<String>,
    /// For the open window.
    pub notes: Vec<String>,
    pub starvation: Starvations,
    appender: Appender,
    catalog: Arc<Catalog>,

    timer: WindowTimer,
    /// The session's sums and losses when the window opened.
    sums: Snapshot,
    losses: Losses,
}

impl HistoryWriter {
    pub fn new(appender: Appender, catalog: &Arc<Catalog>, max_series: usize) -> Self {
        Self {
            services: Arc::new(Services::new(max_series)),
            dropped: 0,
            written: 0,
            trouble: None,
            notes: Vec::new(),
            appender,
            catalog: catalog.clone(),
            starvation: Starvations::default(),
            timer: WindowTimer::new(Moment::now()),
            sums: Snapshot::default(),
            losses: Losses::new(),
        }
    }

    pub fn time_to_close(&self) -> Duration {
        self.timer.time_to_close(Moment::now())
    }

    /// The digest has forgotten its rows.
    pub fn start_from_nothing(&mut self) {
        self.sums = Snapshot::default();
    }

    /// The window as it would be if it closed now.
    pub fn open_window(
        &self,
        aggregator: &Aggregator,
        schema: &Schema,
        accounting: &api::Accounting,
    ) -> Window {
        let query = Query::by(&[Key::CGROUP, Key::COMM, Key::EVENT, Key::STACK]);
        let table = aggregator.query(&query, Some(&mut self.sums.clone()));
        let counted: Vec<_> = (0..schema.events.len())
            .filter(|&event| {
                !accounting.not_counted.iter().any(|name| **name == *schema.events[event].name)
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
                    .chain((!schema.counting).then(|| (Key::COMM, comm.clone())))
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
                    .position(|&known| schema.events[known].name == *event)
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
            generic_name: schema.events[event].generic_name.clone(),
        };
        Window {
            span: self.timer.span(Moment::now()),
            columns: counted.iter().map(column).collect(),
            entries: table.rows.iter().filter_map(entry).collect(),
            starvation: self
                .starvation
                .iter()
                .map(|(cgroup, it)| (self.catalog.labels_of(cgroup), *it))
                .collect(),
            losses: losses::since(&self.losses, accounting),
            notes: self.notes.clone(),
        }
    }

    pub fn close(
        &mut self,
        aggregator: &mut Aggregator,
        schema: &Schema,
        session: &api::Session,
        is_last: bool,
    ) {
        // Its labels are for good, so a pod of the last second must have its name by now.
        self.catalog.read_logs();
        let accounting = session.accounting.clone().unwrap_or_default();
        let (mut window, now) = (self.open_window(aggregator, schema, &accounting), Moment::now());
        let has_jumped = self.timer.has_jumped(now);
        window.span = self.timer.close(now, is_last);
        if has_jumped {
            tracing::warn!(
                session = session.name,
                "the clock jumped from {} to {}, which is a gap in the history",
                window.span.end,
                now.wall
            );
        }
        window.compact();
        self.starvation = Starvations::default();
        self.sums = aggregator.profile().snapshot();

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
