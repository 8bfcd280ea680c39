//! The daemons that a command is for. Calls go to all at once, and their answers are merged.

mod addresses;
mod daemon;
mod feed;
mod intervals;
mod merge;
mod samples;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use cgperf_profile::printable;
use cgperf_profile::{Detail, Table, files_that_differ};
use cgperf_proto::text::is_labels;
use cgperf_proto::{self as api, SessionSpec};
use futures_util::future::join_all;
use tonic::Code;

use addresses::ClientConfig;
pub use addresses::socket_in;
pub use daemon::Daemon;
pub use feed::Feed;
pub use intervals::{Interval, Intervals};
use merge::{HostKey, merge_tables};
pub use merge::{merge_sessions, note_on_unlike_cpus, notes_on_detail};
pub use samples::Arrival;

use crate::arguments::Connection;
use crate::failure::Failure;

#[derive(Default)]
struct Members {
    /// One that fails is told of once, and left out from then on.
    daemons: Vec<Daemon>,
    failed: BTreeSet<String>,
}

#[derive(Clone)]
pub struct Fleet {
    members: Arc<Mutex<Members>>,
    /// More than one was asked for.
    pub is_many: bool,
    json: bool,
}

/// What it means if a host lacks the session or cgroup that others have.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Absence {
    IsNormal,
    IsFailure,
}

impl Absence {
    pub fn of(spec: &SessionSpec) -> Self {
        if is_labels(&spec.cgroup) { Self::IsNormal } else { Self::IsFailure }
    }
}

/// Each daemon once, however many addresses it has. Those whose hosts have the same name keep their addresses.
fn by_own_names(mut connected: Vec<(Daemon, api::GetHostInfoResponse)>) -> Vec<Daemon> {
    let mut instances = BTreeSet::new();
    connected.retain(|(_, info)| instances.insert(info.instance.clone()));
    let mut uses = BTreeMap::<String, usize>::new();
    for (daemon, info) in &connected {
        for name in BTreeSet::from([&daemon.name, &info.host]) {
            *uses.entry(name.clone()).or_default() += 1;
        }
    }
    let mut daemons = Vec::new();
    for (mut daemon, info) in connected {
        if !info.host.is_empty() && uses.get(&info.host) == Some(&1) {
            daemon.name = printable(&info.host).to_string();
        }
        daemons.push(daemon);
    }
    daemons
}

impl Fleet {
    pub fn of(daemon: Daemon) -> Self {
        Self {
            members: Arc::new(Mutex::new(Members {
                daemons: vec![daemon],
                failed: BTreeSet::new(),
            })),
            is_many: false,
            json: false,
        }
    }

    pub async fn connect(flags: &Connection, json: bool) -> Result<Self, Failure> {
        let config = ClientConfig::load(flags)?;
        let typed = config.expand(&flags.addr)?;
        let mut addresses = Vec::new();
        for (typed, found) in
            typed.iter().zip(join_all(typed.iter().map(|typed| addresses::resolve(typed))).await)
        {
            match found {
                Ok(found) => {
                    addresses.extend(found.into_iter().map(|(name, address)| (name, Ok(address))))
                }
                Err(failure @ Failure::Usage(_)) => return Err(failure),
                Err(failure) => addresses.push((typed.clone(), Err(failure))),
            }
        }
        let fleet = Self { members: Arc::default(), is_many: addresses.len() > 1, json };
        let connect = async |(name, address): (String, Result<_, Failure>)| {
            let outcome = async {
                let daemon = Daemon::connect(&name, &address?, &config).await?;
                let is_named = fleet.is_many || daemon.is_remote;
                let info = if is_named { daemon.info().await? } else { Default::default() };
                Ok((daemon, info))
            };
            (outcome.await, name)
        };
        let outcomes = join_all(addresses.into_iter().map(connect)).await;
        let connected = fleet.sift(outcomes, Absence::IsFailure)?;
        fleet.members().daemons = by_own_names(connected.into_iter().map(|(_, it)| it).collect());
        Ok(fleet)
    }

    fn members(&self) -> MutexGuard<'_, Members> {
        self.members.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn has_failures(&self) -> bool {
        !self.members().failed.is_empty()
    }

    /// For whoever gets a report without its standard error.
    pub fn shortfall(&self) -> Option<String> {
        let failed: Vec<_> = self.members().failed.iter().cloned().collect();
        (!failed.is_empty())
            .then(|| format!("Hosts that failed, and are missing: {}.", failed.join(", ")))
    }

    pub fn single(&self, what: &str) -> Result<Daemon, Failure> {
        let only = self.members().daemons.first().filter(|_| !self.is_many).cloned();
        only.ok_or_else(|| {
            Failure::usage(format!("{what} is for one host at a time; give one --addr"))
        })
    }

    fn give_up_on(&self, host: &str, failure: Failure) {
        let members = &mut *self.members();
        members.daemons.retain(|daemon| daemon.name != host);
        if members.failed.insert(host.to_owned()) {
            failure.on_host(host).report(self.json);
        }
    }

