//! One session's history, with its open window if it runs.

use std::io::{self, Read};
use std::path::Path;
use std::sync::Arc;

use cgperf_history::{Column, Coverage, Selector, Span, Summary, Window};
use cgperf_profile::{Key, Query, Table};
use cgperf_proto::{self as api, State};

use super::{Context, Question, Turn, parse_keys};
use crate::auth::Caller;
use crate::disk;
use crate::error::{Cause, Error};
use crate::io_pool::{self, Resource};
use crate::plan::TopDown;
use crate::session::{RatioRules, Session, describe_starvation};
use crate::sinks::history::accounting_of;

const MAX_GAPS: usize = 100;

fn stalled_disk() -> Error {
    Cause::Unavailable.at(
        "",
        "the state directory does not answer, so the history cannot be read; check the disk that \
         holds it",
    )
}

/// A stall fails the query, where damage would only cost it some windows.
fn noting_stall(error: io::Error, turn: &Turn) -> io::Error {
    if error.kind() == io::ErrorKind::TimedOut {
        turn.fail(stalled_disk());
    }
    error
}

struct Watched<'a, R> {
    reader: R,
    turn: &'a Turn,
}

impl<R: Read> Read for Watched<'_, R> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        self.reader.read(into).map_err(|error| noting_stall(error, self.turn))
    }
}

pub struct HistoryReader<'a> {
    pub name: String,
    context: &'a Context<'a>,
    session: Option<Arc<Session>>,
}

impl<'a> HistoryReader<'a> {
    /// What it reads must still be narrowed to the caller's cgroups.
    pub fn of(context: &'a Context<'a>, caller: &Caller, name: &str) -> Result<Self, Error> {
        let sessions = context.sessions;
        let session = sessions.find(name);
        session.iter().try_for_each(|session| caller.check_sums(&session.published().session))?;
        let writes = |session: &Arc<Session>| session.published().services.is_some();
        match (sessions.env.history.has(name), session) {
            (false, None) => Err(sessions.no_such_session(caller, name)),
            (false, Some(session)) if !writes(&session) => Err(Cause::Precondition.at(
                "since_unix_ns",
                format!(
                    "the session `{name}` has no history; leave out the times, or start one with \
                     --history"
                ),
            )),
            (_, session) => {
                Ok(Self { name: name.to_owned(), context, session: session.filter(writes) })
            }
        }
    }

    /// Each that the caller may read.
    pub fn all(context: &'a Context<'a>, caller: &Caller) -> Vec<Self> {
        let sessions = context.sessions;
        let running = sessions.all().into_iter().map(|session| session.name.clone());
        let names: std::collections::BTreeSet<_> =
            sessions.env.history.contents().into_keys().chain(running).collect();
        // Nothing says whose a history is once its session has gone.
        let is_listed = |history: &Self| history.session.is_some() || !caller.is_confined();
        names.iter().flat_map(|name| Self::of(context, caller, name)).filter(is_listed).collect()
    }

