//! A session that lasts as long as one program runs, which is mostly the one that it profiles.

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
use super::owned::{self, Interrupts};
use super::report::Report;
use super::{record, stat};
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

/// What is made of the session.
pub enum Outcome<'a> {
    Report(Report<'a>),
    Counts { interval: Option<Duration> },
}

pub struct Run<'a> {
    pub name: &'a str,
    pub spec: SessionSpec,
    pub outcome: Outcome<'a>,
    pub command: &'a [OsString],
    pub json: bool,
}

impl Run<'_> {
    /// Profiles the program itself.
    pub async fn in_own_cgroup(mut self, socket: &Path, is_dry: bool) -> Result<ExitCode, Failure> {
        let interrupts = Interrupts::catch()?;
        let (private, daemon) = find_daemon(socket).await?;
        let plan = daemon
            .plan(&SessionSpec { pid: Some(std::process::id()), ..self.spec.clone() })
            .await?;
        if is_dry {
            if self.json { render::print_json(&plan) } else { render::plan::print(&plan) }?;
            return Ok(ExitCode::SUCCESS);
        }
        let cgroup = ScratchCgroup::create(&daemon, &plan.cgroup, "run").await?;
        self.spec.cgroup.clone_from(&cgroup.path);
        self.follow(&Fleet::of(daemon), interrupts, Some(cgroup), private.is_none()).await
    }

    /// Profiles the spec's target for as long as the program runs.
    pub async fn time_target(self, fleet: &Fleet) -> Result<ExitCode, Failure> {
        self.follow(fleet, Interrupts::catch()?, None, true).await
    }

    async fn follow(
        self,
        fleet: &Fleet,
        mut interrupts: Interrupts,
        cgroup: Option<ScratchCgroup>,
        daemon_stays: bool,
    ) -> Result<ExitCode, Failure> {
        // The launcher stops itself, so that the session covers the program from its exec.
        let mut program =
            launcher()?.arg("--").args(self.command).spawn().map_err(Failure::no_process)?;
        let pid =
            pid_of(&program).ok_or_else(|| Failure::no_process(io::ErrorKind::NotFound.into()))?;
        let paused = waitid(
            WaitId::Pid(pid),
            WaitIdOptions::STOPPED | WaitIdOptions::EXITED | WaitIdOptions::NOWAIT,
        );
        if !paused.is_ok_and(|status| status.is_some_and(|status| status.stopped())) {
            return Ok(exit_code(program.wait().await?));
        }
        cgroup.iter().try_for_each(|it| it.admit(pid.as_raw_nonzero().get().cast_unsigned()))?;
        let session = match &self.outcome {
            Outcome::Report(report) => record::begin(fleet, self.name, self.spec, report).await?,
            Outcome::Counts { .. } => owned::start(fleet, self.name, self.spec).await?,
        };
        kill_process(pid, Signal::CONT).map_err(|error| Failure::no_process(error.into()))?;

        let name = &session.name;
        let to_its_end = async {
            let status = supervise(&mut program, &mut interrupts, fleet, name).await;
            fleet.stop(name).await?;
            drop(cgroup);
            status.map_err(Failure::no_process)
        };
        let (status, told) = match self.outcome {
            Outcome::Report(report) => {
                (to_its_end.await?, record::conclude(fleet, name, report, daemon_stays).await)
            }
            Outcome::Counts { interval } => {
                let (status, told) =
                    tokio::join!(to_its_end, stat::follow(fleet, &session, interval, self.json));
                (status?, owned::remove_after(fleet, name, told).await)
            }
        };
        match told {
            Ok(()) | Err(Failure::ClosedPipe) => Ok(exit_code(status)),
            Err(failure) => Err(failure),
        }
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
