//! Uploads and downloads of perf.data files.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use bytesize::ByteSize;
use cgperf_proto as api;
use tokio::sync::{mpsc, oneshot};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Status, Streaming};

use crate::auth::Caller;
use crate::error::{Cause, Error, blocking};
use crate::plan::parse_filter;
use crate::session::{Session, Upload};
use crate::sessions::Sessions;
use crate::sinks::recording::unreadable_spool;

const PART_BYTES: usize = 1 << 20;
const LONGEST_WRITE: Duration = Duration::from_secs(30);

pub async fn import(
    sessions: Arc<Sessions>,
    caller: Caller,
    mut parts: Streaming<api::ImportRecordingRequest>,
) -> Result<api::Session, Status> {
    let api::ImportRecordingRequest { name, filter, size, data, modified_unix_ns } =
        parts.message().await?.unwrap_or_default();
    let limit: ByteSize = sessions.config().limits.upload;
    let check_size = |bytes: u64| {
        let message = || {
            format!(
                "the file is larger than limits.upload, which is {limit}; raise the limit, or \
                 record less"
            )
        };
        (bytes <= limit.0).then_some(()).ok_or_else(|| Cause::Limit.at("data", message()))
    };
    check_size(size.unwrap_or(0))?;
    parse_filter(&filter, "filter")?;
    let (name, disk) = (sessions.free_name(&name)?, sessions.env.disk.clone());
    let file = blocking(move || disk.create()).await?;
    let (mut next, mut written) = (Some(data), 0);
    while let Some(data) = next {
        let offset = written;
        written += data.len() as u64;
        check_size(written)?;
        let (disk, write) =
            (sessions.env.disk.clone(), sessions.env.disk.write(&file, offset, data));
        let written =
            blocking(move || write.wait(LONGEST_WRITE).map_err(|error| disk.error(&error)));
        let (written, part) = tokio::join!(written, parts.message());
        written?;
        next = part?.map(|part| part.data);
    }
    let modified = modified_unix_ns.map(|ns| SystemTime::UNIX_EPOCH + Duration::from_nanos(ns));
    let (client, _waiting) = oneshot::channel::<()>();
    Ok(blocking(move || {
        let upload = Upload { file: &file, written: modified, filter: &filter };
        sessions.import(&caller, &name, &upload, || client.is_closed())
    })
    .await?)
}

pub async fn export(
    session: Arc<Session>,
) -> Result<ReceiverStream<Result<api::ExportRecordingResponse, Status>>, Status> {
    let reading = session.admit_reader()?;
    let (kept, status) = blocking(move || session.kept()).await?;
    let (parts, queued) = mpsc::channel(2);
    let send_all = move || {
        let (_reading, accounting) = (reading, status.accounting.unwrap_or_default());
        let send = |part: Result<&[u8], Error>| {
            let part = part.map(|data| api::ExportRecordingResponse { data: data.to_vec() });
            parts.blocking_send(part.map_err(Status::from)).ok()
        };
        kept.as_file(accounting.lost.saturating_add(accounting.spool_dropped)).try_for_each(
            |bytes| match bytes {
                Ok(bytes) => bytes.chunks(PART_BYTES).try_for_each(|part| send(Ok(part))),
                Err(error) => send(Err(unreadable_spool(&error))).and(None),
            },
        )
    };
    std::thread::Builder::new()
        .name("cgperf-export".into())
        .spawn(send_all)
        .map_err(Error::out_of_resources)?;
    Ok(ReceiverStream::new(queued))
}
