//! One report: whether a snapshot or the history has its answer, and what to say with that.

use std::time::Duration;

use cgperf_history::{Request, SLOT, Span, Steps, UnixMs};
use cgperf_profile::{Event, Key, Query, StackQuestion, SymbolsOnly, Table};
use cgperf_proto as api;
use cgperf_record::{Pid, Tid};

use super::{
    Context, HistoryReader, Narrowing, Selection, name_of, parse_keys, parse_stacks, present,
    summed_key, takes_files,
};
use crate::auth::{Caller, Permission};
use crate::budget::{Priority, Use};
use crate::error::{Cause, Error};
use crate::session::Session;
use crate::source::bind_filter;

const DEFAULT_RANGE: Duration = Duration::from_hours(1);

const MAX_DRAWN_FRAMES: usize = 1 << 20;

#[derive(Clone, Default)]
pub struct Question {
    pub name: String,
    pub by: Vec<String>,
    pub callers: bool,
    pub shows_idle: bool,
    pub symbols_only: SymbolsOnly,
    pub stacks: StackQuestion,
    pub weight_by: String,
    pub with_files: bool,
    /// For kept samples.
    pub filter: String,
    pub selection: Selection,
    pub span: Option<Span>,
    // The rest are for the history, and as in its requests.
    pub step: Option<Duration>,
    pub lines: bool,
    pub drawn_frames: Option<usize>,
}

impl Question {
    /// `plain` has just the keys.
    fn query(&self, plain: Query) -> Query {
        let Self { callers, shows_idle, .. } = *self;
        Query {
            callers,
            shows_idle,
            symbols_only: self.symbols_only.clone(),
            stacks: self.stacks.clone(),
            ..plain
        }
    }

    /// `plain` has just the keys and the range.
    pub(super) fn request(&self, plain: Request) -> Result<Request, Error> {
        if self.step.is_some() && !plain.query.keys.contains(&Key::TIME) {
            return Err(Cause::Invalid.at("step_ns", "a step is of the key `time`; add --by time"));
        }
        Ok(Request {
            query: self.query(plain.query),
            selector: self.selection.cgroups.clone(),
            process: self.selection.process.map(|pid| pid.0),
            steps: self.step.map_or(plain.steps, Steps::of),
            lines: self.lines,
            drawn_frames: self.drawn_frames,
            ..plain
        })
    }

    /// `None` where only the history has the answer.
    fn ask_snapshot(
        &self,
        context: &Context<'_>,
        caller: &Caller,
        session: &Session,
    ) -> Result<Option<(Table, api::Session)>, Error> {
        let mut keys = parse_keys(&self.by, &session.published().session.keys)?;
        if self.span.is_some() || self.step.is_some() || keys.contains(&Key::TIME) {
            return Ok(None);
        }
        if self.with_files && takes_files(&self.by, &keys) {
            keys.extend([Key::DSO, Key::FRAME_KIND]);
        }
        let summed = summed_key(&self.weight_by, &session.schema, &session.own_keys)?;
        let narrowing = Narrowing::new(
            context.sessions,
            caller,
            session,
            Query { summed, ..self.query(context.query_by(&keys)) },
            self.selection.clone(),
        )?;
        // First, since a snapshot that is held makes the worker copy its sums.
        context.turn.reserve(session.published().query_bytes());
        context.turn.outcome()?;
        let mut snapshot = session.snapshot(&|| context.turn.proceeds())?;
        if snapshot.keeps_only_open_window {
            return Ok(None);
        }
        let env = &context.sessions.env;
        let mut memory = env.budget.share(Use::Sums, Priority::Ordinary);
        if let Some(filter) = bind_filter(&self.filter, "filter", false)? {
            caller.require(Permission::ReplaySessions, "filter")?;
            caller.check_filter(&self.filter, "filter")?;
            session
                .sum_again(&mut snapshot, filter, env, &mut memory, &|| context.turn.proceeds())?;
        }

        let answer = snapshot.query(&narrowing.asked, narrowing.merges());
        context.turn.outcome()?;
        Ok(Some(narrowing.apply(answer)))
    }