    /// Its latest events, and whether it takes no samples.
    pub fn columns(&self) -> (Vec<Column>, bool) {
        let Some(session) = &self.session else {
            let (store, name) = (self.context.sessions.env.history.clone(), self.name.clone());
            let window =
                io_pool::call(Resource::StateDirectory, move || store.recent_window(&name));
            let window = window
                .inspect_err(|_| self.context.turn.fail(stalled_disk()))
                .ok()
                .flatten()
                .unwrap_or_default();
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

    /// For what a visitor of windows has gathered so far.
    pub fn reserve(&self, bytes: usize) {
        self.context.turn.reserve(bytes);
    }

    /// Those that may not be in the store yet: the open one, and those that wait for the disk.
    fn windows_in_memory(&self, span: Span) -> Result<Vec<Arc<Window>>, Error> {
        let Some(session) = &self.session else { return Ok(Vec::new()) };
        let turn = &self.context.turn;
        turn.reserve(session.published().query_bytes());
        let snapshot = match session.snapshot(&|| turn.proceeds() && session.is_responsive()) {
            Ok(snapshot) => snapshot,
            // The answer has a note of that, and says which times it covers.
            Err(_) if !session.is_responsive() => return Ok(Vec::new()),
            Err(error) => return Err(error),
        };
        let mut windows = snapshot.unwritten_windows;
        windows.retain(|window| window.span.overlaps(span));
        if let Some(open) = snapshot.open_window.filter(|open| open.span.overlaps(span)) {
            windows.push(Arc::new(open.build(&snapshot.sums, &self.context.sessions.env.catalog)));
        }
        Ok(windows)
    }

    /// Returns a sentence for each damaged file. If it stops early, the query's turn has failed.
    pub fn read(&self, span: Span, mut visit: impl FnMut(Window)) -> Vec<String> {
        let Context { sessions, turn, damaged_reads } = self.context;
        // Memory comes first, so that a window on its way to the store is seen in one or both.
        let mut unwritten = self.windows_in_memory(span).unwrap_or_else(|error| {
            turn.fail(error);
            Vec::new()
        });
        let stored = sessions.env.history.select(&self.name, span);
        let open = |path: &Path| match disk::Reader::open(path) {
            Ok(reader) => Ok(Watched { reader, turn }),
            Err(error) => Err(noting_stall(error, turn)),
        };
        let mut damage = stored.read_while(
            open,
            || turn.proceeds(),
            |window| {
                unwritten.retain(|other| other.span.start != window.span.start);
                visit(window);
            },
        );
        if turn.outcome().is_err() {
            damage.clear();
        }
        for sentence in &damage {
            tracing::warn!("{sentence}");
        }
        damaged_reads.fetch_add(damage.len() as u64, std::sync::atomic::Ordering::Relaxed);
        for window in unwritten.into_iter().take_while(|_| turn.proceeds()) {
            visit(Arc::unwrap_or_clone(window));
        }
        damage
    }

    pub fn summarize(
        &self,
        span: Span,
        query: &Query,
        selector: &Selector,
    ) -> Result<(Table, api::Session), Error> {
        let Context { sessions, turn, .. } = self.context;
        let config = sessions.config();
        let most = (config.limits.session_memory.0 as usize)
            .min(sessions.env.budget.limits().largest_sums());
        let mut summary = Summary::new(query, selector, most);
        let damage = self.read(span, |window| {
            summary.add(window);
            // The table that is made of them takes about half as much again.
            turn.reserve(summary.bytes() / 2 * 3);
        });
        turn.outcome()?;
        let (mut table, coverage) = summary.finish();
        turn.outcome()?;
        table.remarks.is_exact =
            self.session.as_ref().is_some_and(|it| it.schema.is_exact(query.has_code()));
        let rules = RatioRules {
            config: &config,
            top_down: TopDown::of(&sessions.env.host).ok(),
            schema: self.session.as_ref().map(|session| &*session.schema),
        };
        rules.apply(
            &mut table,
            &coverage.columns.iter().map(|it| &*it.generic_name).collect::<Vec<_>>(),
        );
        let mut session = self.describe(coverage, damage);
        super::describe(&table, &mut session, !selector.is_everything());
        Ok((table, session))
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
        session.notes.extend(self.session.as_ref().and_then(|it| it.stall()));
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
            .chain(self.context.sessions.env.catalog.label_names());
        let known: Vec<_> = keys.collect::<indexmap::IndexSet<_>>().into_iter().collect();
        let is_live_key = |session: &Arc<Session>| {
            parse_keys(&question.by, &session.published().session.keys).is_ok()
        };
        let keys = parse_keys(&question.by, &known).map_err(|error| {
            match self.session.as_ref().is_some_and(is_live_key) {
                true => Cause::Invalid.at(
                    "by",
                    format!(
                        "the history keeps only the keys {}; for others use `perfctl top` or \
                         `perfctl record`",
                        known.join(", ")
                    ),
                ),
                false => error,
            }
        })?;
        let (table, session) = self.summarize(
            span,
            &question.query(self.context, &keys),
            &question.selection.cgroups,
        )?;
        Ok((table, api::Session { keys: known, ..session }))
    }
}
