//! Frames whose file could not be had in time. Each is marked, and named once the file comes.

use std::collections::BTreeSet;
use std::sync::Arc;

use cgperf_process::{AddressSpace, Layer, Region, SpaceId};
use cgperf_profile::{Frame, FrameKind, Text};
use cgperf_record::{Address, FileOffset, Hint, Tid, Timestamp};
use cgperf_symbols::{CodeName, Shortfall};
use hashbrown::HashMap;

use super::code::Code;
use super::{Image, Rename, Resolver, jit};

/// Beyond this many, a frame keeps its mark and its offset.
const MAX_LATE_FRAMES: usize = 1 << 15;

/// In one go. The other files have their turn in later rounds.
const MAX_FAILED_TRIES: usize = 64;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct LateKey {
    space: SpaceId,
    /// The address of the mapping's backing, or 0 where the list of mappings is what is late.
    backing: usize,
}

struct LateCode {
    code: Arc<Code>,
    /// When it was sampled.
    time: Timestamp,
}

struct LateFile {
    /// Its frames carry this.
    number: u32,
    hint: Hint,
    path: Text,
    space: Arc<AddressSpace>,
    tid: Tid,
    /// `None` where the list of mappings is what is late.
    region: Option<Region>,
    code: HashMap<Address, LateCode>,
    /// The round in which it was last tried.
    tried_in: u64,
}

#[derive(Default)]
pub struct LateFiles {
    files: HashMap<LateKey, LateFile>,
    numbered: u32,
    pub frames: usize,
}

impl LateFiles {
    fn file(
        &mut self,
        image: &Image,
        region: Option<&Region>,
        path: &Text,
        hint: Hint,
    ) -> &mut LateFile {
        let backing = region.map_or(0, |region| Arc::as_ptr(&region.backing).addr());
        self.files.entry(LateKey { space: image.space.id, backing }).or_insert_with(|| {
            self.numbered = self.numbered.checked_add(1).unwrap_or(1);
            LateFile {
                number: self.numbered,
                hint,
                path: path.clone(),
                space: image.space.clone(),
                tid: image.tid,
                region: region.cloned(),
                code: HashMap::new(),
                tried_in: 0,
            }
        })
    }

    fn mark(
        &mut self,
        image: &Image,
        region: Option<&Region>,
        address: Address,
        late: LateCode,
        hint: Hint,
    ) -> Arc<Code> {
        if self.frames >= MAX_LATE_FRAMES {
            return Arc::new(late.code.with_each_frame(|frame| frame.with_hint(Some(hint))));
        }
        let file = self.file(image, region, &late.code.outermost().dso.path, hint);
        if let Some(known) = file.code.get(&address) {
            return known.code.clone();
        }
        let code =
            Arc::new(late.code.with_each_frame(|frame| frame.with_late_name(hint, file.number)));
        file.code.insert(address, LateCode { code: code.clone(), time: late.time });
        self.frames += 1;
        code
    }

    /// `so_far` is what is known of the address without what is late.
    pub(super) fn in_file(
        &mut self,
        image: &Image,
        region: &Region,
        address: Address,
        time: Timestamp,
        so_far: &Arc<Code>,
        hint: Hint,
    ) -> Arc<Code> {
        self.mark(image, Some(region), address, LateCode { code: so_far.clone(), time }, hint)
    }

    pub(super) fn without_maps(
        &mut self,
        image: &Image,
        address: Address,
        time: Timestamp,
        hint: Hint,
    ) -> Arc<Code> {
        let name =
            CodeName::by_offset(&format!("/proc/{}/maps", image.space.pid), FileOffset(address.0));
        let code = Arc::new(Code::new(name, FrameKind::Native));
        self.mark(image, None, address, LateCode { code, time }, hint)
    }
}

impl Resolver {
    /// Each file whose names are late now, with the reason.
    pub fn late_files(&self) -> BTreeSet<(Hint, Text)> {
        self.late_files.files.values().map(|file| (file.hint, file.path.clone())).collect()
    }

    /// The frames at an address, or why they are still late.
    fn try_again(
        &mut self,
        file: &LateFile,
        address: Address,
        time: Timestamp,
    ) -> Result<Box<[Arc<Frame>]>, Hint> {
        let region = match &file.region {
            Some(region) => Some(region.clone()),
            None => {
                if let Some(hint) =
                    self.processes.meet(&file.space, file.tid).err().and_then(Shortfall::hint)
                {
                    return Err(hint);
                }
                file.space.find(Layer::Code, address, time)
            }
        };
        let Some(region) = region else { return Ok([self.unknown.clone()].into()) };
        if self.holds_jit(&file.space, &region) {
            return Ok(jit::unnamed_code(file.space.pid, address, None).frames);
        }
        let answer = self.code_in_file(&file.space, &region, address);
        answer.late_hint().map_or_else(|| Ok(answer.value.frames.clone()), Err)
    }

    /// Stops at the first address that is still late, since the others will be too.
    fn name_file(&mut self, file: &mut LateFile, rename: Rename<'_>) {
        while let Some((&address, late)) = file.code.iter().next() {
            match self.try_again(file, address, late.time) {
                Err(hint) => {
                    file.hint = hint;
                    return;
                }
                Ok(named) => {
                    let Some((outermost, inlined)) = late.code.frames.split_last() else { return };
                    inlined.iter().for_each(|frame| rename(frame, &[]));
                    rename(outermost, &named);
                }
            }
            file.code.remove(&address);
            self.late_files.frames -= 1;
        }
    }

    pub(super) fn name_late_files(&mut self, rename: Rename<'_>) {
        let mut files = std::mem::take(&mut self.late_files.files);
        let before = self.late_files.frames;
        let mut in_turn: Vec<_> = files.values_mut().collect();
        in_turn.sort_by_key(|file| file.tried_in);
        let mut failed_tries = 0;
        for file in in_turn {
            file.tried_in = self.round;
            self.name_file(file, rename);
            failed_tries += usize::from(!file.code.is_empty());
            if failed_tries == MAX_FAILED_TRIES {
                break;
            }
        }
        files.retain(|_, file| !file.code.is_empty());
        self.late_files.files = files;
        if self.late_files.frames < before {
            self.uncache_late_frames();
        }
    }

    /// For sums that have forgotten their rows.
    pub fn forget_late_frames(&mut self) {
        if self.late_files.frames > 0 {
            self.late_files =
                LateFiles { numbered: self.late_files.numbered, ..LateFiles::default() };
            self.uncache_late_frames();
        }
    }

    /// Those that are still late are found again.
    fn uncache_late_frames(&mut self) {
        for image in self.images.values_mut() {
            image.code.retain(|_, code| !code.outermost().hint.is_some_and(Hint::is_late));
        }
    }
}