    /// From a snapshot where that has the answer, and else from the history.
    pub fn ask(
        &self,
        context: &Context<'_>,
        caller: &Caller,
    ) -> Result<(Table, api::Session), Error> {
        let sessions = context.sessions;
        let name = name_of(sessions, &self.name)?;
        let session = sessions.find(&name);
        if let Some(session) =
            session.as_ref().filter(|session| !session.published().keeps_only_open_window)
        {
            caller.check_sums(&session.published().session)?;
            if let Some(answer) = self.ask_snapshot(context, caller, session)? {
                return Ok(answer);
            }
        }
        if !self.filter.trim().is_empty() {
            let message = "the history has no single samples to filter; use `perfctl record --filter`, or a session with --keep-samples";
            return Err(Cause::Precondition.at("filter", message));
        }
        let default_span = match session {
            _ if sessions.config().sessions.contains_key(&name) => {
                Span { start: UnixMs::now().minus(DEFAULT_RANGE), end: present() }
            }
            Some(session) => Span { start: session.born, end: UnixMs::MAX },
            None => Span::ALL,
        };
        HistoryReader::of(context, caller, &name)?.answer(self, self.span.unwrap_or(default_span))
    }
}

fn span_of(request: &api::QueryRequest) -> Result<Option<Span>, Error> {
    let time = |ns: u64| UnixMs(ns / 1_000_000);
    let span = Span {
        start: request.since_unix_ns.map_or(UnixMs(0), time),
        end: request.until_unix_ns.map_or_else(present, time),
    };
    if request.until_unix_ns.is_some() && span.start > span.end {
        return Err(Cause::Invalid
            .at("until_unix_ns", "the range ends before it starts; give the earlier time first"));
    }
    let is_of_history =
        request.since_unix_ns.or(request.until_unix_ns).is_some() || request.build.is_some();
    Ok(is_of_history.then_some(span))
}

fn step_of(request: &api::QueryRequest) -> Result<Option<Duration>, Error> {
    match request.step_ns {
        Some(ns) if ns == 0 || !ns.is_multiple_of(SLOT.as_nanos() as u64) => Err(Cause::Invalid.at(
            "step_ns",
            "the history keeps times to 10 ms; give a step that is a multiple of that, such as 100ms",
        )),
        step => Ok(step.map(Duration::from_nanos)),
    }
}

/// The `Query` RPC: makes a [`Question`] of the request, asks it, and explains an empty answer.
pub fn answer(
    context: &Context<'_>,
    caller: &Caller,
    request: api::QueryRequest,
) -> Result<(Table, api::Session), Error> {
    let targets = context.sessions.targets();
    let (span, step) = (span_of(&request)?, step_of(&request)?);
    let mut cgroups = targets.selector_for(caller, &request.target, request.pid)?;
    if let Some(api::Build { exe, exe_build_id, image, .. }) = &request.build {
        for (key, value) in
            [(Key::EXE, exe), (Key::EXE_BUILD_ID, exe_build_id), (Key::IMAGE, image)]
        {
            cgroups = cgroups.and_equals(key.as_ref(), value);
        }
    }
    let selection =
        Selection { cgroups, process: request.process.map(Pid), thread: request.thread.map(Tid) };
    let symbols_only = match request.symbols_only_files {
        files if files.is_empty() => SymbolsOnly::None,
        files => SymbolsOnly::Files(files.into_iter().collect()),
    };
    let question = Question {
        name: request.name,
        by: request.by,
        callers: request.callers,
        shows_idle: request.idle,
        symbols_only,
        stacks: parse_stacks(request.stacks)?,
        weight_by: request.weight_by,
        with_files: request.with_files,
        filter: request.filter,
        selection,
        span,
        step,
        lines: request.lines,
        drawn_frames: request.drawn_frames.map(|most| (most as usize).clamp(1, MAX_DRAWN_FRAMES)),
    };
    let (table, mut session) = question.ask(context, caller)?;
    let is_empty = table.rows.is_empty() && table.remarks.left_out == 0;

    if let Some(id) = request.process.or(request.thread) {
        let spec = session.spec.get_or_insert_default();
        spec.process = request.process;
        spec.thread = request.thread;
        if is_empty {
            session.notes.push(format!(
                "The session has no samples of {id}; `--by pid,comm` lists those that it has."
            ));
        }
    }
    if !request.target.trim().is_empty() {
        // A mistyped target must not look like an idle one.
        if is_empty {
            targets.check_exists(caller, &request.target)?;
            if session.elapsed_ns > 0 && !table.events.iter().any(Event::is_waiting) {
                session.notes.push(
                    "It has no samples in that time. `perfctl report waits:TARGET` and `perfctl \
                     threads TARGET` show what a service waits for."
                        .into(),
                );
            }
        }
        session.cgroup = request.target.trim().to_owned();
    }
    Ok((table, session))
}
