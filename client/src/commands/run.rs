//! Profiles one program, in a cgroup and if need be with a daemon of its own.

use std::ffi::OsString;
use std::io;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{ExitCode, ExitStatus, Stdio};
use std::time::Duration;

use cgperf_proto::SessionSpec;
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process, waitid};
use tempfile::TempDir;
use tokio::process::{Child, Command};
use tonic::Code;

use super::owned::Interrupts;
use super::record;
use super::report::Report;
use crate::arguments::{ReportOptions, SessionOptions, Target};
use crate::failure::Failure;
use crate::fleet::{Daemon, Fleet};
use crate::render::{self, tell};

/// A terminal's Ctrl-C reaches the program too, and it should not get a second one from us.
const SIGNAL_GRACE: Duration = Duration::from_millis(250);

fn launcher() -> io::Result<Command> {
    let mut command = Command::new(std::env::current_exe()?);
    command.arg("internal-exec").kill_on_drop(true);
    Ok(command)
}

fn pid_of(child: &Child) -> Option<Pid> {
    Pid::from_raw(child.id()? as i32)
}

/// It keeps nothing, so being killed when this is dropped does it no harm.
struct PrivateDaemon {
    process: Child,
    directory: TempDir,
}

impl PrivateDaemon {
    async fn start() -> io::Result<(Self, Daemon)> {
        let directory = tempfile::Builder::new()
            .prefix("cgperf-")
            .permissions(std::os::unix::fs::PermissionsExt::from_mode(0o700))
            .tempdir()?;
        let (socket, log) = (directory.path().join("cgperf.sock"), directory.path().join("log"));
        let beside =
            Some(std::env::current_exe()?.with_file_name("cgperfd")).filter(|path| path.exists());
        let mut command = launcher()?;
        command
            .args(["--tethered", "--"])
            .arg(beside.unwrap_or("cgperfd".into()))
            .args(["--http", "off", "--socket"])
            .arg(&socket);
        command
            .arg("--state-dir")
            .arg(directory.path())
            .process_group(0)
            .stdin(Stdio::null())
            .stdout(Stdio::null());
        let mut private =
            Self { process: command.stderr(std::fs::File::create(&log)?).spawn()?, directory };
        while private.process.try_wait()?.is_none() {
            if let Ok(daemon) = Daemon::on_socket(&socket).await {
                return Ok((private, daemon));
            }
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
        Err(io::Error::other(
            std::fs::read_to_string(private.directory.path().join("log"))?.trim().to_owned(),
        ))
    }
}

async fn find_daemon(socket: &Path) -> Result<(Option<PrivateDaemon>, Daemon), Failure> {
    match Daemon::on_socket(socket).await {
        Ok(daemon) => Ok((None, daemon)),
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
            Err(Daemon::unreachable(socket, &error))
        }
        Err(_) => PrivateDaemon::start()
            .await
            .map(|(private, daemon)| (Some(private), daemon))
            .map_err(|error| {
                Failure::new(
                    Code::Unavailable,
                    format!(
                        "no daemon is running and a private one did not start ({error}); install \
                         cgperfd beside perfctl"
                    ),
                )
            }),
    }
}

/// A child of our own cgroup, so that the program stays under the same limits.
struct ScratchCgroup(PathBuf);

impl Drop for ScratchCgroup {
    fn drop(&mut self) {
        // What the program left running goes back to where it would have been without us.
        for _ in 0..50 {
            let left = std::fs::read_to_string(self.0.join("cgroup.procs")).unwrap_or_default();
            left.lines()
                .for_each(|pid| drop(std::fs::write(self.0.with_file_name("cgroup.procs"), pid)));
            if std::fs::remove_dir(&self.0).is_ok() {
                return;
            }
            std::thread::sleep(Duration::from_millis(10));
        }
        tell(format_args!(
            "The cgroup {} is still in use; remove it with rmdir.",
            self.0.display()
        ));
    }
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
    let (mount, fleet) = (daemon.info().await?.cgroup_mount, Fleet::of(daemon));
    let path = format!("{}/cgperf-run-{}", plan.cgroup.trim_end_matches('/'), std::process::id());
    let no_cgroup = |error: io::Error| {
        Failure::new(
            Code::PermissionDenied,
            format!("cannot make the cgroup {path} for the program: {error}; use sudo"),
        )
    };
    let directory = PathBuf::from(format!("{mount}{path}"));
    let cgroup =
        std::fs::create_dir(&directory).map(|()| ScratchCgroup(directory)).map_err(no_cgroup)?;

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
    std::fs::write(cgroup.0.join("cgroup.procs"), pid.as_raw_nonzero().to_string())
        .map_err(no_cgroup)?;
    let spec = SessionSpec { cgroup: path.clone(), ..options.spec(&Target::default()) };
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
    fn no_process(error: io::Error) -> Self {
        Self::new(
            Code::ResourceExhausted,
            format!("cannot start or follow the program: {error}; check the limits on processes"),
        )
    }
}
