//! Tells the code that asks for memory from the code that hands it out.

use std::sync::Arc;

use cgperf_profile::Frame;
use cgperf_profile::waits::is_standard;

const FUNCTIONS: &str = "malloc calloc realloc reallocarray memalign posix_memalign aligned_alloc \
                         mallocx free libc_malloc libc_calloc libc_realloc libc_free";
const PREFIXES: &str = "je_ rjem_ tc_ mi_ tcmalloc:: rust_alloc rust_realloc runtime.malloc \
                        runtime.newobject runtime.makeslice runtime.growslice";
const LIBRARIES: [&str; 3] = ["libjemalloc", "libtcmalloc", "libmimalloc"];
/// Languages whose standard libraries are compiled into the program.
const COMPILED_IN: [&str; 7] =
    ["std::", "alloc::", "core::", "<alloc::", "<core::", "__gnu_cxx::", "runtime."];

fn is_allocator(frame: &Frame) -> bool {
    let name = frame.name.trim_start_matches('_').trim_start_matches("GI___");
    !frame.kind.is_application()
        && !frame.is_kernel()
        && (FUNCTIONS.split_whitespace().any(|it| it == name)
            || name.starts_with("operator new")
            || PREFIXES.split_whitespace().any(|it| name.starts_with(it))
            || LIBRARIES.iter().any(|it| frame.dso.file_name().starts_with(it)))
}

pub fn is_in_allocator(frames: &[Arc<Frame>]) -> bool {
    frames.iter().any(|frame| is_allocator(frame))
}

/// From the innermost function of the application outward. It is all of them if there is none.
pub fn from_application(frames: &[Arc<Frame>]) -> &[Arc<Frame>] {
    let callers = &frames[frames.iter().rposition(|it| is_allocator(it)).map_or(0, |it| it + 1)..];
    let is_own = |frame: &Arc<Frame>| {
        !is_standard(frame)
            && !frame.is_placeholder()
            && !COMPILED_IN.iter().any(|it| frame.name.starts_with(it))
    };
    callers.iter().position(is_own).map_or(frames, |start| &callers[start..])
}
