//! One function for each command.

mod import;
pub mod launch;
mod optimizer;
mod output;
mod owned;
mod record;
mod report;
mod run;
mod stat;
mod stream;
mod top;

use std::io::Write;
use std::process::ExitCode;

use cgperf_profile::printable;
use cgperf_proto::{self as api, State};
use clap::CommandFactory;
use serde_json::json;
use tonic::Code;

use crate::arguments::{Arguments, Command};
use crate::daemon::Daemon;
use crate::failure::Failure;
use crate::render::{self, print, print_json, tell};

pub async fn dispatch(Arguments { addr, json, command }: Arguments) -> Result<ExitCode, Failure> {
    match command {
        Command::Run { session, report, command } => {
            return run::run(&addr, &session, &report, &command, json).await;
        }
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "perfctl", &mut script);
            std::io::stdout().write_all(&script)?;
        }
        command => with_daemon(&Daemon::connect(&addr).await?, command, json).await?,
    }
    Ok(ExitCode::SUCCESS)
}

async fn with_daemon(daemon: &Daemon, command: Command, json: bool) -> Result<(), Failure> {
    match command {
        Command::Info => {
            let host = daemon.rpc().get_host_info(api::GetHostInfoRequest {}).await?.into_inner();
            if json { print_json(&host) } else { render::host::info(&host) }?;
        }
        Command::Events { pattern } => {
            let events = daemon
                .rpc()
                .list_events(api::ListEventsRequest { pattern: pattern.unwrap_or_default() })
                .await?
                .into_inner()
                .events;
            if json {
                print_json(&json!({"events": events}))
            } else {
                render::host::events(&events)
            }?;
        }
        Command::Cgroups { cgroup } => {
            let cgroups = daemon
                .rpc()
                .list_cgroups(api::ListCgroupsRequest { cgroup: cgroup.unwrap_or_default() })
                .await?
                .into_inner()
                .cgroups;
            if json {
                print_json(&json!({"cgroups": cgroups}))
            } else {
                render::host::cgroups(&cgroups)
            }?;
        }
        Command::List => {
            let sessions = daemon
                .rpc()
                .list_sessions(api::ListSessionsRequest {})
                .await?
                .into_inner()
                .sessions;
            if json {
                print_json(&json!({"sessions": sessions}))
            } else {
                render::session::list(&sessions)
            }?;
        }
        Command::Show { name } => {
            let session = daemon.get(&name).await?;
            if json { print_json(&session) } else { render::session::show(&session) }?;
        }
        Command::Stop { name } => tell_of_end(&daemon.stop(&name).await?, json)?,
        Command::Wait { name } => {
            let _progress = owned::Progress::of(&daemon.get(&name).await?, "waiting for");
            let session = daemon.wait(&name, false).await?;
            tell_of_end(&session, json)?;
            check_not_failed(&session)?;
        }
        Command::Rm { name } => {
            daemon.remove(&name).await?;
            json.then(|| print_json(&json!({"removed": name}))).transpose()?;
        }
        Command::Start { target, session, .. } | Command::Record { target, session, .. }
            if session.dry_run =>
        {
            render::plan::print(&daemon.plan(session.spec(&target)).await?, json)?;
        }
        Command::Start { target, session, stream: true } => {
            stream::start_and_stream(daemon, &session.name, session.spec(&target), json).await?
        }
        Command::Start { target, session, .. } => {
            tell_of_start(&daemon.start(&session.name, session.spec(&target)).await?, json)?
        }
        Command::Record { target, session, report } => {
            record::record(daemon, &session.name, session.spec(&target), &report, json).await?
        }
        Command::Report { name, report } => {
            report::Report::prepare(&report, json)?.write(daemon, &name).await.map(drop)?
        }
        Command::Stat(options) => stat::stat(daemon, &options, json).await?,
        Command::Top(options) => top::top(daemon, &options, json).await?,
        Command::Stream(options) => stream::stream(daemon, &options, json).await?,
        Command::Import { file, name, filter } => {
            import::import(
                daemon,
                &file,
                name.unwrap_or_default(),
                filter.unwrap_or_default(),
                json,
            )
            .await?
        }
        Command::Run { .. } | Command::Completions { .. } | Command::Exec(_) => {}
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
