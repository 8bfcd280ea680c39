//! One session's history, with its open window if it runs.

use std::io;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use cgperf_history::{Answer, Column, Coverage, Disk, PlainDisk, Request, Sources, Span, Window};
use cgperf_profile::{Key, Query, Table, WaitKind};
use cgperf_proto::{self as api, State};

use super::symbols::PastSymbols;
use super::{Context, Question, Turn, coverage, parse_keys, takes_files};
use crate::auth::Caller;
use crate::error::{Cause, Error};
use crate::io_pool::{self, Resource};
use crate::plan::TopDown;
use crate::session::{RatioRules, Session, describe_memory, describe_starvation};
use crate::sinks::history::accounting_of;

const MAX_GAPS: usize = 100;
/// A file can be removed between the listing and the reading.
const MAX_TRIES: usize = 3;

fn stalled_disk() -> Error {
    Cause::Unavailable.at(
        "",
        "the state directory does not answer, so the history cannot be read; check the disk that \
         holds it",
    )
}

/// Reads through the I/O pool. A stall fails the query, where damage would only cost it some windows.
struct WatchedDisk<'a>(&'a Turn);

impl Disk for WatchedDisk<'_> {
    fn read(&self, path: &Path, ranges: &[Range<u64>]) -> io::Result<Vec<Vec<u8>>> {
        if self.0.outcome().is_err() {
            return Err(io::ErrorKind::Interrupted.into());
        }
        let (path, ranges) = (path.to_owned(), ranges.to_owned());
        io_pool::call(Resource::StateDirectory, move || PlainDisk.read(&path, &ranges))
            .inspect_err(|_| self.0.fail(stalled_disk()))?
    }
}

/// A page asks several questions of one range, and these take long to make.
#[derive(Clone)]
pub struct Unwritten {
    session: String,
    span: Span,
    windows: Vec<Arc<Window>>,
}

