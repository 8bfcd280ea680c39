//! Answers a query from a session's memory or from its history, narrowed to what was asked and may be seen.

mod history;
mod keys;
mod narrowing;
mod timeline;

use std::sync::Arc;
use std::time::Duration;

use cgperf_history::{Span, UnixMs};
use cgperf_profile::{Key, Query, SymbolsOnly, Table};
use cgperf_proto as api;
use cgperf_record::{Pid, Tid};

pub use history::HistoryReader;
pub use keys::parse_keys;
pub use narrowing::{Narrowing, Selection};
pub use timeline::Timeline;

use crate::auth::Caller;
use crate::error::{Cause, Error, blocking};
use crate::session::Session;
use crate::sessions::Registry;

const ALWAYS_ON: &str = "always-on";
/// What Pyroscope calls the profile of CPU time.
pub const PROCESS_CPU: &str = "process_cpu";
const DEFAULT_RANGE: Duration = Duration::from_hours(1);

/// Where a range without an end ends. What a clock that was ahead stamped later is left out.
pub fn present() -> UnixMs {
    UnixMs::now().plus(crate::sinks::history::WINDOW)
}

/// Waits its turn, and then runs off the runtime's threads.
pub async fn run<T: Send + 'static>(
    registry: &Arc<Registry>,
    work: impl FnOnce(&Registry) -> Result<T, Error> + Send + 'static,
) -> Result<T, Error> {
    let (turn, registry) = (registry.queries.clone().acquire_owned().await, registry.clone());
    blocking(move || (work(&registry), turn).0).await
}

/// A session with history that samples: the config's before others, and then the one of that name.
pub fn always_on(registry: &Registry) -> Option<String> {
    let mut sessions = registry.all();
    sessions.retain(|session| !session.schema.counting && session.published().services.is_some());
    let best = sessions.iter().min_by_key(|session| {
        (!session.owner.is_config(), session.name != ALWAYS_ON, !session.published().is_running())
    });
    let stored = || registry.history.contents().into_keys().min_by_key(|name| name != ALWAYS_ON);
    best.map(|session| session.name.clone()).or_else(stored)
}

/// Only one session may be `process_cpu`, or the same time would be counted twice.
pub fn profile_name(
    session: &str,
    is_always_on: bool,
    columns: &[cgperf_history::Column],
) -> String {
    match columns.first() {
        Some(first) if is_always_on && first.is_cpu_clock() => PROCESS_CPU.into(),
        _ => cgperf_profile::Event::counting(session).identifier(),
    }
}

/// An empty name stands for the always-on session.
pub fn name_of(registry: &Registry, typed: &str) -> Result<String, Error> {
    let message = "the daemon has no always-on session; name a session, use `perfctl record`, or start cgperfd with the shipped config and see its log";
    Some(typed.trim().to_owned())
        .filter(|name| !name.is_empty())
        .or_else(|| always_on(registry))
        .ok_or_else(|| Cause::Precondition.at("name", message))
}

/// One that exists now, and whose sums the caller may read.
pub fn session_of(
    registry: &Registry,
    caller: &Caller,
    typed: &str,
) -> Result<Arc<Session>, Error> {
    let name = name_of(registry, typed)?;
    let session = registry.find(&name).ok_or_else(|| registry.no_such_session(caller, &name))?;
    caller.check_sums(&session.published().session).map(|()| session)
}

pub struct Question {
    pub name: String,
    pub by: Vec<String>,
    pub callers: bool,
    pub symbols_only: SymbolsOnly,
    pub selection: Selection,
    pub span: Option<Span>,
}

impl Question {
    fn query(&self, keys: Vec<Key>) -> Query {
        Query {
            keys,
            callers: self.callers,
            symbols_only: self.symbols_only.clone(),
            selects: None,
        }
    }

    fn ask_memory(
        &self,
        registry: &Registry,
        caller: &Caller,
        session: &Session,
    ) -> Result<Option<(Table, api::Session)>, Error> {
        let keys = parse_keys(&self.by, &session.published().session.keys)?;
        if self.span.is_some() || keys.contains(&Key::TIME) {
            return Ok(None);
        }
        let narrowing =
            Narrowing::new(registry, caller, session, self.query(keys), self.selection.clone())?;
        Ok(session
            .query(&narrowing.asked, narrowing.merges())
            .map(|answer| narrowing.apply(answer)))
    }

