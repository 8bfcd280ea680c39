//! The Unix socket, which exists for as long as the daemon serves it.

use std::io;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};

use rustix::fs::Mode;

use crate::auth::group_id;
use crate::config::Config;

/// Removes the socket when dropped.
pub struct SocketFile(PathBuf);

impl Drop for SocketFile {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(&self.0);
    }
}

/// Sets who may open it.
pub fn admit(config: &Config) -> io::Result<()> {
    let group = config
        .listeners
        .socket_group
        .as_deref()
        .map(group_id)
        .transpose()
        .map_err(io::Error::other)?;
    std::os::unix::fs::chown(&config.listeners.socket, None, group)?;
    std::fs::set_permissions(
        &config.listeners.socket,
        PermissionsExt::from_mode(if config.grants_local_users() { 0o666 } else { 0o660 }),
    )
}

/// Clears away a socket that a killed daemon left, and nothing else.
fn make_way(path: &Path) -> Result<(), String> {
    let Ok(found) = path.symlink_metadata() else { return Ok(()) };
    let shown = path.display();
    if !found.file_type().is_socket() {
        return Err(format!(
            "{shown} exists and is not a socket; move it, or choose another path with --socket"
        ));
    }
    match UnixStream::connect(path) {
        Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => {
            std::fs::remove_file(path).map_err(|error| {
                format!("cannot remove the stale socket {shown}: {error}; remove it by hand")
            })
        }
        _ => Err(format!(
            "the socket {shown} is already in use; stop the daemon that serves it, or choose \
             another path with --socket"
        )),
    }
}

/// This changes the umask for a moment, so no other thread may be making files.
pub fn bind(config: &Config) -> Result<(UnixListener, SocketFile), String> {
    let path = &config.listeners.socket;
    make_way(path)?;
    let bind = || {
        path.parent().map_or(Ok(()), std::fs::create_dir_all)?;
        let umask = rustix::process::umask(Mode::from_raw_mode(0o177));
        let listener = UnixListener::bind(path);
        rustix::process::umask(umask);
        let (listener, file) = (listener?, SocketFile(path.to_owned()));
        admit(config)?;
        listener.set_nonblocking(true).map(|()| (listener, file))
    };
    bind().map_err(|error: io::Error| {
        format!(
            "cannot listen on {}: {error}; run as root, or choose another path with --socket",
            path.display()
        )
    })
}
