//! Asks a running JVM for its options, and for its perf map.

use std::ffi::OsStr;
use std::io::{Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use cgperf_process::{AddressSpace, Backing};
use cgperf_record::{Pid, Tid};
use cgperf_runtimes::{Runtime, hotspot};
use cgperf_symbols::{FileError, Shortfall, confined};
use rustix::fs::{AtFlags, Mode, OFlags};
use rustix::process::{PidfdFlags, Signal};

use super::jit::{Identity, JitFiles};
use super::open::Root;
use crate::io_pool::{self, Resource};
use crate::procfs::{self, StartTime};

const MAX_OPTIONS_BYTES: u64 = 1 << 20;
const MAP_INTERVAL: Duration = Duration::from_secs(30);
const PATIENCE: Duration = Duration::from_secs(10);

fn is_jvm(backing: &Backing) -> bool {
    Runtime::of_file(&backing.path()) == Some(Runtime::Jvm)
}

/// A file that the process named, in its own root.
fn read_options_file(tid: Tid, path: &[u8]) -> Option<Vec<u8>> {
    let base =
        confined::locate(procfs::path(tid, if path.starts_with(b"/") { "root" } else { "cwd" })?)
            .ok()?;
    let file = confined::open_in(base, OsStr::from_bytes(path)).ok()?;
    let mut bytes = Vec::new();
    file.take(MAX_OPTIONS_BYTES).read_to_end(&mut bytes).ok().map(|_| bytes)
}

/// False, which is HotSpot's default, for a process that is gone.
fn read_options(pid: Pid, library: &Backing) -> Result<bool, Shortfall> {
    let tid = Tid::leader_of(pid);
    let read = |file| match procfs::path(tid, file)
        .map(|path| std::fs::read(path).map_err(FileError::from))
    {
        Some(Ok(bytes)) => Ok(bytes),
        Some(Err(FileError::Passing)) => Err(Shortfall::Failing),
        Some(Err(FileError::Absent)) | None => Ok(Vec::new()),
    };
    let is_preserved =
        hotspot::preserves_frame_pointer(&read("cmdline")?, &read("environ")?, |path| {
            read_options_file(tid, path)
        });
    Ok(*library.keeps_frame_pointers.get_or_init(|| is_preserved))
}

/// Only a living process can tell them.
pub fn read_options_early(space: &AddressSpace, backing: &Arc<Backing>) {
    if is_jvm(backing) {
        let (pid, library) = (space.pid, backing.clone());
        let _ = io_pool::spawn(Resource::Process(pid), move || _ = read_options(pid, &library));
    }
}

/// `None` unless the process is a JVM.
pub fn keeps_frame_pointers(space: &AddressSpace) -> Result<Option<bool>, Shortfall> {
    let Some(library) = space.code_files().into_iter().find(|file| is_jvm(file)) else {
        return Ok(None);
    };
    if let Some(&known) = library.keeps_frame_pointers.get() {
        return Ok(Some(known));
    }
    let pid = space.pid;
    io_pool::call_once(Resource::Process(pid), space.id, move || read_options(pid, &library))?
        .map(Some)
}

/// Has it write its perf map, as `jcmd` would, unless it was asked lately. That can take seconds.
pub fn ask_for_map(files: Arc<JitFiles>) {
    let mut asked = files.asked.lock();
    // One that hangs is not joined by more.
    if asked
        .as_ref()
        .is_some_and(|(time, thread)| time.elapsed() < MAP_INTERVAL || !thread.is_finished())
    {
        return;
    }
    let (process, root) = (files.process, files.root.clone());
    let ask = move || _ = root.upgrade().and_then(|root| attach(process, &root));
    let thread = std::thread::Builder::new().name("cgperf-jvm".into()).spawn(ask);
    *asked = thread.ok().map(|thread| (Instant::now(), thread));
}

fn attach(process: Identity, root: &Root) -> Option<()> {
    let leader = Tid::leader_of(process.pid);
    let pid = rustix::process::Pid::from_raw(process.pid.0 as i32)?;
    let handle = rustix::process::pidfd_open(pid, PidfdFlags::empty()).ok()?;
    if StartTime::read(leader) != Some(process.started) {
        return None;
    }
    let connect = || {
        let socket = confined::locate_in(
            root,
            format!("/tmp/.java_pid{}", process.own_pid),
            OFlags::NOFOLLOW,
        )
        .ok()?;
        let stream = UnixStream::connect(confined::path_of(&socket)).ok()?;
        (rustix::net::sockopt::socket_peercred(&stream).ok()?.pid == pid).then_some(stream)
    };
    let mut stream = connect().or_else(|| {
        // The signal would end a JVM that does not catch it, as one started with -Xrs does not.
        if !procfs::status(leader)?.catches(Signal::QUIT) {
            return None;
        }
        let directory = confined::locate_in(root, "/tmp", OFlags::DIRECTORY).ok()?;
        let request = format!(".attach_pid{}", process.own_pid);
        let flags = OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        rustix::fs::openat(&directory, &request, flags, Mode::RUSR).ok()?;
        let attempts =
            rustix::process::pidfd_send_signal(&handle, Signal::QUIT).map_or(0, |()| 100);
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
