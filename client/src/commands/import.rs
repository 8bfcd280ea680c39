//! Uploads a perf.data file.

use std::fs::File;
use std::io::{self, IsTerminal, Read};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use cgperf_proto as api;
use tokio::sync::{mpsc, oneshot};
use tokio_stream::wrappers::ReceiverStream;
use tonic::Code;

use super::local::find_daemon;
use super::owned::{self, Interrupts, Progress};
use crate::arguments::Connection;
use crate::failure::Failure;
use crate::fleet::{Daemon, Fleet};
use crate::render::session::footnotes;
use crate::render::{print, print_json, tell};

/// Small enough that both ends reuse their buffers, where larger ones would be faulted in afresh.
const PART_BYTES: u64 = 120 << 10;

pub async fn upload(
    daemon: &Daemon,
    path: &Path,
    name: String,
    filter: String,
) -> Result<api::Session, Failure> {
    let unreadable = |error: io::Error| {
        Failure::new(
            Code::InvalidArgument,
            format!(
                "cannot read {}: {error}; give a perf.data file, or - for standard input",
                path.display()
            ),
        )
    };
    let file = if path == Path::new("-") {
        io::stdin().as_fd().try_clone_to_owned().map(File::from)
    } else {
        File::open(path)
    }
    .map_err(unreadable)?;
    if file.is_terminal() {
        return Err(Failure::usage(
            "standard input is a terminal; pipe a recording in, or name its file",
        ));
    }
    let metadata = file.metadata().ok().filter(std::fs::Metadata::is_file);
    let size = metadata.as_ref().map(std::fs::Metadata::len);
    let modified =
        metadata.and_then(|it| it.modified().ok()?.duration_since(std::time::UNIX_EPOCH).ok());
    let modified_unix_ns = modified.map(|time| time.as_nanos() as u64);
    let progress = Progress::new(
        if size.is_some() {
            "{spinner} {msg} {bar:30} {bytes} of {total_bytes}"
        } else {
            "{spinner} {msg} {bytes}"
        },
        size,
    );
    let ((parts, queued), (failed, failure), bar) =
        (mpsc::channel(2), oneshot::channel(), progress.0.clone().with_message("uploading"));
    // If the parts merely ended on an error, the daemon would take the file for a truncated one.
    std::thread::spawn(move || {
        let mut part =
            api::ImportRecordingRequest { name, filter, size, modified_unix_ns, data: Vec::new() };
        while parts.blocking_send(std::mem::take(&mut part)).is_ok() {
            part.data.reserve_exact(PART_BYTES as usize);
            match (&file).take(PART_BYTES).read_to_end(&mut part.data) {
                Ok(0) => return bar.set_message("decoding"),
                Ok(bytes) => bar.inc(bytes as u64),
                Err(error) => return drop(failed.send((error, parts))),
            }
        }
    });
    let mut rpc = daemon.rpc();
    let session = tokio::select! {
        reply = rpc.import_recording(ReceiverStream::new(queued)) => reply?.into_inner().session.unwrap_or_default(),
        Ok((error, unfinished)) = failure => {
            std::mem::forget(unfinished);
            return Err(unreadable(error));
        }
    };
    Ok(session)
}

pub fn tell_of(session: &api::Session, json: bool) -> io::Result<()> {
    if json {
        return print_json(session);
    }
    tell(footnotes(session).join("\n"));
    print(&session.name)
}

/// Reads the subject from a daemon, or from a file that is a session for that long.
pub async fn with_subject(
    connection: &Connection,
    subject: api::QueryRequest,
    file: Option<PathBuf>,
    json: bool,
    read: impl AsyncFnOnce(&Fleet, api::QueryRequest) -> Result<(), Failure>,
) -> Result<ExitCode, Failure> {
    let socket = super::local_socket(connection, "").ok().filter(|_| file.is_some());
    let (_private, fleet) = match socket {
        Some(socket) => find_daemon(&socket).await.map(|(private, it)| (private, Fleet::of(it)))?,
        None => (None, Fleet::connect(connection, json).await?),
    };
    let Some(file) = file else {
        return read(&fleet, subject).await.map(|()| super::status_of(&fleet));
    };
    let name = upload(&fleet.single("a file")?, &file, String::new(), subject.filter).await?.name;
    let subject = api::QueryRequest {
        name: name.clone(),
        target: String::new(),
        filter: String::new(),
        ..subject
    };
    let mut interrupts = Interrupts::catch()?;
    let outcome = tokio::select! {
        outcome = read(&fleet, subject) => outcome.map(|()| ExitCode::SUCCESS),
        signal = interrupts.next() => Ok(ExitCode::from(128 + signal.as_raw() as u8)),
    };
    owned::remove_after(&fleet, &name, outcome).await
}
