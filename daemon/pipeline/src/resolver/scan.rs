//! Gives a companion that was made from /proc the frame pointer that it lacks.

use std::sync::Arc;

use cgperf_profile::{Frame, Stack};
use cgperf_record::companion::{self, Companion, HAS_SCANNED_FRAME, LACKS_REGISTERS};
use cgperf_record::{Address, Hint};
use cgperf_unwind::{Calls, Steps, UserStack, scan_for_frame_pointer};

use super::views::LearningView;
use super::{ImageId, Resolver};
use crate::gather::{Batch, TimedSample};

impl LearningView<'_> {
    fn function_at(&mut self, address: Address) -> Option<Arc<Frame>> {
        self.resolver.with_code(self.image, address, self.time, |code| code.outermost().clone())
    }
}

impl Calls for LearningView<'_> {
    fn may_lead_to(&mut self, return_address: Address, code: Address) -> bool {
        let Some(callee) = self.callee(return_address) else { return true };
        let Some((called, own)) = self.function_at(callee).zip(self.function_at(code)) else {
            return false;
        };
        // A compiler moves a function's cold part apart, and a stub jumps to another file.
        let stem = |frame: &Frame| frame.name.trim_end_matches(".cold").to_owned();
        stem(&called) == stem(&own) || called.name.ends_with("@plt") && called.dso != own.dso
    }

    fn is_made_at_run_time(&mut self, code: Address) -> bool {
        self.resolver.is_jit(self.image, code, self.time)
    }
}

impl Resolver {
    pub(crate) fn complete_registers(
        &mut self,
        batch: &mut Batch,
        timed: &TimedSample,
        image: ImageId,
    ) -> Option<()> {
        let (cpu, time) = (self.architecture?, timed.time);
        let copied = batch.companion_of(timed).filter(|it| it.flags & LACKS_REGISTERS != 0)?;
        let stack = UserStack::of_companion(cpu, &copied)?;
        let found =
            scan_for_frame_pointer(&stack, &mut LearningView { resolver: self, image, time })?;
        let bytes = &mut batch.bytes[timed.companion.start as usize..];
        companion::set_scanned_frame(bytes, cpu.saved_frame_pointer(), found);
        Some(())
    }

    /// Its root gets a hint if it rests on a scan, unless that has one already.
    pub(crate) fn mark_if_scanned(stack: Stack, companion: Option<&Companion<'_>>) -> Stack {
        let is_scanned = companion.is_some_and(|it| it.flags & HAS_SCANNED_FRAME != 0);
        match stack.frames().split_last().filter(|(root, _)| is_scanned && root.hint.is_none()) {
            Some((root, inner)) => {
                let root = Arc::new(Frame::clone(root).with_hint(Some(Hint::ScannedStack)));
                Stack::new(&[inner, &[root]].concat())
            }
            None => stack,
        }
    }
}