    pub fn ask(
        &self,
        registry: &Registry,
        caller: &Caller,
    ) -> Result<(Table, api::Session), Error> {
        let name = name_of(registry, &self.name)?;
        let session = registry.find(&name);
        if let Some(session) = session.as_ref().filter(|session| !session.has_rolled()) {
            caller.check_sums(&session.published().session)?;
            if let Some(answer) = self.ask_memory(registry, caller, session)? {
                return Ok(answer);
            }
        }
        let whole = match session {
            _ if registry.config().sessions.contains_key(&name) => {
                Span { start: UnixMs::now().minus(DEFAULT_RANGE), end: present() }
            }
            Some(session) => Span { start: session.born, end: UnixMs::MAX },
            None => Span::ALL,
        };
        let history = HistoryReader::of(registry, caller, &name)?;
        self.selection.check_has_no_task("the history has no pids")?;
        history.answer(self, self.span.unwrap_or(whole))
    }
}

pub fn answer(
    registry: &Registry,
    caller: &Caller,
    request: api::QueryRequest,
) -> Result<(Table, api::Session), Error> {
    let time = |ns: u64| UnixMs(ns / 1_000_000);
    let span = Span {
        start: request.since_unix_ns.map_or(UnixMs(0), time),
        end: request.until_unix_ns.map_or_else(present, time),
    };
    if request.until_unix_ns.is_some() && span.start > span.end {
        return Err(Cause::Invalid
            .at("until_unix_ns", "the range ends before it starts; give the earlier time first"));
    }
    let selection = Selection {
        cgroups: registry.selector_for(caller, &request.target, request.pid)?,
        process: request.process.map(Pid),
        thread: request.thread.map(Tid),
    };
    let symbols_only = match request.symbols_only_files {
        files if files.is_empty() => SymbolsOnly::None,
        files => SymbolsOnly::Files(files.into_iter().collect()),
    };
    let question = Question {
        name: request.name,
        by: request.by,
        callers: request.callers,
        symbols_only,
        selection,
        span: request.since_unix_ns.or(request.until_unix_ns).map(|_| span),
    };
    let (table, mut session) = question.ask(registry, caller)?;
    if request.process.or(request.thread).is_some() {
        let spec = session.spec.get_or_insert_default();
        (spec.process, spec.thread) = (request.process, request.thread);
    }
    if let (Some(id), true) = (request.process.or(request.thread), table.rows.is_empty()) {
        session.notes.push(format!(
            "The session has no samples of {id}; `--by pid,tid,comm` lists those that it has."
        ));
    }
    if !request.target.trim().is_empty() {
        // A mistyped target must not look like an idle one.
        if table.rows.is_empty() {
            registry.check_exists(caller, &request.target)?;
            session.notes.extend((session.elapsed_ns > 0).then(|| "It has no samples in that time. `perfctl record --preset off-cpu` shows what a service waits for.".into()));
        }
        session.cgroup = request.target.trim().to_owned();
    }
    Ok((table, session))
}

/// Makes the accounting and the notes those of the table's own samples.
fn describe(table: &Table, session: &mut api::Session, is_part: bool) {
    let (remarks, it) = (&table.remarks, session.accounting.get_or_insert_default());
    it.unattributed.values_mut().for_each(|count| *count = 0);
    it.unattributed
        .extend(remarks.unattributed.iter().map(|(event, count)| (event.to_string(), *count)));
    session.notes.extend(remarks.sentences());
    if !is_part {
        return;
    }
    (it.samples, it.truncated_stacks, it.folded) =
        (table.sum().samples, remarks.truncated, remarks.folded);
    (it.counted, it.streams) = Default::default();
    if remarks.unselectable > 0 {
        session.notes.push(format!("Up to {} of its samples are missing, having been folded into [other] with those of others. Raise limits.session_memory.", remarks.unselectable));
    }
    let losses =
        [it.lost, it.source_lost, it.filtered, it.pmu_throttled, it.undecided, it.history_dropped];
    if losses.iter().any(|&count| count > 0) {
        session.notes.push("Samples that were lost or left out are counted for the whole session, since it is not known whose they were.".into());
    }
}
