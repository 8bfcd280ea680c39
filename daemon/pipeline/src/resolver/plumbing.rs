//! Leaves a runtime's own machinery out of stacks that have an application's frames, so that its time
//! is the application function's own.

use std::sync::Arc;

use cgperf_profile::{Frame, Stack};
use cgperf_record::Hint;
use cgperf_runtimes::{Language, Runtime};

use super::UNKNOWN;

const JDK_LIBRARIES: [&str; 6] =
    ["libjava.so", "libjli.so", "libnio.so", "libnet.so", "libzip.so", "libjimage.so"];

#[derive(Clone, Copy, PartialEq, Eq)]
enum Part {
    Runtime,
    /// Such as `memcpy`, which counts as the runtime's where that has called it.
    System,
    Other,
}

fn part_of(frame: &Frame) -> Part {
    let name = frame.dso.file_name();
    // Which of its standard modules Python has in files of their own depends on the build.
    let is_standard = frame.dso.path.contains("/lib-dynload/") || JDK_LIBRARIES.contains(&name);
    if is_standard || Runtime::of_file(name).is_some() || name == Language::Stub.dso() {
        Part::Runtime
    } else if name == UNKNOWN || frame.dso.is_system_library() {
        Part::System
    } else {
        Part::Other
    }
}

/// What `python -X perf` makes, for profilers that cannot see its frames.
fn is_trampoline(frame: &Frame) -> bool {
    *frame.dso.path == *"[jit]" && frame.name.starts_with("py::")
}

fn fold(frames: &mut Vec<Arc<Frame>>) {
    let of_files = frames.chunk_by(|a, b| a.dso.path == b.dso.path);
    let mut parts: Vec<_> =
        of_files.flat_map(|run| std::iter::repeat_n(part_of(&run[0]), run.len())).collect();
    for (part, _) in parts.iter_mut().zip(&*frames).filter(|(_, frame)| is_trampoline(frame)) {
        *part = Part::Runtime;
    }
    let first_other = parts.iter().position(|&part| part == Part::Other).unwrap_or(0);
    let first_kept = match frames[first_other].kind.is_application() {
        true => first_other,
        false => parts[..first_other].iter().rposition(|&part| part == Part::Runtime).unwrap_or(0),
    };
    // The root says whether the stack is whole.
    let root = frames.len() - 1;
    let mut kept = parts
        .into_iter()
        .enumerate()
        .map(|(index, part)| index == root || index >= first_kept && part != Part::Runtime);
    frames.retain(|_| kept.next() == Some(true));
}

/// `frames` are leaf first.
pub fn tidy(frames: &mut Vec<Arc<Frame>>, keeps_runtime_frames: bool) {
    if !frames.iter().any(|frame| frame.kind.is_application()) {
        return;
    }
    if !keeps_runtime_frames {
        return fold(frames);
    }
    for frame in frames.iter_mut().filter(|frame| frame.hint == Some(Hint::PythonMap)) {
        *frame = Arc::new(Frame::clone(frame).with_hint(None));
    }
}

pub fn without_machinery(stack: &Stack) -> Stack {
    let mut frames = stack.frames().to_vec();
    tidy(&mut frames, false);
    Stack::new(&frames)
}
