//! The bytes of the functions that a session has sampled.

use cgperf_kernel::cgroup::CgroupPath;
use cgperf_proto as api;
use cgperf_record::{BuildId, FileOffset};
use cgperf_symbols::{FunctionCode, PastCode};

use super::Context;
use super::symbols::PastSymbols;
use crate::auth::Caller;
use crate::error::{Cause, Error};
use crate::loader::PastLookup;

const MAX_OFFSETS: usize = 1 << 16;
/// A gRPC message may have 4 MiB.
const MAX_BYTES: usize = 3 << 20;

pub fn read_code(
    context: &Context<'_>,
    caller: &Caller,
    request: api::ReadCodeRequest,
) -> Result<api::ReadCodeResponse, Error> {
    // It reads whichever of the host's programs it is told of.
    caller.check_cgroup(&CgroupPath::root(), "")?;
    let api::ReadCodeRequest { name, cgroup, path, build_id, offsets } = request;
    let Some(id) = hex::decode(build_id.trim()).ok().filter(|id| !id.is_empty()) else {
        let message = format!(
            "{path} has no build id, by which to be sure of its file; link it with --build-id"
        );
        return Err(Cause::Invalid.at("build_id", message));
    };
    if offsets.len() > MAX_OFFSETS {
        return Err(Cause::Invalid.at("offsets", format!("give at most {MAX_OFFSETS} offsets")));
    }
    let env = &context.sessions.env;
    let recorded = context.sessions.find(&name).and_then(|it| it.recorded_files());
    let owner = cgperf_history::owner_of(&env.catalog.labels_of(&cgroup));
    let processes = PastSymbols::new(context).processes_of(&owner);
    let offsets = offsets.into_iter().map(FileOffset).collect();
    let wanted = PastCode {
        path: path.clone(),
        build_id: BuildId::new(&id),
        layout: None,
        offsets,
        lines: false,
    };
    let found = PastLookup::new(&env.loader).read_code(wanted, recorded, &processes);
    let found = found.map_err(|_| {
        Cause::Unavailable.at("path", format!("reading {path} has stalled; check its file system"))
    })?;
    let code = found.ok_or_else(|| {
        let message = format!(
            "there is no {path} for x86-64 or arm64 with the build id {build_id}, in its service or on the host; \
             put that build there, or for a recording under symbol_roots"
        );
        Cause::Precondition.at("path", message)
    })?;
    let mut room = MAX_BYTES;
    let describe = |FunctionCode { offset, address, bytes }| {
        room = room.checked_sub(bytes.len())?;
        Some(api::FunctionCode { offset: offset.0, address, code: bytes })
    };
    Ok(api::ReadCodeResponse {
        architecture: if code.is_arm { "aarch64" } else { "x86_64" }.into(),
        functions: code.functions.into_iter().map_while(describe).collect(),
    })
}
