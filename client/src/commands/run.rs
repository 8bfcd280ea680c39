//! Profiles one program, in a cgroup and if need be with a daemon of its own.

use std::ffi::OsString;
use std::io;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{ExitCode, ExitStatus};
use std::time::Duration;

use cgperf_proto::SessionSpec;
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process, waitid};
use tokio::process::Child;
use tonic::Code;

use super::local::{ScratchCgroup, find_daemon, launcher};
use super::owned::Interrupts;
use super::record;
use super::report::Report;
use crate::arguments::{ReportOptions, SessionOptions, Target};
use crate::failure::Failure;
use crate::fleet::Fleet;
use crate::render;

/// A terminal's Ctrl-C reaches the program too, and it should not get a second one from us.
const SIGNAL_GRACE: Duration = Duration::from_millis(250);

fn pid_of(child: &Child) -> Option<Pid> {
    Pid::from_raw(child.id()? as i32)
}

/// Passes signals on. The first also stops the session, and the second kills the program.
async fn supervise(
    program: &mut Child,
    interrupts: &mut Interrupts,
    fleet: &Fleet,
    name: &str,
) -> io::Result<ExitStatus> {
    let signal = tokio::select! {
        status = program.wait() => return status,
        signal = interrupts.next() => signal,
    };
    let _ = fleet.stop(name).await;
    if tokio::time::timeout(SIGNAL_GRACE, program.wait()).await.is_err() {
        pid_of(program).iter().try_for_each(|&pid| kill_process(pid, signal))?;
    }
    tokio::select! {
        status = program.wait() => return status,
        _ = interrupts.next() => program.start_kill()?,
    }
    program.wait().await
}

fn exit_code(status: ExitStatus) -> ExitCode {
    ExitCode::from(status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8)
}

pub async fn run(
    socket: &Path,
    options: &SessionOptions,
    report: &ReportOptions,
    command: &[OsString],
    json: bool,
) -> Result<ExitCode, Failure> {
    let (report, mut interrupts) = (Report::prepare(report, json)?, Interrupts::catch()?);
    let (private, daemon) = find_daemon(socket).await?;
    let plan = daemon
        .plan(&options.spec(&Target { cgroup_of: Some(std::process::id()), ..Target::default() }))
        .await?;
    if options.dry_run {
        if json { render::print_json(&plan) } else { render::plan::print(&plan) }?;
        return Ok(ExitCode::SUCCESS);
    }
    let cgroup = ScratchCgroup::create(&daemon, &plan.cgroup, "run").await?;
    let fleet = Fleet::of(daemon);

    // The launcher stops itself, so that the session covers the program from its exec.
    let mut program = launcher()?.arg("--").args(command).spawn().map_err(Failure::no_process)?;
    let pid =
        pid_of(&program).ok_or_else(|| Failure::no_process(io::ErrorKind::NotFound.into()))?;
    let paused = waitid(
        WaitId::Pid(pid),
        WaitIdOptions::STOPPED | WaitIdOptions::EXITED | WaitIdOptions::NOWAIT,
    );
    if !paused.is_ok_and(|status| status.is_some_and(|status| status.stopped())) {
        return Ok(exit_code(program.wait().await?));
    }
    cgroup.admit(pid.as_raw_nonzero().get().cast_unsigned())?;
    let spec = SessionSpec { cgroup: cgroup.path.clone(), ..options.spec(&Target::default()) };
    let name = record::begin(&fleet, &options.name, spec, &report).await?.name;
    kill_process(pid, Signal::CONT).map_err(|error| Failure::no_process(error.into()))?;

    let status = supervise(&mut program, &mut interrupts, &fleet, &name)
        .await
        .map_err(Failure::no_process)?;
    fleet.stop(&name).await?;
    drop(cgroup);
    match record::conclude(&fleet, &name, report, private.is_none()).await {
        Ok(()) | Err(Failure::ClosedPipe) => Ok(exit_code(status)),
        Err(failure) => Err(failure),
    }
}

impl Failure {
    pub(super) fn no_process(error: io::Error) -> Self {
        Self::new(
            Code::ResourceExhausted,
            format!("cannot start or follow the program: {error}; check the limits on processes"),
        )
    }
}
