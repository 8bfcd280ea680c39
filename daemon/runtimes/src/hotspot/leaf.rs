//! The caller of interrupted code, whose frame may be half made or half gone.

use cgperf_unwind::Position;

use crate::Question;
use crate::memory::Reader;

/// How far above the stack pointer a stub's return address is looked for.
const SEARCHED_WORDS: u64 = 8;

/// From a frame of that size, which ends in the frame pointer and the return address.
pub(super) fn by_size(at: &Position, bytes: u64, question: &Question) -> Option<Position> {
    by_record(at.stack.checked_add(bytes)?.checked_sub(16)?, question)
}

/// From a pair of a frame pointer and a return address.
pub(super) fn by_record(record: u64, question: &Question) -> Option<Position> {
    Some(Position {
        frame: question.stack_word(record)?,
        ..by_return_address(record.checked_add(8)?, 0, question)?
    })
}

fn by_return_address(place: u64, frame: u64, question: &Question) -> Option<Position> {
    // Pointer authentication signs the other bits.
    let instruction = question.stack_word(place)? & ((1 << 48) - 1);
    Some(Position { instruction, stack: place + 8, frame, link: None, is_interrupted: false })
}

/// For code that has put nothing on the stack but `bytes` of room.
fn without_frame(at: &Position, bytes: u64, question: &Question) -> Option<Position> {
    let stack = at.stack.checked_add(bytes)?;
    match at.link {
        Some(link) => {
            Some(Position { instruction: link, stack, link: None, is_interrupted: false, ..*at })
        }
        None => by_return_address(stack, at.frame, question),
    }
}

/// A compiled method's, the likeliest first. `is_in_prologue` is by the compiler's own word.
pub(super) fn of_method(
    at: &Position,
    frame_bytes: u64,
    is_in_prologue: bool,
    question: &Question,
    reader: &Reader<'_>,
) -> Vec<Position> {
    let whole = by_size(at, frame_bytes, question);
    let frameless = without_frame(at, 0, question);
    let code = reader.bytes_up_to(at.instruction, 1, 20).unwrap_or_default().0;
    let candidates = if at.link.is_some() {
        // On arm64, an epilogue takes the link register back, frees the frame, polls and returns.
        let instructions = || code.as_chunks().0.iter().map(|&bytes| u32::from_le_bytes(bytes));
        let moves_stack = |word: u32| word & 0x1f == 31 && word >> 24 & 0x1f == 0x11;
        let is_freed =
            instructions().take_while(|&it| !moves_stack(it)).any(|it| it == 0xd65f_03c0);
        let unsaved = without_frame(at, frame_bytes, question);
        match is_in_prologue || is_freed {
            true => [frameless, unsaved, whole],
            false => [whole, frameless, unsaved],
        }
    } else {
        let only_pushed = by_record(at.stack, question);
        let unsaved = without_frame(at, frame_bytes.saturating_sub(8), question);
        match code[..] {
            // A whole frame leaves the stack aligned.
            _ if at.stack % 16 == 8 => [frameless, whole, None],
            // pop %rbp, or sub $N,%rsp after a push.
            [0x5d, ..] => [only_pushed, whole, None],
            [0x48, 0x81 | 0x83, 0xec, ..] if is_in_prologue => [only_pushed, None, None],
            // mov %rbp,N(%rsp).
            [0x48, 0x89, 0x6c | 0xac, 0x24, ..] if is_in_prologue => [unsaved, None, None],
            _ => [whole, only_pushed, unsaved],
        }
    };
    candidates.into_iter().flatten().collect()
}

/// A stub's, or the interpreter's where it has yet to make a frame, the likeliest first.
pub(super) fn of_stub(at: &Position, frame_bytes: u64, question: &Question) -> Vec<Position> {
    let sized = (frame_bytes > 0).then(|| by_size(at, frame_bytes, question)).flatten();
    let is_near = (at.stack..at.stack.saturating_add(4096)).contains(&at.frame);
    let own_record = by_record(at.frame, question).filter(|_| is_near);
    // The barrier at a method's entry has a word of its own below the return address.
    let of_barrier = own_record.and_then(|it| by_return_address(it.stack, it.frame, question));
    if !at.is_interrupted {
        return [sized, own_record, of_barrier].into_iter().flatten().collect();
    }
    let places = (0..SEARCHED_WORDS).map(|word| at.stack.wrapping_add(8 * word));
    let searched = places.flat_map(|place| {
        [by_return_address(place, at.frame, question), by_record(place, question)]
    });
    let likely = [sized, without_frame(at, 0, question), own_record, of_barrier];
    likely.into_iter().chain(searched).flatten().collect()
}
