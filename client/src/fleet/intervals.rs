//! A session's sums from every host, interval by interval.

use std::collections::BTreeMap;
use std::time::Duration;

use cgperf_profile::Table;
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
    pub session: api::Session,
    pub length_ns: u64,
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
            let Some(mut session) = part.session else { continue };
            let mut length_ns = session.elapsed_ns.saturating_sub(part.start_elapsed_ns);
            if std::mem::take(&mut self.follows_break) {
                // It may go back to the session's start, and so have what was shown before.
                (table.rows, table.whole, length_ns) = Default::default();
                session.notes.push("The connection was lost, and some intervals are missing; `perfctl report` has them.".into());
            }
            return Ok(Some(Interval { table, session, length_ns }));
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
    /// Each host's as it last was.
    sessions: BTreeMap<String, api::Session>,
    gathered: Vec<(String, Table, u64)>,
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
            let Some((host, Interval { table, session, length_ns })) = next? else { break };
            self.deadline.get_or_insert(Instant::now() + STRAGGLING);
            self.gathered.push((host.clone(), self.host_key.add_to(table, &host), length_ns));
            self.sessions.insert(host, session);
        }
        self.deadline = None;
        let Some(length_ns) = self.gathered.iter().map(|(.., length)| *length).max() else {
            return Ok(None);
        };
        let table = merge_tables(self.gathered.drain(..).map(|(_, table, _)| table).collect())?;
        Ok(Some(Interval {
            table,
            session: merge_sessions(&self.sessions.clone().into_iter().collect::<Vec<_>>()),
            length_ns,
        }))
    }
}

impl Fleet {
    pub async fn intervals(
        &self,
        request: api::StreamAggregatesRequest,
    ) -> Result<Intervals, Failure> {
        let (host_key, by) = HostKey::take_from(&request.by);
        let request = &api::StreamAggregatesRequest { by, ..request };
        let open = |daemon: Daemon| async move {
            let parts = daemon.rpc().stream_aggregates(request.clone()).await?.into_inner();
            Ok((daemon, Parts { request: request.clone(), parts, follows_break: false }))
        };
        let feed = Feed::new(self, self.each(Absence::IsNormal, open).await?);
        Ok(Intervals {
            feed,
            host_key,
            sessions: BTreeMap::new(),
            gathered: Vec::new(),
            deadline: None,
        })
    }
}
