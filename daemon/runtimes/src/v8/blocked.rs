//! Takes the frames of JavaScript from the stack of a thread that is off the CPU.

use cgperf_record::Address;
use cgperf_record::companion::{CapturedFrame, stamp};

use super::Probe;
use crate::BlockedThread;
use crate::memory::Reader;

/// In bytes below a frame pointer.
const CONTEXT: u64 = 8;
const FUNCTION: u64 = 16;
const BYTECODE: u64 = 32;
const BYTECODE_OFFSET: u64 = 40;
/// What a chain must have to be taken for the thread's own, and not for some words that look like one.
const LEAST_LINKS: usize = 3;

fn untagged(word: u64) -> Option<u64> {
    (word & 7 == 1).then(|| word - 1)
}

/// The frame pointers from `first` outwards.
fn chain_from(thread: &BlockedThread<'_>, first: u64) -> impl Iterator<Item = u64> {
    std::iter::successors(Some(first), |&frame| {
        let caller = thread.stack_word(frame).filter(|&it| it > frame && it.is_multiple_of(8))?;
        let returns_to = thread.stack_word(frame + 8)?;
        let is_code = returns_to >= 1 << 16 && thread.stack_word(returns_to).is_none();
        thread.stack_word(caller).filter(|_| is_code).map(|_| caller)
    })
}

impl Probe {
    /// `resumes_at` is where the frame's code goes on. `None` for a frame that is not JavaScript's.
    fn frame_at(
        &self,
        thread: &BlockedThread<'_>,
        frame: u64,
        resumes_at: u64,
        reader: &Reader<'_>,
    ) -> Option<CapturedFrame> {
        let below = |bytes| thread.stack_word(frame.checked_sub(bytes)?);
        // Other frames of V8's have a number in place of a context.
        untagged(below(CONTEXT)?)?;
        let shared = reader.word(untagged(below(FUNCTION)?)?, self.shared.into())?;
        let object = reader.bytes(untagged(shared)?, usize::from(self.stamp[1]) + 4)?;
        let script_id = match self.script {
            0 => 0,
            member => {
                let script = object.word(member.into())?;
                reader.word(script, Self::SCRIPT_ID - 1).unwrap_or(0)
            }
        };
        let [first, second] = self.stamp.map(|member| object.u32(member.into()).map(u64::from));
        // An interpreted frame has its bytecode, and a small integer for its offset there.
        let offset = below(BYTECODE).and_then(untagged).and(below(BYTECODE_OFFSET));
        let offset = offset.filter(|&word| word as u32 == 0).map_or(0, |word| (word >> 32) as u32);
        Some(CapturedFrame {
            function: Address(shared),
            position: if offset == 0 { resumes_at } else { 0 },
            anchor: Address(frame),
            stamp: stamp([first?, second?, script_id]),
            extra: offset,
        })
    }

    /// The C library uses the frame pointer for other things, and a stack has the remains of earlier
    /// calls. So the chain is the longest that starts anywhere. The walker leaves out the frames that
    /// native unwinding does not bear out.
    pub(crate) fn frames_of(
        &self,
        thread: &BlockedThread<'_>,
        reader: &Reader<'_>,
    ) -> Vec<CapturedFrame> {
        let places = (0..thread.stack.len() as u64).step_by(8).take(BlockedThread::MAX_FRAMES);
        let starts = places.filter_map(|offset| thread.stack_pointer.checked_add(offset));
        let links = |start| chain_from(thread, start).take(2 * BlockedThread::MAX_FRAMES);
        let longest = starts.min_by_key(|&start| std::cmp::Reverse(links(start).count()));
        let chain: Vec<_> = longest.into_iter().flat_map(links).collect();
        if chain.len() < LEAST_LINKS {
            return Vec::new();
        }
        let frames = chain.windows(2).filter_map(|pair| {
            self.frame_at(thread, pair[1], thread.stack_word(pair[0] + 8)?, reader)
        });
        frames.take(BlockedThread::MAX_FRAMES).collect()
    }
}
