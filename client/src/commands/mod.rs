//! One function for each command.

mod annotate;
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

use std::ffi::OsString;
use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use cgperf_profile::printable;
use cgperf_proto::{self as api, State};
use clap::CommandFactory;
use serde_json::json;
use tonic::Code;

use self::report::Report;
use self::run::{Outcome, Run};
use crate::arguments::{Arguments, Command, Connection, ReportOptions, SessionOptions, Target};
use crate::failure::Failure;
use crate::fleet::{Absence, Fleet, merge_sessions, socket_in};
use crate::render::{self, print, print_json, tell};

const SOME_HOSTS_FAILED: u8 = 3;

pub async fn dispatch(
    Arguments { connection, json, command }: Arguments,
) -> Result<ExitCode, Failure> {
    match command {
        Command::Run { session, report, command } => {
            return record_program(
                &connection,
                &Target::default(),
                &session,
                &report,
                &command,
                json,
            )
            .await;
        }
        Command::Record { target, session, report, command } if !command.is_empty() => {
            return record_program(&connection, &target, &session, &report, &command, json).await;
        }
        Command::Stat(stat) if !stat.command.is_empty() => {
            let outcome = Outcome::Counts { interval: stat.interval };
            let run = Run { name: "", spec: stat.spec(), outcome, command: &stat.command, json };
            return with_program(&connection, run, &stat.target, stat.dry_run).await;
        }
        Command::Report { subject, reading, detail, report } => {
            let request = api::QueryRequest {
                step_ns: detail.step.map(|step| step.as_nanos().try_into().unwrap_or(u64::MAX)),
                lines: detail.inline,
                ..reading.request(&subject)
            };
            let (file, report) =
                (subject.recording(reading.input.as_ref())?, Report::prepare(&report, json)?);
            let read = async |fleet: &Fleet, request| report.write(fleet, &request).await.map(drop);
            return import::with_subject(&connection, request, file, json, read).await;
        }
        Command::Annotate(asked) => {
            let (subject, reading) = (asked.subject()?, &asked.reading);
            let read = async |fleet: &Fleet, request| {
                annotate::annotate(fleet, &request, &asked, json).await
            };
            return import::with_subject(
                &connection,
                reading.request(&subject),
                subject.recording(reading.input.as_ref())?,
                json,
                read,
            )
            .await;
        }
        Command::Script { subject, input } => {
            let read = async |fleet: &Fleet, request| {
                stream::samples(fleet, request, u64::MAX, json).await
            };
            return import::with_subject(
                &connection,
                subject.request(),
                subject.recording(input.as_ref())?,
                json,
                read,
            )
            .await;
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
            return Ok(status_of(&fleet));
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn status_of(fleet: &Fleet) -> ExitCode {
    ExitCode::from(if fleet.has_failures() { SOME_HOSTS_FAILED } else { 0 })
}

async fn with_program(
    connection: &Connection,
    run: Run<'_>,
    target: &Target,
    is_dry: bool,
) -> Result<ExitCode, Failure> {
    if !target.is_given() {
        return run.in_own_cgroup(&local_socket(connection, "run")?, is_dry).await;
    }
    let fleet = Fleet::connect(connection, run.json).await?;
    let status = match is_dry {
        true => print_plans(&fleet, &run.spec, run.json).await.map(|()| ExitCode::SUCCESS)?,
        false => run.time_target(&fleet).await?,
    };
    Ok(if fleet.has_failures() { status_of(&fleet) } else { status })
}

async fn record_program(
    connection: &Connection,
    target: &Target,
    session: &SessionOptions,
    report: &ReportOptions,
    command: &[OsString],
    json: bool,
) -> Result<ExitCode, Failure> {
    let outcome = Outcome::Report(Report::prepare(report, json)?);
    let run = Run { name: &session.name, spec: session.spec(target), outcome, command, json };
    with_program(connection, run, target, session.dry_run).await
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
        Command::Record { target, session, report, .. } => {
            record::record(fleet, &session.name, session.spec(&target), &report, json).await?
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
            let (name, filter) = (name.unwrap_or_default(), filter.unwrap_or_default());
            import::tell_of(
                &import::upload(&fleet.single("an import")?, &file, name, filter).await?,
                json,
            )?
        }
        Command::Run { .. }
        | Command::Report { .. }
        | Command::Annotate(_)
        | Command::Script { .. }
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
