//! Where each version keeps things, on 64-bit Linux.
//!
//! Up to 3.12 these are `offsetof` in CPython's headers. From 3.13, `_PyRuntime` starts with a table
//! of them, `_Py_DebugOffsets`, and the numbers here are places in that table.

use cgperf_symbols::Exports;

use crate::memory::number_in;

const COOKIE: &[u8] = b"xdebugpy";
/// No byte reaches it.
const NEVER: u16 = 256;

/// Byte offsets, unless said otherwise. A thread state starts with `prev`, `next` and `interp`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Probe {
    /// The address of the pointer to the first interpreter.
    pub interpreters: u64,
    pub next_interpreter: u16,
    pub first_thread: u16,
    pub thread_id: u16,
    /// Or its `_PyCFrame`.
    pub thread_frame: u16,
    /// 0 for a version without `_PyCFrame`, 1 where that starts with the frame, and 2 where it has
    /// the frame and the previous one as its second and third words, and is the anchor.
    pub cframe_style: u16,
    pub frame_bytes: u16,
    pub frame_previous: u16,
    pub frame_code: u16,
    pub frame_position: u16,
    /// Which thread's copy of the bytecode it runs. It counts only where there are such.
    pub frame_copy: u16,
    /// A frame that C called has at least `entry_mark` in this byte.
    pub frame_mark: u16,
    pub entry_mark: u16,
    pub code_first_line: u16,
    /// The name follows it.
    pub code_file: u16,
    /// The last that is needed for a stamp.
    pub code_lines: u16,
    pub string_hash: u16,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Layout {
    pub(super) minor: u8,
    pub(super) probe: Probe,
    pub(super) is_free_threaded: bool,
    /// With the class, where the version has that.
    pub(super) code_name: usize,
    pub(super) code_bytecode: usize,
    pub(super) code_copies: Option<usize>,
    /// Of `PyASCIIObject` and `PyCompactUnicodeObject`, which their characters follow.
    pub(super) string_sizes: [usize; 2],
}

const PYTHON_3_9: Layout = Layout {
    minor: 9,
    probe: Probe {
        interpreters: 32,
        next_interpreter: 0,
        first_thread: 8,
        thread_id: 176,
        thread_frame: 24,
        cframe_style: 0,
        frame_bytes: 112,
        frame_previous: 24,
        frame_code: 32,
        frame_position: 104,
        frame_copy: 0,
        frame_mark: 0,
        entry_mark: NEVER,
        code_first_line: 40,
        code_file: 104,
        code_lines: 120,
        string_hash: 24,
    },
    is_free_threaded: false,
    code_name: 112,
    code_bytecode: 0,
    code_copies: None,
    string_sizes: [48, 72],
};

const PYTHON_3_10: Layout =
    Layout { minor: 10, probe: Probe { frame_position: 96, ..PYTHON_3_9.probe }, ..PYTHON_3_9 };

const PYTHON_3_11: Layout = Layout {
    minor: 11,
    probe: Probe {
        interpreters: 40,
        first_thread: 16,
        thread_id: 152,
        thread_frame: 56,
        cframe_style: 2,
        frame_bytes: 72,
        frame_previous: 48,
        frame_position: 56,
        frame_mark: 68,
        entry_mark: 1,
        code_first_line: 72,
        code_file: 112,
        code_lines: 136,
        ..PYTHON_3_9.probe
    },
    code_name: 128,
    code_bytecode: 184,
    ..PYTHON_3_9
};

const PYTHON_3_12: Layout = Layout {
    minor: 12,
    probe: Probe {
        first_thread: 72,
        thread_id: 136,
        cframe_style: 1,
        frame_previous: 8,
        frame_code: 0,
        frame_mark: 70,
        entry_mark: 3,
        code_first_line: 68,
        ..PYTHON_3_11.probe
    },
    code_bytecode: 192,
    string_sizes: [40, 56],
    ..PYTHON_3_11
};

