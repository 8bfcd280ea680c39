//! A session's sums, interval by interval.

use std::sync::Arc;
use std::time::Duration;

use cgperf_profile::Snapshot;
use cgperf_proto::{self as api, State};
use tokio::sync::mpsc;
use tokio::time::{Instant, MissedTickBehavior, interval_at};
use tokio_stream::wrappers::ReceiverStream;
use tonic::Status;

use super::blocking;
use crate::digest::parse_keys;
use crate::refusal::{Cause, Refusal};
use crate::session::Session;
use crate::stream::table_parts;

const INTERVALS: std::ops::RangeInclusive<Duration> =
    Duration::from_millis(10)..=Duration::from_secs(86_400);

pub type Intervals = ReceiverStream<Result<api::StreamAggregatesResponse, Status>>;

pub fn follow(
    session: Arc<Session>,
    request: &api::StreamAggregatesRequest,
) -> Result<Intervals, Refusal> {
    let (keys, callers) =
        (Arc::new(parse_keys(&request.by, &session.published().session.keys)?), request.callers);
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
    let (parts, queued) = mpsc::channel(1);
    tokio::spawn(async move {
        let (_reading, mut since) = (reading, Snapshot::default());
        let mut ticks = interval_at(Instant::now() + period, period);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            tokio::select! {
                _ = ticks.tick() => {}
                _ = session.ended() => {}
                () = parts.closed() => return,
            }
            let (session, keys) = (session.clone(), keys.clone());
            let (table, status);
            ((table, status), since) = match blocking(move || {
                Ok((session.query(&keys, Some(&mut since), callers), since))
            })
            .await
            {
                Ok(answer) => answer,
                Err(status) => return drop(parts.send(Err(status)).await),
            };
            let is_last = status.state() != State::Running;
            for (table, session) in table_parts(table, status) {
                let _ = parts
                    .send(Ok(api::StreamAggregatesResponse { table: Some(table), session }))
                    .await;
            }
            if is_last {
                return;
            }
        }
    });
    Ok(ReceiverStream::new(queued))
}
