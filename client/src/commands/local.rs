//! What a command needs in order to profile a program that it starts itself: a daemon, and a cgroup.

use std::io;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use tempfile::TempDir;
use tokio::process::{Child, Command};
use tonic::Code;

use crate::failure::Failure;
use crate::fleet::Daemon;
use crate::render::tell;

pub fn launcher() -> io::Result<Command> {
    let mut command = Command::new(std::env::current_exe()?);
    command.arg("internal-exec").kill_on_drop(true);
    Ok(command)
}

/// It keeps nothing, so being killed when this is dropped does it no harm.
pub struct PrivateDaemon {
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

pub async fn find_daemon(socket: &Path) -> Result<(Option<PrivateDaemon>, Daemon), Failure> {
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
pub struct ScratchCgroup {
    /// From the hierarchy's root.
    pub path: String,
    directory: PathBuf,
}

impl ScratchCgroup {
    /// `own` is the path of our cgroup, and `purpose` becomes part of the name.
    pub async fn create(daemon: &Daemon, own: &str, purpose: &str) -> Result<Self, Failure> {
        let path = format!("{}/cgperf-{purpose}-{}", own.trim_end_matches('/'), std::process::id());
        let directory = PathBuf::from(format!("{}{path}", daemon.info().await?.cgroup_mount));
        std::fs::create_dir(&directory).map_err(|error| no_cgroup(&path, &error))?;
        Ok(Self { path, directory })
    }

    pub fn admit(&self, pid: u32) -> Result<(), Failure> {
        std::fs::write(self.directory.join("cgroup.procs"), pid.to_string())
            .map_err(|error| no_cgroup(&self.path, &error))
    }
}

fn no_cgroup(path: &str, error: &io::Error) -> Failure {
    Failure::new(
        Code::PermissionDenied,
        format!("cannot make the cgroup {path} for the program: {error}; use sudo"),
    )
}

impl Drop for ScratchCgroup {
    fn drop(&mut self) {
        // What the program left running goes back to where it would have been without us.
        for _ in 0..50 {
            let left =
                std::fs::read_to_string(self.directory.join("cgroup.procs")).unwrap_or_default();
            left.lines().for_each(|pid| {
                drop(std::fs::write(self.directory.with_file_name("cgroup.procs"), pid))
            });
            if std::fs::remove_dir(&self.directory).is_ok() {
                return;
            }
            std::thread::sleep(Duration::from_millis(10));
        }
        tell(format_args!(
            "The cgroup {} is still in use; remove it with rmdir.",
            self.directory.display()
        ));
    }
}
