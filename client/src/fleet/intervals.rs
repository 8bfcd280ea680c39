//! A session's sums from every host, interval by interval.

use std::time::Duration;

use cgperf_profile::{Key, Table};
use cgperf_proto as api;
use tokio::time::{Instant, timeout_at};
use tonic::Streaming;

use super::feed::{Feed, Source};
use super::merge::{HostKey, merge_sessions, merge_tables};
use super::{Absence, Daemon, Fleet};
use crate::failure::Failure;
use crate::wire;

/// How long the other hosts get, once one has sent an interval.
const STRAGGLING: Duration = Duration::from_millis(900);

pub struct Interval {
    pub table: Table,
    /// With the times, accounting and notes of just this interval.
    pub session: api::Session,
    /// The session's age at its end.
    pub end_ns: u64,
}

struct Parts {
    request: api::StreamAggregatesRequest,
    parts: Streaming<api::StreamAggregatesResponse>,
    follows_break: bool,
}

impl Source for Parts {
    type Item = Interval;

    async fn next(&mut self) -> Result<Option<Interval>, Failure> {
        let mut table = Table::default();
        while let Some(part) = self.parts.message().await? {
            wire::append(&mut table, part.table.unwrap_or_default());
            if part.session.is_none() {
                continue;
            }
            let mut session = part.interval.ok_or_else(Failure::old_daemon)?;
            let end_ns = part.start_elapsed_ns.saturating_add(session.elapsed_ns);
            if std::mem::take(&mut self.follows_break) {
                // It may go back to the session's start, and so have what was shown before.
                (table.rows, table.whole, session.elapsed_ns, session.accounting, session.cpu) =
                    Default::default();
                session.notes.push(
                    "The connection was lost, and some intervals are missing; `perfctl report` \
                     has them."
                        .into(),
                );
            }
            return Ok(Some(Interval { table, session, end_ns }));
        }
        Ok(None)
    }

    async fn resume(&mut self, daemon: &Daemon) -> Result<(), Failure> {
        (self.parts, self.follows_break) =
            (daemon.rpc().stream_aggregates(self.request.clone()).await?.into_inner(), true);
        Ok(())
    }
}

pub struct Intervals {
    feed: Feed<Interval>,
    host_key: HostKey,
    gathered: Vec<(String, Interval)>,
    deadline: Option<Instant>,
}

impl Intervals {
    /// Loses nothing if it is cancelled.
    pub async fn next(&mut self) -> Result<Option<Interval>, Failure> {
        while self.gathered.is_empty()
            || self
                .feed
                .connected()
                .any(|host| self.gathered.iter().all(|(known, ..)| known != host))
        {
            let next = match self.deadline {
                Some(deadline) => timeout_at(deadline, self.feed.next()).await.unwrap_or(Ok(None)),
                None => self.feed.next().await,
            };
            let Some((host, mut interval)) = next? else { break };
            self.deadline.get_or_insert(Instant::now() + STRAGGLING);
            interval.table = self.host_key.add_to(interval.table, &host);
            self.gathered.push((host, interval));
        }
        self.deadline = None;
        let Some(end_ns) = self.gathered.iter().map(|(_, interval)| interval.end_ns).max() else {
            return Ok(None);
        };
        let (tables, sessions): (Vec<_>, Vec<_>) = self
            .gathered
            .drain(..)
            .map(|(host, interval)| (interval.table, (host, interval.session)))
            .unzip();
        Ok(Some(Interval {
            table: merge_tables(tables)?,
            session: merge_sessions(&sessions),
            end_ns,
        }))
    }
}

impl Fleet {
    pub async fn intervals(
        &self,
        request: api::StreamAggregatesRequest,
    ) -> Result<Intervals, Failure> {
        let (host_key, by) = HostKey::take_from(&request.by);
        // Which hosts have debug information is known only afterwards, and an interval comes just once.
        let symbols_only =
            self.is_many && !by.iter().any(|key| key.eq_ignore_ascii_case(Key::LINE.as_ref()));
        let request = &api::StreamAggregatesRequest { by, symbols_only, ..request };
        let open = |daemon: Daemon| async move {
            let parts = daemon.rpc().stream_aggregates(request.clone()).await?.into_inner();
            Ok((daemon, Parts { request: request.clone(), parts, follows_break: false }))
        };
        let feed = Feed::new(self, self.each(Absence::IsNormal, open).await?);
        Ok(Intervals { feed, host_key, gathered: Vec::new(), deadline: None })
    }
}
