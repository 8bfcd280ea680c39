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
        let upload = Upload { file, written: modified, filter };
        sessions.import(&caller, &name, upload, || client.is_closed())
    })
    .await?)
}

pub async fn export(
    session: Arc<Session>,
) -> Result<ReceiverStream<Result<api::ExportRecordingResponse, Status>>, Status> {
    let reading = session.admit_reader()?;
    let own = session.clone();
    let (kept, status) = blocking(move || own.kept(&|| true)).await?;
    let (parts, queued) = mpsc::channel(2);
    let runtime = tokio::runtime::Handle::current();
    let send_all = move || {
        let _reading = reading;
        let send = |data: &[u8]| {
            let part = Ok(api::ExportRecordingResponse { data: data.to_vec() });
            runtime.block_on(async {
                tokio::select! {
                    sent = parts.send(part) => sent.map_err(|_| Error::left_behind()),
                    () = session.outstayed() => Err(Error::left_behind()),
                }
            })
        };
        let accounting = status.accounting.unwrap_or_default();
        let lost = accounting.lost.saturating_add(accounting.spool_dropped);
        let outcome = kept.as_file(lost).try_for_each(|bytes| {
            bytes.map_err(|error| unreadable_spool(&error))?.chunks(PART_BYTES).try_for_each(send)
        });
        drop((kept, session));
        if let Err(error) = outcome {
            let _ = parts.blocking_send(Err(error.into()));
        }
    };
    std::thread::Builder::new()
        .name("cgperf-export".into())
        .spawn(send_all)
        .map_err(Error::out_of_resources)?;
    Ok(ReceiverStream::new(queued))
}
