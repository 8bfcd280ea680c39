//! One session's history, with its open window if it runs.

use std::sync::Arc;

use cgperf_history::{Column, Coverage, Selector, Span, Summary, Window};
use cgperf_profile::{Key, Query, Table};
use cgperf_proto::{self as api, State};

use super::Question;
use super::parse_keys;
use crate::auth::Caller;
use crate::error::{Cause, Error};
use crate::session::{Session, describe_starvation, ratios};
use crate::sessions::Registry;
use crate::sinks::history::accounting_of;

const MAX_GAPS: usize = 100;

pub struct HistoryReader<'a> {
    pub name: String,
    registry: &'a Registry,
    session: Option<Arc<Session>>,
}

impl<'a> HistoryReader<'a> {
    /// What it reads must still be narrowed to the caller's cgroups.
    pub fn of(registry: &'a Registry, caller: &Caller, name: &str) -> Result<Self, Error> {
        let session = registry.find(name);
        session.iter().try_for_each(|session| caller.check_sums(&session.published().session))?;
        let writes = |session: &Arc<Session>| session.published().services.is_some();
        match (registry.history.contents().contains_key(name), session) {
            (false, None) => Err(registry.no_such_session(caller, name)),
            (false, Some(session)) if !writes(&session) => Err(Cause::Precondition.at("since_unix_ns", format!("the session `{name}` has no history; leave out the times, or start one with --history"))),
            (_, session) => Ok(Self { name: name.to_owned(), registry, session: session.filter(writes) }),
        }
    }

    /// Each that the caller may read.
    pub fn all(registry: &'a Registry, caller: &Caller) -> Vec<Self> {
        let running = registry.all().into_iter().map(|session| session.name.clone());
        let names: std::collections::BTreeSet<_> =
            registry.history.contents().into_keys().chain(running).collect();
        // Nothing says whose a history is once its session has gone.
        let is_listed = |history: &Self| history.session.is_some() || !caller.is_confined();
        names.iter().flat_map(|name| Self::of(registry, caller, name)).filter(is_listed).collect()
    }

    /// Its latest events, and whether it takes no samples.
    pub fn columns(&self) -> (Vec<Column>, bool) {
        let Some(session) = &self.session else {
            let window = self.registry.history.recent_window(&self.name).unwrap_or_default();
            let is_counting = !window.entries.is_empty() && window.samples() == 0;
            return (window.columns, is_counting);
        };
        let columns = session.schema.columns().into_iter().zip(&session.schema.events);
        (
            columns
                .map(|(event, named)| Column { event, generic_name: named.generic_name.clone() })
                .collect(),
            session.schema.counting,
        )
    }

    /// Returns a sentence for each damaged file.
    pub fn read(&self, span: Span, mut visit: impl FnMut(Window)) -> Vec<String> {
        let store = &self.registry.history;
        let (stored, open) = self.session.as_ref().map_or_else(
            || (store.select(&self.name, span), None),
            |session| session.windows(store, span),
        );
        let damage = stored.read(&mut visit);
        damage.iter().for_each(|damage| tracing::warn!("{damage}"));
        self.registry
            .damaged_reads
            .fetch_add(damage.len() as u64, std::sync::atomic::Ordering::Relaxed);
        open.into_iter().for_each(visit);
        damage
    }

    pub fn summarize(
        &self,
        span: Span,
        query: &Query,
        selector: &Selector,
    ) -> (Table, api::Session) {
        let config = self.registry.config();
        let mut summary = Summary::new(query, selector, config.limits.session_memory.0 as usize);
        let damage = self.read(span, |window| summary.add(window));
        let (mut table, coverage) = summary.finish();
        table.remarks.is_exact =
            self.session.as_ref().is_some_and(|it| it.schema.is_exact(query.has_code()));
        table.ratios = ratios(
            &config,
            &coverage
                .columns
                .iter()
                .map(|it| (&*it.event.name, &*it.generic_name))
                .collect::<Vec<_>>(),
        );
        let mut session = self.describe(coverage, damage);
        super::describe(&table, &mut session, !selector.is_everything());
        (table, session)
    }

    fn describe(&self, coverage: Coverage, damage: Vec<String>) -> api::Session {
        let stored = || api::Session {
            name: self.name.clone(),
            state: State::Stopped.into(),
            reason: "only its history is left".into(),
            ..api::Session::default()
        };
        let published = self.session.as_ref().map(|session| session.published());
        let mut session = published.as_ref().map_or_else(stored, |it| it.session.clone());
        session.notes.retain(|note| published.iter().all(|it| !it.passing_notes.contains(note)));
        let range =
            coverage.span.map_or("The history has no window in that range.".into(), |span| {
                format!("From the history, {} to {}.", span.start, span.end)
            });
        let gap = |gap: &Span| api::Gap {
            start_unix_ns: gap.start.nanoseconds(),
            end_unix_ns: gap.end.nanoseconds(),
            reason: "the history has no window".into(),
        };
        let notes: indexmap::IndexSet<_> =
            [range].into_iter().chain(damage).chain(coverage.notes).chain(session.notes).collect();
        api::Session {
            events: coverage.columns.iter().map(|column| column.event.name.to_string()).collect(),
            start_unix_ns: coverage.span.unwrap_or_default().start.nanoseconds(),
            elapsed_ns: coverage.profiled.as_nanos() as u64,
            accounting: Some(accounting_of(coverage.samples, &coverage.losses)),
            gaps: coverage.gaps.iter().rev().take(MAX_GAPS).rev().map(gap).collect(),
            notes: notes.into_iter().collect(),
            cpu: describe_starvation(&coverage.starvation),
            ..session
        }
    }

    pub(super) fn answer(
        &self,
        question: &Question,
        span: Span,
    ) -> Result<(Table, api::Session), Error> {
        let of_counts = self.columns().1.then_some(Key::CGROUP);
        let keys = of_counts
            .into_iter()
            .chain(Summary::KEYS)
            .map(|key| key.to_string())
            .chain(self.registry.catalog.label_names());
        let known: Vec<_> = keys.collect::<indexmap::IndexSet<_>>().into_iter().collect();
        let is_live_key = |session: &Arc<Session>| {
            parse_keys(&question.by, &session.published().session.keys).is_ok()
        };
        let keys = parse_keys(&question.by, &known).map_err(|error| match self.session.as_ref().is_some_and(is_live_key) {
            true => Cause::Invalid.at("by", format!("the history keeps only the keys {}; for others use `perfctl top` or `perfctl record`", known.join(", "))),
            false => error,
        })?;
        let (table, session) =
            self.summarize(span, &question.query(keys), &question.selection.cgroups);
        Ok((table, api::Session { keys: known, ..session }))
    }
}
