//! Uploads a perf.data file.

use std::fs::File;
use std::io::{self, IsTerminal, Read};
use std::os::fd::AsFd;
use std::path::Path;

use cgperf_proto as api;
use tokio::sync::{mpsc, oneshot};
use tokio_stream::wrappers::ReceiverStream;
use tonic::Code;

use super::owned::Progress;
use crate::failure::Failure;
use crate::fleet::Daemon;
use crate::render::session::footnotes;
use crate::render::{print, print_json, tell};

/// Small enough that both ends reuse their buffers, where larger ones would be faulted in afresh.
const PART_BYTES: u64 = 120 << 10;

pub async fn import(
    daemon: &Daemon,
    path: &Path,
    name: String,
    filter: String,
    json: bool,
) -> Result<(), Failure> {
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
    drop(progress);
    if json {
        return Ok(print_json(&session)?);
    }
    tell(footnotes(&session).join("\n"));
    Ok(print(&session.name)?)
}
