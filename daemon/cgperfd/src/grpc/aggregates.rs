//! A session's sums, interval by interval.

use std::sync::Arc;
use std::time::Duration;

use cgperf_profile::{Key, Query, SymbolsOnly};
use cgperf_proto::{self as api, State};
use cgperf_record::{Pid, Tid};
use tokio::sync::mpsc;
use tokio::time::{Instant, MissedTickBehavior, interval_at};
use tokio_stream::wrappers::ReceiverStream;
use tonic::Status;

use crate::auth::Caller;
use crate::budget::{Priority, Use};
use crate::error::{Cause, Error};
use crate::query::{Context, Narrowing, Queries, Selection, session_of};
use crate::query::{parse_keys, parse_stacks, summed_key, takes_files};
use crate::session::Interval;

use crate::sinks::stream::table_parts;

const INTERVALS: std::ops::RangeInclusive<Duration> =
    Duration::from_millis(10)..=Duration::from_secs(86_400);

fn narrowed(narrowing: &Narrowing, Interval { table, within, mut so_far }: Interval) -> Interval {
    let (table, within) = narrowing.apply((table, within));
    if narrowing.is_part() {
        // The session's own totals would tell of cgroups that were not asked for, or may not be seen.
        so_far = api::Session {
            start_unix_ns: so_far.start_unix_ns,
            elapsed_ns: so_far.elapsed_ns,
            gaps: so_far.gaps,
            ..within.clone()
        };
    }
    Interval { table, within, so_far }
}

pub fn follow(
    queries: Arc<Queries>,
    caller: &Caller,
    request: &api::StreamAggregatesRequest,
) -> Result<ReceiverStream<Result<api::StreamAggregatesResponse, Status>>, Error> {
    let sessions = &queries.sessions;
    let (session, selector) = (
        session_of(sessions, caller, &request.name)?,
        sessions.targets().selector_for(caller, &request.target, request.pid)?,
    );
    if !request.target.trim().is_empty() {
        sessions.targets().check_exists(caller, &request.target)?;
    }
    let mut keys = parse_keys(&request.by, &session.published().session.keys)?;
    if request.with_files && takes_files(&request.by, &keys) {
        keys.extend([Key::DSO, Key::FRAME_KIND]);
    }
    let symbols_only = if request.symbols_only { SymbolsOnly::All } else { SymbolsOnly::None };
    let query = Query {
        keys,
        callers: request.callers,
        shows_idle: request.idle,
        symbols_only,
        stacks: parse_stacks(request.stacks.clone())?,
        summed: summed_key(&request.weight_by, &session.schema, &session.own_keys)?,
        ..Query::default()
    };
    let selection = Selection {
        cgroups: selector,
        process: request.process.map(Pid),
        thread: request.thread.map(Tid),
    };
    if let Some(id) =
        request.process.or(request.thread).filter(|_| session.published().is_running())
    {
        // A mistyped pid must not look like an idle process.
        sessions.targets().selector_for(caller, "", Some(id))?;
    }
    let narrowing = Arc::new(Narrowing::new(sessions, caller, &session, query, selection)?);
    let period = if request.interval_ns == 0 {
        Duration::from_secs(1)
    } else {
        Duration::from_nanos(request.interval_ns)
    };
    if !INTERVALS.contains(&period) {
        return Err(Cause::Invalid
            .at("interval_ns", "the interval is out of range; give one from 10ms to 24h"));
    }
    let reading = session.admit_reader()?;
    let budget = &sessions.env.budget;
    if budget.room(Use::Streams, Priority::Ordinary) == 0 {
        return Err(Cause::Limit.at(
            "",
            "streams have all that they may of limits.memory; close one, or raise the limit",
        ));
    }
    let tap = session.tap(
        narrowing.asked.clone(),
        false,
        budget.share(Use::Streams, Priority::Ordinary),
    )?;
    let (parts, queued) = mpsc::channel(1);
    tokio::spawn(async move {
        let _reading = reading;
        let mut ticks = interval_at(Instant::now() + period, period);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            tokio::select! {
                _ = ticks.tick() => {}
                _ = session.ended() => {}
                () = parts.closed() => return,
            }
            let (own, narrowing, own_tap) = (session.clone(), narrowing.clone(), tap.clone());
            let next = move |context: &Context<'_>| {
                Ok(narrowed(&narrowing, context.next_interval(&own, &own_tap)?))
            };
            let Interval { table, within, so_far } = match queries.run(next).await {
                Ok(interval) => interval,
                Err(error) => return drop(parts.send(Err(error.into())).await),
            };
            let (is_last, start_elapsed_ns) =
                (so_far.state() != State::Running, so_far.elapsed_ns - within.elapsed_ns);
            for (table, status) in table_parts(table, so_far) {
                let interval = status.as_ref().map(|_| within.clone());
                let part = api::StreamAggregatesResponse {
                    table: Some(table),
                    session: status,
                    start_elapsed_ns,
                    interval,
                };
                tokio::select! {
                    _ = parts.send(Ok(part)) => {}
                    () = session.outstayed() => {
                        drop((session, tap));
                        return drop(parts.send(Err(Error::left_behind().into())).await);
                    }
                }
            }
            if is_last {
                return;
            }
        }
    });
    Ok(ReceiverStream::new(queued))
}