pub struct HistoryReader<'a> {
    pub name: String,
    pub(super) context: &'a Context<'a>,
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
            let stored = self.context.sessions.env.history.select(&self.name, Span::ALL);
            let (columns, lacks_samples) =
                stored.latest_columns(&WatchedDisk(&self.context.turn)).unwrap_or_default();
            // A wait has its sample in the window where it begins.
            let is_counting = lacks_samples && !columns.iter().any(|it| it.event.is_waiting());
            return (columns, is_counting);
        };
        let columns = session.schema.columns().into_iter().zip(&session.schema.events);
        (
            columns
                .map(|(event, named)| Column { event, generic_name: named.generic_name.clone() })
                .collect(),
            session.schema.counting,
        )
    }

    /// Those that may not be in the store yet: the open one, and those that wait for the disk.
    fn windows_in_memory(&self, span: Span) -> Result<Vec<Arc<Window>>, Error> {
        let Some(session) = &self.session else { return Ok(Vec::new()) };
        let turn = &self.context.turn;
        let known = self.context.unwritten.borrow().clone();
        if let Some(known) = known.filter(|it| it.session == self.name && it.span == span) {
            return Ok(known.windows);
        }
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
        let known = Unwritten { session: self.name.clone(), span, windows: windows.clone() };
        self.context.unwritten.replace(Some(known));
        Ok(windows)
    }

    /// For all of its cgroups, by those keys.
    pub fn request(&self, keys: &[Key], span: Span) -> Request {
        let budget = self.context.sessions.env.budget.limits().largest_sums() / 4 * 3;
        let usual = Request::new(self.context.query_by(keys), span);
        Request { budget: budget.min(usual.budget), ..usual }
    }

    /// A question about stacks is put to the whole stacks, once those have been summed.
    pub(super) fn read(
        &self,
        request: &Request,
        symbols: &PastSymbols<'_>,
    ) -> Result<Answer, Error> {
        let request = &self.without_idle(request).unwrap_or_else(|| request.clone());
        let query = &request.query;
        if query.stacks.is_empty() {
            return self.read_files(request, symbols);
        }
        let needs_places =
            [Key::LINE, Key::INSTRUCTION, Key::LEAF].iter().any(|key| query.keys.contains(key));
        if query.stacks.relatives.is_some() && needs_places {
            let message = "the history keeps callers as whole functions; ask by function, or use `perfctl record`";
            return Err(Cause::Invalid.at("by", message));
        }
        let keys: indexmap::IndexSet<_> = query.keys.iter().cloned().chain([Key::STACK]).collect();
        let whole = Query { keys: keys.into_iter().collect(), callers: false, ..query.clone() };
        let answer = self.read_files(
            &Request { query: whole, drawn_frames: None, ..request.clone() },
            symbols,
        )?;
        Ok(Answer { table: answer.table.ask_of_stacks(query), ..answer })
    }

    fn read_files(&self, request: &Request, symbols: &PastSymbols<'_>) -> Result<Answer, Error> {
        let Context { sessions, turn, damaged_reads, .. } = self.context;
        // Memory comes first, so that a window on its way to the store is seen in one or both.
        let unwritten = self.windows_in_memory(request.span)?;
        let mut tries = 0;
        let answer = loop {
            let sources = Sources {
                stored: &sessions
                    .env
                    .history
                    .select(&self.name, request.span.widened(cgperf_history::SLOT)),
                unwritten: &unwritten,
                disk: &WatchedDisk(turn),
                symbolizer: symbols,
                reserve: &|bytes| turn.reserve(bytes),
            };
            let answer = cgperf_history::summarize(request, &sources);
            turn.outcome()?;
            tries += 1;
            if !answer.is_outdated || tries == MAX_TRIES {
                break answer;
            }
        };
        for sentence in &answer.damage {
            tracing::warn!("{sentence}");
        }
        damaged_reads.fetch_add(answer.damage.len() as u64, std::sync::atomic::Ordering::Relaxed);
        Ok(answer)
    }

    pub fn is_of_waits(&self) -> bool {
        self.columns().0.first().is_some_and(|column| column.event.is_waiting())
    }

    /// `None` where there are no such waits, or they have been asked for.
    fn without_idle(&self, request: &Request) -> Option<Request> {
        let (key, selector) = (Key::WAIT_KIND, &request.selector);
        let is_asked = request.query.shows_idle || selector.labels().any(|it| it == key.as_ref());
        (!is_asked && self.is_of_waits()).then(|| Request {
            selector: selector.clone().and_differs(key.as_ref(), WaitKind::Idle.name()),
            ..request.clone()
        })
    }

    pub fn summarize(&self, request: &Request) -> Result<(Table, api::Session), Error> {
        let (sessions, symbols) = (self.context.sessions, PastSymbols::new(self.context));
        let Answer { mut table, coverage, damage, .. } = self.read(request, &symbols)?;
        let (config, query) = (sessions.config(), &request.query);
        table.remarks.is_exact =
            self.session.as_ref().is_some_and(|it| it.schema.is_exact(query.has_code()));
        let rules = RatioRules {
            config: &config,
            top_down: TopDown::of(&sessions.env.host).ok(),
            schema: self.session.as_ref().map(|session| &*session.schema),
        };
        rules.apply(
            &mut table,
            &coverage.columns().iter().map(|it| &*it.generic_name).collect::<Vec<_>>(),
        );
        let notes = coverage::notes(&coverage, request)
            .into_iter()
            .chain(damage)
            .chain(symbols.into_notes());
        let mut session = self.status_of(&coverage, notes);
        super::fit_status_to_table(
            &table,
            &mut session,
            !request.selector.is_everything()
                || request.process.is_some()
                || !query.stacks.is_empty(),
        );
        Ok((table, session))
    }

    fn status_of(&self, coverage: &Coverage, notes: impl Iterator<Item = String>) -> api::Session {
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
        let gap = |gap: &Span| api::Gap {
            start_unix_ns: gap.start.nanoseconds(),
            end_unix_ns: gap.end.nanoseconds(),
            reason: "the history has no window".into(),
        };
        let notes: indexmap::IndexSet<_> =
            notes.chain(coverage.notes().iter().cloned()).chain(session.notes).collect();
        let mut accounting = accounting_of(coverage.samples, coverage.losses());
        accounting.folded = accounting.folded.saturating_add(coverage.folded).min(coverage.samples);
        api::Session {
            events: coverage.columns().iter().map(|column| column.event.name.to_string()).collect(),
            start_unix_ns: coverage.span.unwrap_or_default().start.nanoseconds(),
            elapsed_ns: coverage.profiled.as_nanos() as u64,
            accounting: Some(accounting),
            builds: coverage::builds(coverage),
            gaps: coverage.gaps.iter().rev().take(MAX_GAPS).rev().map(gap).collect(),
            notes: notes.into_iter().collect(),
            cpu: describe_starvation(&coverage.starvation),
            memory: describe_memory(&coverage.starvation),
            ..session
        }
    }

    /// Checks the question's keys against those that the history keeps, and sums by them.
    pub(super) fn answer(
        &self,
        question: &Question,
        span: Span,
    ) -> Result<(Table, api::Session), Error> {
        let (_, is_counting) = self.columns();
        if is_counting {
            question.selection.check_has_no_task("a counting session has no pids")?;
        }
        if question.selection.thread.is_some() {
            let message = "the history has no tids; use -p for its process and --by comm for its \
                           threads' names, or `perfctl record -t`";
            return Err(Cause::Precondition.at("thread", message));
        }
        let of_counts = is_counting.then_some(Key::CGROUP);
        let of_waits = self.is_of_waits().then_some([Key::FUNCTION, Key::WAIT_KIND]);
        let keys = of_counts
            .into_iter()
            .chain(of_waits.into_iter().flatten())
            .chain(cgperf_history::KEYS)
            .map(|key| key.to_string())
            .chain(self.context.sessions.env.catalog.label_names());
        let known: Vec<_> = keys.collect::<indexmap::IndexSet<_>>().into_iter().collect();
        let is_live_key = |session: &Arc<Session>| {
            parse_keys(&question.by, &session.published().session.keys).is_ok()
        };
        let mut keys = parse_keys(&question.by, &known).map_err(|error| {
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
        keys.extend((question.with_files && takes_files(&question.by, &keys)).then_some(Key::DSO));
        let (table, session) = self.summarize(&question.request(self.request(&keys, span))?)?;
        Ok((table, api::Session { keys: known, ..session }))
    }
}
