//! The step between `run` and the programs that it starts.

use std::ffi::{CString, OsStr};
use std::io;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use nix::unistd::{Gid, Uid, User};
use rustix::fs::Access;
use rustix::process::{self, Signal};

use crate::arguments::Launch;
use crate::render::tell;

pub struct SudoUser {
    pub uid: u32,
    pub gid: u32,
}

/// Who invoked sudo, if that is how we came to be root.
pub fn sudo_user() -> Option<SudoUser> {
    let id = |name| std::env::var(name).ok()?.parse().ok();
    process::geteuid()
        .is_root()
        .then(|| Some(SudoUser { uid: id("SUDO_UID")?, gid: id("SUDO_GID")? }))?
}

fn become_user(SudoUser { uid, gid }: &SudoUser, command: &mut Command) -> io::Result<()> {
    let (uid, gid) = (Uid::from_raw(*uid), Gid::from_raw(*gid));
    match User::from_uid(uid).ok().flatten() {
        Some(user) => {
            nix::unistd::initgroups(&CString::new(user.name.as_str())?, gid)?;
            command.env("HOME", user.dir).env("USER", &user.name).env("LOGNAME", &user.name);
        }
        None => nix::unistd::setgroups(&[gid])?,
    }
    nix::unistd::setgid(gid)?;
    Ok(nix::unistd::setuid(uid)?)
}

/// Found out before the session starts, so that a typo does not end in an empty report.
fn check_runnable(program: &OsStr) -> io::Result<()> {
    let runnable =
        |path: PathBuf| rustix::fs::access(path, Access::EXEC_OK).map_err(io::Error::from);
    match std::env::var_os("PATH").filter(|_| !program.as_encoded_bytes().contains(&b'/')) {
        Some(path) => std::env::split_paths(&path)
            .find_map(|directory| runnable(directory.join(program)).ok())
            .ok_or(io::ErrorKind::NotFound.into()),
        None => runnable(program.into()),
    }
}

/// Returns only if the program could not be started, with a shell's status for that.
pub fn exec(launch: &Launch) -> ExitCode {
    let mut command = Command::new(&launch.command[0]);
    command.args(&launch.command[1..]);
    let prepare = |command: &mut Command| {
        if launch.tethered {
            return Ok(process::set_parent_process_death_signal(Some(Signal::TERM))?);
        }
        sudo_user().iter().try_for_each(|user| become_user(user, command))?;
        check_runnable(&launch.command[0])?;
        Ok::<_, io::Error>(process::kill_process(process::getpid(), Signal::STOP)?)
    };
    let error = prepare(&mut command).err().unwrap_or_else(|| command.exec());
    let is_missing = error.kind() == io::ErrorKind::NotFound;
    let (why, remedy) = if is_missing {
        ("there is no such program".into(), "give its full path")
    } else {
        (error.to_string(), "check that you may execute it")
    };
    tell(format_args!(
        "perfctl: cannot run {}: {why}; {remedy}",
        Path::new(&launch.command[0]).display()
    ));
    ExitCode::from(if is_missing { 127 } else { 126 })
}
