//! Programs that copy their own code into anonymous memory, to have it on huge pages.

use std::sync::Arc;

use cgperf_process::{AddressSpace, Layer, Region};
use cgperf_record::{Address, FileOffset, Tid};
use cgperf_symbols::{Answer, Segment, Shortfall};

use super::Lookup;
use crate::io_pool::{self, Resource};
use crate::procfs;

const HUGE_PAGE_BYTES: u64 = 2 << 20;
const COMPARED_BYTES: u64 = 256;

/// It is an error only if asking again later may give more.
fn unless_late<T>(answer: Answer<Option<T>>) -> Result<Option<T>, Shortfall> {
    match answer.shortfall {
        None | Some(Shortfall::Gone | Shortfall::Downloading) => Ok(answer.value),
        Some(late) => Err(late),
    }
}

/// `copy` as a mapping of the file that `neighbour` maps, if that file's code would lie at `address`.
fn as_code_of(
    neighbour: &Region,
    segments: &[Segment],
    copy: &Region,
    address: Address,
) -> Option<Region> {
    let offset = neighbour.offset_of(neighbour.start).0;
    // Segments can share a page of the file, so each that may be the neighbour's is tried.
    for holder in
        segments.iter().filter(|it| (it.file.start & !0xfff..it.file.end).contains(&offset))
    {
        let neighbour_linked_at =
            holder.address.wrapping_add(offset).wrapping_sub(holder.file.start);
        let linked_at = address.0.wrapping_sub(neighbour.start.0).wrapping_add(neighbour_linked_at);
        let in_file =
            segments.iter().filter(|it| it.executable).find_map(|it| it.offset_of(linked_at));
        if let Some(start) = in_file.and_then(|offset| offset.checked_sub(address.0 - copy.start.0))
        {
            return Some(copy.as_mapping_of(&neighbour.backing, FileOffset(start)));
        }
    }
    None
}

impl Lookup {
    /// `None` where the process's memory cannot be read.
    fn has_same_bytes(
        &self,
        space: &Arc<AddressSpace>,
        original: &Region,
        address: Address,
    ) -> Result<Option<bool>, Shortfall> {
        if self.recorded.is_some() || space.is_superseded() {
            return Ok(None);
        }
        let (pid, start) = (space.pid, Address(address.0 - address.0 % COMPARED_BYTES));
        let read = move || procfs::read_memory(pid, start, COMPARED_BYTES as usize);
        let Some(in_memory) = io_pool::call_once(Resource::Process(pid), start, read)? else {
            return Ok(None);
        };
        let offset = original.offset_of(start).0;
        let range = offset..offset.saturating_add(COMPARED_BYTES);
        let in_file =
            unless_late(self.with_tables(space, &original.backing, |tables| tables.read(range)))?;
        Ok(Some(in_file == Some(in_memory)))
    }

    fn find_original(
        &self,
        space: &Arc<AddressSpace>,
        copy: &Region,
        address: Address,
    ) -> Result<Option<Region>, Shortfall> {
        let is_on_huge_pages = (copy.start.0 | copy.end.0).is_multiple_of(HUGE_PAGE_BYTES);
        let mut neighbours = space.files_touching(copy);
        // If all of the code was copied before we looked, only the file's data is left.
        if neighbours.is_empty() && is_on_huge_pages && self.recorded.is_none() {
            let data = match procfs::maps(space.pid, Tid::leader_of(space.pid)) {
                Err(Shortfall::Gone) => return Ok(None),
                maps => maps?.regions(Layer::Data),
            };
            let files = || data.iter().filter(|region| region.backing.is_file());
            neighbours.extend(files().rfind(|region| region.end <= copy.start).cloned());
            neighbours.extend(files().find(|region| region.start >= copy.end).cloned());
        }
        for neighbour in neighbours {
            let segments = unless_late(
                self.with_tables(space, &neighbour.backing, |tables| Some(tables.segments())),
            )?;
            // A runtime's own code can lie where an unloaded library was, so the bytes decide.
            if let Some(original) =
                as_code_of(&neighbour, &segments.unwrap_or_default(), copy, address)
                && self.has_same_bytes(space, &original, address)?.unwrap_or(is_on_huge_pages)
            {
                return Ok(Some(original));
            }
        }
        Ok(None)
    }

    pub(super) fn as_original(
        &self,
        space: &Arc<AddressSpace>,
        region: Region,
        address: Address,
    ) -> Region {
        let known = &region.backing.original;
        if region.backing.may_hold_jit()
            && known.get().is_none()
            && let Ok(original) = self.find_original(space, &region, address)
        {
            let _ = known.set(original);
        }
        match known.get() {
            Some(Some(original)) => {
                region.as_mapping_of(&original.backing, original.offset_of(region.start))
            }
            _ => region,
        }
    }
}