    /// Fails only if every host did.
    fn sift<T>(
        &self,
        outcomes: Vec<(Result<T, Failure>, String)>,
        absence: Absence,
    ) -> Result<Vec<(String, T)>, Failure> {
        let (mut answers, mut failures) = (Vec::new(), Vec::new());
        for (outcome, host) in outcomes {
            match outcome {
                Ok(answer) => answers.push((host, answer)),
                Err(failure) => failures.push((host, failure)),
            }
        }
        // The same refusal from everywhere is about the request, and is told once.
        if answers.is_empty() && failures.windows(2).all(|pair| pair[0].1 == pair[1].1) {
            return Err(failures
                .pop()
                .map_or(Failure::new(Code::Unavailable, "no host is left"), |(_, failure)| {
                    failure
                }));
        }
        let last = answers.is_empty().then(|| failures.pop()).flatten();
        for (host, failure) in failures.into_iter().filter(|(_, failure)| {
            absence == Absence::IsFailure || !failure.has_code(Code::NotFound)
        }) {
            self.give_up_on(&host, failure);
        }
        last.map_or(Ok(answers), |(host, failure)| Err(failure.on_host(&host)))
    }

    pub async fn each<T, F: Future<Output = Result<T, Failure>>>(
        &self,
        absence: Absence,
        call: impl Fn(Daemon) -> F,
    ) -> Result<Vec<(String, T)>, Failure> {
        let daemons = self.members().daemons.clone();
        let outcomes = join_all(daemons.iter().cloned().map(call)).await;
        self.sift(
            outcomes.into_iter().zip(daemons.into_iter().map(|daemon| daemon.name)).collect(),
            absence,
        )
    }

    /// Hosts would each make up a different one.
    pub fn name_for(&self, typed: &str) -> String {
        let made_up = || format!("fleet-{:08x}", fastrand::u32(..));
        if self.is_many && typed.trim().is_empty() { made_up() } else { typed.to_owned() }
    }

    pub async fn start(&self, name: &str, spec: SessionSpec) -> Result<api::Session, Failure> {
        let (absence, request) = (
            Absence::of(&spec),
            &api::StartSessionRequest { name: self.name_for(name), spec: Some(spec) },
        );
        let start = |daemon: Daemon| async move {
            Ok(daemon
                .rpc()
                .start_session(request.clone())
                .await?
                .into_inner()
                .session
                .unwrap_or_default())
        };
        self.each(absence, start).await.map(|all| merge_sessions(&all))
    }

    pub async fn get_each(&self, name: &str) -> Result<Vec<(String, api::Session)>, Failure> {
        self.each(Absence::IsNormal, |daemon| async move { daemon.get(name).await }).await
    }

    pub async fn get(&self, name: &str) -> Result<api::Session, Failure> {
        self.get_each(name).await.map(|all| merge_sessions(&all))
    }

    pub async fn stop(&self, name: &str) -> Result<api::Session, Failure> {
        let stop = |daemon: Daemon| async move {
            Ok(daemon
                .rpc()
                .stop_session(api::StopSessionRequest { name: name.into() })
                .await?
                .into_inner()
                .session
                .unwrap_or_default())
        };
        self.each(Absence::IsNormal, stop).await.map(|all| merge_sessions(&all))
    }

    pub async fn wait(&self, name: &str, stop_on_hangup: bool) -> Result<api::Session, Failure> {
        let wait = |daemon: Daemon| async move {
            Ok(daemon
                .rpc()
                .wait_session(api::WaitSessionRequest { name: name.into(), stop_on_hangup })
                .await?
                .into_inner()
                .session
                .unwrap_or_default())
        };
        self.each(Absence::IsNormal, wait).await.map(|all| merge_sessions(&all))
    }

    pub async fn remove(&self, name: &str) -> Result<(), Failure> {
        let remove = |daemon: Daemon| async move {
            Ok(daemon.rpc().delete_session(api::DeleteSessionRequest { name: name.into() }).await?)
        };
        self.each(Absence::IsNormal, remove).await.map(drop)
    }

    /// With `callers`, each row also gets the total of all stacks that have it.
    pub async fn query(
        &self,
        subject: &api::QueryRequest,
        by: &[String],
        callers: bool,
    ) -> Result<(Table, api::Session), Failure> {
        let (host_key, by) = HostKey::take_from(by);
        let mut request = api::QueryRequest { by, callers, ..subject.clone() };
        let ask = async |request: &api::QueryRequest| {
            self.each(
                Absence::IsNormal,
                |daemon| async move { daemon.query(request.clone()).await },
            )
            .await
        };
        let (mut answers, mut notes) = (ask(&request).await?, Vec::new());
        if answers.len() > 1 {
            let differing =
                files_that_differ(answers.iter().map(|(_, (table, _))| table), Detail::Inlined);
            notes = notes_on_detail(answers.iter().map(|(_, (table, _))| table), &differing);
            if !differing.is_empty() {
                request.symbols_only_files.extend(differing);
                answers = ask(&request).await?;
            }
        }
        let host_key = host_key.for_tables(
            &request.by,
            answers.len(),
            answers.first().map_or(0, |(_, (table, _))| table.keys.len()),
        );
        let (tables, sessions): (Vec<_>, Vec<_>) = answers
            .into_iter()
            .map(|(host, (table, session))| (host_key.add_to(table, &host), (host, session)))
            .unzip();
        let mut session = merge_sessions(&sessions);
        session.notes.extend(notes.into_iter().chain(self.shortfall()));
        Ok((merge_tables(tables)?, session))
    }
}
