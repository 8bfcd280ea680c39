//! Programs that copy their own code into anonymous memory, to have it on huge pages.

use cgperf_record::{Address, FileOffset, Tid};

use super::Symbolizer;
use crate::{AddressSpace, Layer, Region, procfs};

const HUGE_PAGE_BYTES: u64 = 2 << 20;
const COMPARED_BYTES: u64 = 256;

impl Symbolizer {
    /// `copy` as a mapping of the file that `neighbour` maps, if that file's code would lie at `address`.
    fn as_code_of(&self, neighbour: &Region, copy: &Region, address: Address) -> Option<Region> {
        let (elf, offset) = (self.elf(&neighbour.backing)?, neighbour.offset_of(neighbour.start).0);
        // Segments can share a page of the file, so each that may be the neighbour's is tried.
        let mut holders = elf
            .segments
            .iter()
            .filter(|it| (it.file.start & !0xfff..it.file.end).contains(&offset));
        holders.find_map(|holder| {
            let neighbour_linked_at =
                holder.address.wrapping_add(offset).wrapping_sub(holder.file.start);
            let linked_at =
                address.0.wrapping_sub(neighbour.start.0).wrapping_add(neighbour_linked_at);
            let offset = elf
                .segments
                .iter()
                .filter(|it| it.executable)
                .find_map(|it| it.offset_of(linked_at))?;
            Some(copy.as_mapping_of(
                &neighbour.backing,
                FileOffset(offset.checked_sub(address.0 - copy.start.0)?),
            ))
        })
    }

    /// `None` where the process's memory cannot be read.
    fn has_same_bytes(
        &self,
        space: &AddressSpace,
        original: &Region,
        address: Address,
    ) -> Option<bool> {
        let is_live = self.settings.recorded.is_none() && !space.is_superseded();
        let start = Address(address.0 - address.0 % COMPARED_BYTES);
        let in_memory =
            is_live.then(|| procfs::read_memory(space.pid, start, COMPARED_BYTES as usize))??;
        let in_file = self
            .binary(&original.backing)?
            .source
            .read(original.offset_of(start).0, COMPARED_BYTES);
        Some(in_file == Some(in_memory))
    }

    fn find_original(
        &self,
        space: &AddressSpace,
        copy: &Region,
        address: Address,
    ) -> Option<Region> {
        let is_on_huge_pages = (copy.start.0 | copy.end.0).is_multiple_of(HUGE_PAGE_BYTES);
        let mut neighbours = space.files_touching(copy);
        // If all of the code was copied before we looked, only the file's data is left.
        if neighbours.is_empty() && is_on_huge_pages && self.settings.recorded.is_none() {
            let data = procfs::regions(space.pid, Tid::leader_of(space.pid), Layer::Data)?;
            let files = || data.iter().filter(|region| region.backing.is_file());
            neighbours.extend(files().rfind(|region| region.end <= copy.start).cloned());
            neighbours.extend(files().find(|region| region.start >= copy.end).cloned());
        }
        // A runtime's own code can lie where an unloaded library was, so the bytes decide.
        neighbours.iter().filter_map(|neighbour| self.as_code_of(neighbour, copy, address)).find(
            |original| self.has_same_bytes(space, original, address).unwrap_or(is_on_huge_pages),
        )
    }

    /// The region itself, unless it holds a copy of a file's code: then that file, as if mapped there.
    pub fn original_of(&self, space: &AddressSpace, region: Region, address: Address) -> Region {
        if !region.backing.may_hold_jit() {
            return region;
        }
        let original =
            region.backing.original.get_or_init(|| self.find_original(space, &region, address));
        match original {
            Some(original) => {
                region.as_mapping_of(&original.backing, original.offset_of(region.start))
            }
            None => region,
        }
    }
}