/// Where the parts of `_Py_DebugOffsets` have their first member that we need.
struct DebugTable {
    thread_frame: usize,
    thread_id: usize,
    frame_previous: usize,
    code_file: usize,
    string_state: usize,
}

impl DebugTable {
    fn of(minor: u8) -> Option<Self> {
        let [thread_frame, thread_id, frame_previous, code_file, string_state] = match minor {
            13 => [184, 192, 232, 280, 544],
            14 => [208, 216, 256, 320, 624],
            15 => [208, 240, 320, 384, 720],
            _ => return None,
        };
        Some(Self { thread_frame, thread_id, frame_previous, code_file, string_state })
    }
}

fn from_debug_offsets(minor: u8, runtime: &[u8]) -> Option<Layout> {
    let table = DebugTable::of(minor).filter(|_| runtime.starts_with(COOKIE))?;
    let at = |place| u16::try_from(number_in(runtime, place, 8)?).ok();
    // The program reads these from a buffer of 256 bytes.
    let near = |place| at(place).filter(|&offset| offset < 240);
    let (frame, code) = (table.frame_previous, table.code_file);
    let is_free_threaded = at(16)? != 0;
    let has_copies = is_free_threaded && minor >= 14;
    let probe = Probe {
        interpreters: at(40)?.into(),
        next_interpreter: at(64)?,
        first_thread: at(72)?,
        thread_id: near(table.thread_id)?,
        thread_frame: near(table.thread_frame)?,
        cframe_style: 0,
        frame_bytes: near(frame + 32)? + 1,
        frame_previous: near(frame)?,
        frame_code: near(frame + 8)?,
        frame_position: near(frame + 16)?,
        frame_mark: near(frame + 32)?,
        frame_copy: if has_copies { near(frame + 48)? } else { 0 },
        entry_mark: 3,
        code_file: near(code)?,
        code_lines: near(code + 24)?,
        code_first_line: near(code + 32)?,
        string_hash: near(table.string_state + 8)? + 8,
    };
    let ascii_size = usize::from(near(table.string_state + 16)?);
    let layout = Layout {
        minor,
        probe,
        is_free_threaded,
        code_name: near(code + 16)?.into(),
        code_bytecode: at(code + 64)?.into(),
        code_copies: if has_copies { Some(at(code + 72)?.into()) } else { None },
        string_sizes: [ascii_size, ascii_size + 16],
    };
    // A pre-release can have another table, whose numbers would not fit together so.
    let is_sound = probe.string_hash == layout.header_bytes() as u16 + 8
        && near(code + 8)? == probe.code_file + 8
        && probe.thread_frame < probe.thread_id;
    is_sound.then_some(layout)
}

impl Layout {
    pub fn new(file_name: &str, exports: &Exports) -> Option<Self> {
        let runtime = exports.get("_PyRuntime")?;
        let minor = match exports.get("Py_Version") {
            Some(version) => match *version.initial {
                [_, _, minor, 3, ..] => minor,
                _ => return None,
            },
            // It is exported from 3.11.
            None if file_name.contains("python3.9") => 9,
            None if file_name.contains("python3.10") => 10,
            None => return None,
        };
        let known = [PYTHON_3_9, PYTHON_3_10, PYTHON_3_11, PYTHON_3_12];
        let known = known.into_iter().find(|layout| layout.minor == minor);
        let mut layout = known.or_else(|| from_debug_offsets(minor, &runtime.initial))?;
        layout.probe = layout.probe_at(runtime.address);
        Some(layout)
    }

    pub(crate) fn probe_at(&self, bias: u64) -> Probe {
        Probe { interpreters: self.probe.interpreters.wrapping_add(bias), ..self.probe }
    }

    /// Of `PyObject`, whose last word is the type.
    pub(super) fn header_bytes(&self) -> usize {
        if self.is_free_threaded { 32 } else { 16 }
    }
}
