//! One function for each command.

mod builds;
mod certs;
mod diff;
mod import;
pub mod launch;
mod listings;
mod local;
mod optimizer;
mod output;
mod owned;
mod record;
mod report;
mod run;
pub mod selftest;
mod stat;
mod stream;
mod threads;
mod top;
mod why;

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use cgperf_profile::printable;
use cgperf_proto::{self as api, State};
use clap::CommandFactory;
use serde_json::json;
use tonic::Code;

use crate::arguments::{Arguments, Command, Connection};
use crate::failure::Failure;
use crate::fleet::{Absence, Fleet, merge_sessions, socket_in};
use crate::render::{self, print, print_json, tell};

const SOME_HOSTS_FAILED: u8 = 3;

pub async fn dispatch(
    Arguments { connection, json, command }: Arguments,
) -> Result<ExitCode, Failure> {
    match command {
        Command::Run { session, report, command } => {
            let socket = local_socket(&connection, "run")?;
            return run::run(&socket, &session, &report, &command, json).await;
        }
        Command::Selftest => {
            return selftest::selftest(&local_socket(&connection, "selftest")?, json).await;
        }
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "perfctl", &mut script);
            std::io::stdout().write_all(&script)?;
        }
        Command::Certs(options) => certs::make(&options, json)?,
        command => {
            let fleet = Fleet::connect(&connection, json).await?;
            with_fleet(&fleet, command, json).await?;
            return Ok(ExitCode::from(if fleet.has_failures() { SOME_HOSTS_FAILED } else { 0 }));
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn local_socket(connection: &Connection, command: &str) -> Result<PathBuf, Failure> {
    let socket = if let [only] = &connection.addr[..] { socket_in(only.trim()) } else { None };
    socket.ok_or_else(|| {
        Failure::usage(format!(
            "`{command}` starts a program on this host; give --addr as unix:PATH"
        ))
    })
}

/// What is asked of a session as a whole.
fn whole(name: &str) -> api::QueryRequest {
    api::QueryRequest { name: name.into(), ..api::QueryRequest::default() }
}

async fn print_plans(fleet: &Fleet, spec: &api::SessionSpec, json: bool) -> Result<(), Failure> {
    let plans =
        fleet.each(Absence::of(spec), |daemon| async move { daemon.plan(spec).await }).await?;
    listings::print_each(fleet, &plans, json, render::plan::print)
}

async fn with_fleet(fleet: &Fleet, command: Command, json: bool) -> Result<(), Failure> {
    match command {
        Command::Info => listings::info(fleet, json).await?,
        Command::Events { pattern } => {
            listings::events(fleet, &pattern.unwrap_or_default(), json).await?
        }
        Command::Cgroups { cgroup } => {
            listings::cgroups(fleet, &cgroup.unwrap_or_default(), json).await?
        }
        Command::List => listings::sessions(fleet, json).await?,
        Command::Show { name } => {
            let all = fleet.get_each(&name).await?;
            let mut merged = json!(merge_sessions(&all));
            if fleet.is_many {
                merged["hosts"] = all
                    .iter()
                    .map(|(host, session)| listings::with_host(fleet, host, session))
                    .collect();
            }
            if json {
                print_json(&merged)?
            } else {
                listings::print_each(fleet, &all, false, render::session::show)?
            }
        }
        Command::Stop { name } => tell_of_end(&fleet.stop(&name).await?, json)?,
        Command::Wait { name } => {
            let _progress = owned::Progress::of(&fleet.get(&name).await?, "waiting for");
            let session = fleet.wait(&name, false).await?;
            tell_of_end(&session, json)?;
            check_not_failed(&session)?;
        }
        Command::Rm { name } => {
            fleet.remove(&name).await?;
            json.then(|| print_json(&json!({"removed": name}))).transpose()?;
        }
        Command::Start { target, session, .. } | Command::Record { target, session, .. }
            if session.dry_run =>
        {
            print_plans(fleet, &session.spec(&target), json).await?
        }
        Command::Start { target, session, stream: true } => {
            stream::start_and_stream(fleet, &session.name, session.spec(&target), json).await?
        }
        Command::Start { target, session, .. } => {
            tell_of_start(&fleet.start(&session.name, session.spec(&target)).await?, json)?
        }
        Command::Record { target, session, report } => {
            record::record(fleet, &session.name, session.spec(&target), &report, json).await?
        }
        Command::Report { subject, since, until, step, inline, report } => {
            let subject = api::QueryRequest {
                since_unix_ns: since,
                until_unix_ns: until,
                step_ns: step.map(|step| step.as_nanos().try_into().unwrap_or(u64::MAX)),
                lines: inline,
                ..subject.request()
            };
            report::Report::prepare(&report, json)?.write(fleet, &subject).await.map(drop)?
        }
        Command::Diff(options) => diff::diff(fleet, &options, json).await?,
        Command::Threads { target, runtime_frames } => {
            threads::threads(fleet, &api::SessionSpec { runtime_frames, ..target.spec() }, json)
                .await?
        }
        Command::Why(options) => why::why(fleet, &options, json).await?,
        Command::Stat(options) => stat::stat(fleet, &options, json).await?,
        Command::Top(options) => top::top(fleet, &options, json).await?,
        Command::Stream(options) => stream::stream(fleet, &options, json).await?,
        Command::Import { file, name, filter } => {
            import::import(
                &fleet.single("an import")?,
                &file,
                name.unwrap_or_default(),
                filter.unwrap_or_default(),
                json,
            )
            .await?
        }
        Command::Run { .. }
        | Command::Completions { .. }
        | Command::Certs(_)
        | Command::Selftest
        | Command::Workload { .. }
        | Command::Exec(_) => {}
    }
    Ok(())
}

fn tell_of_start(session: &api::Session, json: bool) -> std::io::Result<()> {
    if json {
        return print_json(session);
    }
    session.notes.iter().for_each(|note| tell(printable(note)));
    if session.state() != State::Running {
        tell(format_args!(
            "That session exists and has ended: {}. Remove it to start afresh.",
            printable(&session.reason)
        ));
    }
    print(&session.name)
}

fn tell_of_end(session: &api::Session, json: bool) -> std::io::Result<()> {
    if json {
        return print_json(session);
    }
    tell(format_args!(
        "{} has ended: {}. {}",
        session.name,
        printable(&session.reason),
        render::session::accounting(session)
    ));
    Ok(())
}

fn check_not_failed(session: &api::Session) -> Result<(), Failure> {
    match session.state() {
        State::Failed => {
            Err(Failure::new(Code::Aborted, format!("the session failed: {}", session.reason)))
        }
        _ => Ok(()),
    }
}
