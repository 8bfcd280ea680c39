//! CPython, whose own functions have frames only where it writes a perf map.

/// Whether a native function is the one in which Python's own frames are missing.
pub fn is_interpreter_loop(function: &str) -> bool {
    function == "_PyEval_EvalFrameDefault"
}
