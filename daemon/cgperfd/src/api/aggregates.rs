//! A session's sums, interval by interval.

use std::sync::Arc;
use std::time::Duration;

use cgperf_proto::{self as api, State};
use tokio::sync::mpsc;
use tokio::time::{Instant, MissedTickBehavior, interval_at};
use tokio_stream::wrappers::ReceiverStream;
use tonic::Status;

use crate::access::Caller;
use crate::query::parse_keys;
use crate::query::{Narrowing, session_of};
use crate::refusal::{Cause, Refusal, blocking};
use crate::session::Registry;
use crate::stream::table_parts;

const INTERVALS: std::ops::RangeInclusive<Duration> =
    Duration::from_millis(10)..=Duration::from_secs(86_400);

pub fn follow(
    registry: &Registry,
    caller: &Caller,
    request: &api::StreamAggregatesRequest,
) -> Result<ReceiverStream<Result<api::StreamAggregatesResponse, Status>>, Refusal> {
    let (session, selector) = (
        session_of(registry, caller, &request.name)?,
        registry.selector_for(caller, &request.target, request.pid)?,
    );
    if !request.target.trim().is_empty() {
        registry.check_exists(caller, &request.target)?;
    }
    let keys = parse_keys(&request.by, &session.published().session.keys)?;
    let narrowing = Arc::new(Narrowing::new(registry, caller, &session, keys, selector)?);
    let period = if request.interval_ns == 0 {
        Duration::from_secs(1)
    } else {
        Duration::from_nanos(request.interval_ns)
    };
    if !INTERVALS.contains(&period) {
        return Err(Cause::Invalid
            .at("interval_ns", "the interval is out of range; give one from 10ms to 24h"));
    }
    let reading =
        session.readers.clone().try_acquire_owned().map_err(|_| session.too_many_streams())?;
    let (tap, mut start_elapsed_ns) = session.tap(&narrowing.asked, request.callers, false);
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
            let (session, narrowing, tap) = (session.clone(), narrowing.clone(), tap.clone());
            let (table, status) =
                match blocking(move || Ok(narrowing.apply(session.next_interval(&tap)))).await {
                    Ok(answer) => answer,
                    Err(refusal) => return drop(parts.send(Err(refusal.into())).await),
                };
            let (is_last, end) = (status.state() != State::Running, status.elapsed_ns);
            for (table, session) in table_parts(table, status) {
                let _ = parts
                    .send(Ok(api::StreamAggregatesResponse {
                        table: Some(table),
                        session,
                        start_elapsed_ns,
                    }))
                    .await;
            }
            start_elapsed_ns = end;
            if is_last {
                return;
            }
        }
    });
    Ok(ReceiverStream::new(queued))
}
