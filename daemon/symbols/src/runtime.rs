//! Runtimes that have frames of their own, and how to make them tell of those.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use cgperf_record::Hint;
use rustix::fs::{AtFlags, Mode, OFlags};
use rustix::process::{PidfdFlags, Signal};

use crate::{AddressSpace, JitCode, confined, procfs};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Runtime {
    Jvm,
    Node,
    DotNet,
}

impl Runtime {
    /// The native function in which Python's own frames are missing.
    pub const PYTHON_LOOP: &str = "_PyEval_EvalFrameDefault";

    /// The one that would have made code in this process.
    pub fn with_jit_in(space: &AddressSpace) -> Option<Self> {
        space.code_files().iter().find_map(|file| match file.path().rsplit('/').next()? {
            "libjvm.so" => Some(Self::Jvm),
            "libcoreclr.so" => Some(Self::DotNet),
            name => (["node", "nodejs"].contains(&name) || name.starts_with("libnode.so"))
                .then_some(Self::Node),
        })
    }

    /// How to make it name its code.
    pub fn hint(self) -> Hint {
        match self {
            Self::Jvm => Hint::JvmMap,
            Self::Node => Hint::NodeMap,
            Self::DotNet => Hint::DotNetMap,
        }
    }
}

/// Has a HotSpot JVM write its perf map, as `jcmd` would. It can take seconds.
pub fn ask_jvm_for_map(jit: &JitCode) -> Option<()> {
    const PATIENCE: Duration = Duration::from_secs(10);
    let pid = rustix::process::Pid::from_raw(jit.pid.0 as i32)?;
    let process =
        rustix::process::pidfd_open(pid, PidfdFlags::empty()).ok().filter(|_| jit.is_alive())?;
    let connect = || {
        let socket = confined::locate_in(
            &jit.root,
            format!("/tmp/.java_pid{}", jit.own_pid),
            OFlags::NOFOLLOW,
        )?;
        let stream = UnixStream::connect(confined::path_of(&socket)).ok()?;
        (rustix::net::sockopt::socket_peercred(&stream).ok()?.pid == pid).then_some(stream)
    };
    let mut stream = connect().or_else(|| {
        // The signal would end a JVM that does not catch it, as one started with -Xrs does not.
        let status = procfs::status(cgperf_record::Tid::leader_of(jit.pid))?;
        let directory = confined::locate_in(&jit.root, "/tmp", OFlags::DIRECTORY)
            .filter(|_| status.catches(Signal::QUIT))?;
        let request = format!(".attach_pid{}", jit.own_pid);
        rustix::fs::openat(
            &directory,
            &request,
            OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC,
            Mode::RUSR,
        )
        .ok()?;
        let attempts =
            rustix::process::pidfd_send_signal(&process, Signal::QUIT).map_or(0, |()| 100);
        let stream = (0..attempts).find_map(|_| {
            std::thread::sleep(PATIENCE / 100);
            connect()
        });
        rustix::fs::unlinkat(&directory, &request, AtFlags::empty()).ok().and(stream)
    })?;
    stream.set_read_timeout(Some(PATIENCE)).ok()?;
    stream.write_all(b"1\0jcmd\0Compiler.perfmap\0\0\0").ok()?;
    stream.take(4096).read_to_end(&mut Vec::new()).ok().map(drop)
}
