//! The Unix socket, which exists for as long as the daemon serves it.

use std::io;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};

use rustix::fs::Mode;

/// Removes the socket when dropped.
pub struct SocketFile(PathBuf);

impl Drop for SocketFile {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(&self.0);
    }
}

pub fn group_id(name: &str) -> Result<u32, String> {
    let named = || Some(nix::unistd::Group::from_name(name.trim()).ok()??.gid.as_raw());
    named()
        .or(name.trim().parse().ok())
        .ok_or_else(|| format!("there is no group `{name}`; create it, or name another"))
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
            "the socket {shown} is already in use; stop the daemon that serves it, or choose another path with --socket"
        )),
    }
}

/// This changes the umask for a moment, so no other thread may be making files.
pub fn bind(path: &Path, group: Option<&str>) -> Result<(UnixListener, SocketFile), String> {
    let group = group.map(group_id).transpose()?;
    make_way(path)?;
    let bind = || {
        path.parent().map_or(Ok(()), std::fs::create_dir_all)?;
        let umask = rustix::process::umask(Mode::from_raw_mode(0o177));
        let listener = UnixListener::bind(path);
        rustix::process::umask(umask);
        let (listener, file) = (listener?, SocketFile(path.to_owned()));
        std::os::unix::fs::chown(path, None, group)?;
        std::fs::set_permissions(path, PermissionsExt::from_mode(0o660))?;
        listener.set_nonblocking(true).map(|()| (listener, file))
    };
    bind().map_err(|error: io::Error| {
        format!(
            "cannot listen on {}: {error}; run as root, or choose another path with --socket",
            path.display()
        )
    })
}
