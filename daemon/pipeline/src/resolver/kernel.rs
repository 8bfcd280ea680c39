//! Frames in the kernel, and in the code that it makes as it runs.

use std::sync::Arc;

use cgperf_profile::{Dso, Frame, FrameKind};
use cgperf_record::{Address, Timestamp};
use cgperf_symbols::{Call, CodeName};

use super::code::Code;
use super::{Resolver, is_kernel};

const BPF: &str = "[bpf]";

/// An address outside the kernel's text has no offset.
fn is_in_text(frame: &Frame) -> bool {
    *frame.dso.path == *"[kernel]" && frame.offset != 0 && !is_kernel(Address(frame.offset))
}

impl Resolver {
    fn named_by_kallsyms(&self, address: Address) -> Arc<Frame> {
        let answer = self.lookup.kernel_name(address);
        let mut name = CodeName { hint: answer.late_hint(), ..answer.value };
        if !self.processes.is_live() && name.dso == BPF {
            // Another program may have had the address when the recording was made.
            return Arc::new(Frame::new(Dso::named(BPF), 0, Some(BPF.into()), FrameKind::Kernel));
        }
        // Anyone may see a frame, so none may tell where this kernel lies.
        if self.processes.is_live() && is_kernel(Address(name.offset)) {
            name.offset = 0;
            name.calls.resize_with(1, Call::default);
            name.calls[0].function.get_or_insert_with(|| name.dso.clone());
        }
        Code::new(name, FrameKind::Kernel).outermost().clone()
    }

    /// Such code comes and goes, so its frames are not remembered.
    fn generated_frame(&self, address: Address, time: Timestamp) -> Option<Arc<Frame>> {
        let table = self.processes.table();
        let function = table.kernel_code.find(address, time)?;
        let offset = address.0 - function.addresses.start;
        Some(Arc::new(Frame::new(
            Dso::named(BPF),
            offset,
            Some(function.name.clone()),
            FrameKind::Kernel,
        )))
    }

    /// kallsyms may have had other code at the address than a record tells of.
    fn unless_generated(&self, frame: Arc<Frame>, address: Address, time: Timestamp) -> Arc<Frame> {
        if is_in_text(&frame) {
            frame
        } else {
            self.generated_frame(address, time).unwrap_or(frame)
        }
    }

    pub(super) fn known_kernel_frame(
        &self,
        address: Address,
        time: Timestamp,
    ) -> Option<Arc<Frame>> {
        Some(self.unless_generated(self.in_kernel.get(&address)?.clone(), address, time))
    }

    pub(super) fn kernel_frame(&mut self, address: Address, time: Timestamp) -> Arc<Frame> {
        self.known_kernel_frame(address, time).unwrap_or_else(|| {
            let frame = self.named_by_kallsyms(address);
            // One with a hint is to be asked for again.
            if frame.hint.is_none() {
                self.in_kernel.insert(address, frame.clone());
            }
            self.unless_generated(frame, address, time)
        })
    }
}
