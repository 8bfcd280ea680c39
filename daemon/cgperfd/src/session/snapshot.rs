//! A session's sums at one moment, which any thread can query without holding up its worker.

use std::sync::Arc;

use cgperf_history::Starvations;
use cgperf_pipeline::Sums;
use cgperf_profile::{Key, Labels, Query, Table};
use cgperf_proto as api;
use hashbrown::HashSet;

use super::{RatioRules, describe_memory, describe_starvation};
use crate::config::Config;
use crate::plan::TopDown;
use crate::sinks::history::OpenWindow;

/// The worker copies its sums only if a snapshot is still held when it next adds to them.
#[derive(Clone)]
pub struct Snapshot {
    pub sums: Arc<Sums>,
    pub status: api::Session,
    /// Its sums have only the open window, and the rest is in the history.
    pub keeps_only_open_window: bool,
    pub open_window: Option<OpenWindow>,
    /// Closed, and waiting for the disk. Some may be in the store by now.
    pub unwritten_windows: Vec<Arc<cgperf_history::Window>>,
    /// Those of its notes that each table has for itself.
    pub(super) hints: Vec<String>,
    /// While it runs, the kernel's own total of each event.
    pub(super) counted: Option<Vec<Option<u64>>>,
    pub(super) starvation: Arc<Starvations>,
    /// How often it has forgotten its rows.
    pub(super) generation: u64,
    pub(super) config: Arc<Config>,
    pub(super) top_down: Option<TopDown>,
}

impl Snapshot {
    /// That of the cgroups which the query selects.
    pub(super) fn starvation_for(&self, query: &Query, all: &Starvations) -> Starvations {
        let Some(selects) = &query.selects else { return all.clone() };
        // A process or a thread is held back where it ran.
        let ran = self.sums.query(&Query { keys: vec![Key::CGROUP], ..query.clone() }, None);
        let ran: HashSet<_> = ran.rows.iter().map(|row| row.cells[0].to_string()).collect();
        let is_selected = |cgroup: &str| {
            let task: Labels = [(Key::CGROUP, cgroup.into())].into_iter().collect();
            ran.contains(cgroup) || selects(&task) == Some(true)
        };
        all.narrowed(is_selected)
    }

    /// Adds the ratios, and takes out the events that were never counted.
    pub(super) fn finish_table(&self, table: &mut Table) {
        if table.keys.contains(&Key::BRANCH) || table.keys.contains(&Key::BLOCK) {
            return;
        }
        let schema = &self.sums.schema;
        let generic_names: Vec<_> =
            schema.events.iter().map(|event| &*event.generic_name).collect();
        RatioRules { config: &self.config, top_down: self.top_down, schema: Some(schema) }
            .apply(table, &generic_names);
        let absent = self.status.accounting.as_ref().map_or(&[][..], |it| &it.not_counted);
        table.retain_events(|column| {
            schema
                .events
                .get(column)
                .is_none_or(|event| absent.iter().all(|name| **name != *event.name))
        });
    }

    pub(super) fn status_for_table(&self) -> api::Session {
        let mut status = self.status.clone();
        status.notes.retain(|note| !self.hints.contains(note));
        status
    }

    /// As it would be if the session ended now. Rows that `will_merge` get no percentiles.
    pub fn query(mut self, query: &Query, will_merge: bool) -> (Table, api::Session) {
        if let Some(counted) = &self.counted
            && self.sums.schema.samplers().any(|layout| layout.reads_group())
        {
            Arc::make_mut(&mut self.sums).settle(counted);
        }
        let mut since = will_merge.then(cgperf_profile::Snapshot::default);
        let mut table = self.sums.query(query, since.as_mut());
        self.finish_table(&mut table);
        let starvation = self.starvation_for(query, &self.starvation);
        let (cpu, memory) = (describe_starvation(&starvation), describe_memory(&starvation));
        (table, api::Session { cpu, memory, ..self.status_for_table() })
    }
}
