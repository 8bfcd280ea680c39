//! Stacks of named code addresses.

use std::hash::{BuildHasher, Hash, Hasher};
use std::sync::Arc;

use cgperf_record::{Detail, Hint, LinkLayout, SourceLine};
use foldhash::fast::FixedState;

use crate::{Key, Text, Value};

/// An executable, a library, the kernel, or a kind of memory such as `[vdso]`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Dso {
    pub path: Text,
    pub build_id: Option<Text>,
    /// Known where the file could be read.
    pub layout: Option<LinkLayout>,
    pub detail: Detail,
}

impl Dso {
    /// One that is known only by its name.
    pub fn named(path: &str) -> Self {
        Self { path: path.into(), build_id: None, layout: None, detail: Detail::default() }
    }

    pub fn file_name(&self) -> &str {
        file_name(&self.path)
    }

    /// The C and C++ libraries, which every language calls.
    pub fn is_system_library(&self) -> bool {
        const STARTS: [&str; 12] = [
            "libc.so",
            "libc-",
            "libm.so",
            "libm-",
            "libpthread",
            "libstdc++",
            "libc++",
            "libgcc_s",
            "libgomp",
            "ld-musl",
            "ld-linux",
            "[vdso]",
        ];
        STARTS.iter().any(|start| self.file_name().starts_with(start))
    }
}

pub(crate) fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or_default()
}

/// What sort of code a frame is in, which says what its place means. The numbers are in stored histories.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum FrameKind {
    /// At an offset in a file.
    #[default]
    Native = 0,
    /// At an offset in the kernel's text, a module or a BPF program.
    Kernel = 1,
    /// At an address in its process.
    Jit = 2,
    /// These three have no place but their source line.
    Python = 3,
    Java = 4,
    JavaScript = 5,
}

impl FrameKind {
    /// For the formats that have only a file's name and a flag for the kernel.
    pub fn of(path: &str, is_kernel: bool) -> Self {
        match path {
            _ if is_kernel => Self::Kernel,
            "[python]" => Self::Python,
            "[java]" => Self::Java,
            "[javascript]" => Self::JavaScript,
            "[jit]" | "[stub]" => Self::Jit,
            _ if path.starts_with("[jit:") => Self::Jit,
            _ => Self::Native,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Native => "native",
            Self::Kernel => "kernel",
            Self::Jit => "jit",
            Self::Python => "python",
            Self::Java => "java",
            Self::JavaScript => "javascript",
        }
    }

    /// Whether it is a function of a program that a runtime runs.
    pub fn is_application(self) -> bool {
        matches!(self, Self::Python | Self::Java | Self::JavaScript)
    }

    pub fn from_number(number: u64) -> Self {
        let kinds = [Self::Kernel, Self::Jit, Self::Python, Self::Java, Self::JavaScript];
        kinds.into_iter().find(|it| *it as u64 == number).unwrap_or_default()
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Frame {
    /// First, so that unequal frames differ at once.
    hash: u64,
    pub dso: Dso,
    pub offset: u64,
    /// The function, or else `dso+0xoffset`, with the offset of its start where that is known.
    pub name: Text,
    pub kind: FrameKind,
    pub source: Option<SourceLine>,
    /// It was inlined into the next frame, which has the same address.
    pub inlined: bool,
    pub hint: Option<Hint>,
    /// While its name is late, this tells its file from others of the same path. Else it is 0.
    late_file: u32,
}

impl Frame {
    /// The root of a stack that lacks callers.
    pub const TRUNCATED: &str = "[truncated]";
    /// Stands for the code, or the thread, of counts that no sample carries.
    pub const UNATTRIBUTED: &str = "[unattributed]";

    /// The name of code that has none.
    pub fn name_by_offset(dso: &Dso, offset: u64) -> Text {
        format!("{}+{offset:#x}", dso.file_name()).into()
    }

    pub fn new(dso: Dso, offset: u64, function: Option<Text>, kind: FrameKind) -> Self {
        let name = function.unwrap_or_else(|| Self::name_by_offset(&dso, offset));
        Self {
            hash: FixedState::default().hash_one((&dso, offset, &name)),
            dso,
            offset,
            name,
            kind,
            late_file: 0,
            source: None,
            inlined: false,
            hint: None,
        }
    }

    pub fn with_source(self, source: Option<SourceLine>, inlined: bool) -> Self {
        // Without an offset, all frames of one function would otherwise collide.
        let line = source.as_ref().filter(|_| self.kind.is_application()).map(|at| at.line);
        let hash = line.map_or(self.hash, |line| {
            FixedState::default().hash_one((&self.dso, &self.name, line))
        });
        Self { hash, source, inlined, ..self }
    }

    pub fn with_hint(self, hint: Option<Hint>) -> Self {
        Self { hint, ..self }
    }

    pub fn with_late_name(self, hint: Hint, late_file: u32) -> Self {
        Self { hint: Some(hint), late_file, ..self }
    }

    pub fn is_kernel(&self) -> bool {
        self.kind == FrameKind::Kernel
    }

    /// Stands where there is no code to name, as `[other]` does.
    pub fn placeholder(name: &str) -> Self {
        Self::new(Dso::named(name), 0, Some(name.into()), FrameKind::Native)
    }

    /// The offset in its name, if that is all the name it has.
    fn offset_in_name(&self) -> Option<u64> {
        let digits = self.name.strip_prefix(self.dso.file_name())?.strip_prefix("+0x")?;
        u64::from_str_radix(digits, 16).ok()
    }

    pub fn is_unnamed(&self) -> bool {
        self.offset_in_name().is_some()
    }

    /// It stands for no code, as `[truncated]` and `[unknown]` do.
    pub fn is_placeholder(&self) -> bool {
        self.name == self.dso.path
    }

    /// The same for every address in its function, where that is known. A line of an application
    /// stays, since nothing could find it later.
    pub fn whole_function(&self) -> Self {
        if self.kind.is_application() {
            return self.clone();
        }
        Self::new(
            self.dso.clone(),
            self.offset_in_name().unwrap_or(0),
            Some(self.name.clone()),
            self.kind,
        )
        .with_source(None, self.inlined)
        .with_hint(self.hint)
    }

    /// As it would be had no DWARF been read, for a frame that was not inlined.
    pub(crate) fn with_symbol_only(&self) -> Self {
        let dso = Dso { detail: Detail::Symbols, ..self.dso.clone() };
        Self::new(dso, self.offset, Some(self.name.clone()), self.kind).with_hint(self.hint)
    }

    /// Whether its offset or line is known, and not only its function.
    pub fn has_place(&self) -> bool {
        self.offset != 0 || self.source.is_some()
    }

    /// `function (dso+0xoffset)`, or for an application `function (file:line)`.
    pub fn place(&self) -> String {
        if self.kind.is_application() {
            let with_line = |at: &SourceLine| format!("{} ({}:{})", self.name, at.file, at.line);
            return self.source.as_ref().map_or_else(|| self.name.to_string(), with_line);
        }
        let place = Self::name_by_offset(&self.dso, self.offset);
        match self.offset_in_name() {
            Some(_) => place.to_string(),
            None if *self.name == *self.dso.path => self.name.to_string(),
            None => format!("{} ({place})", self.name),
        }
    }

    /// `file:line`, or else its place.
    pub fn line(&self) -> String {
        let source = self.source.as_ref().filter(|source| source.line > 0);
        source.map_or_else(|| self.place(), |source| format!("{}:{}", source.file, source.line))
    }

    /// For a key of the code other than `stack`.
    pub fn value_of(&self, key: &Key) -> Value {
        match key {
            _ if *key == Key::FUNCTION => Value::Text(self.name.clone()),
            _ if *key == Key::DSO => Value::Text(self.dso.path.clone()),
            _ if *key == Key::BUILD_ID => {
                self.dso.build_id.clone().map_or(Value::Absent, Value::Text)
            }
            _ if *key == Key::FRAME_KIND => {
                if self.inlined { "inlined" } else { self.kind.name() }.into()
            }
            _ if *key == Key::INSTRUCTION => Value::Text(self.place().into()),
            _ if *key == Key::LINE => Value::Text(self.line().into()),
            _ => Value::Absent,
        }
    }

    pub(crate) fn bytes(&self) -> usize {
        size_of::<Self>()
            + 64
            + self.name.len()
            + self.dso.path.len()
            + self.source.as_ref().map_or(0, |source| source.file.len())
    }
}

impl Hash for Frame {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u64(self.hash);
    }
}

/// Leaf first. Cheap to clone, hash and compare.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Stack {
    hash: u64,
    frames: Arc<[Arc<Frame>]>,
    has_hints: bool,
}

impl From<Vec<Arc<Frame>>> for Stack {
    fn from(frames: Vec<Arc<Frame>>) -> Self {
        Self::of_shared(frames.into())
    }
}

impl Stack {
    pub fn new(frames: &[Arc<Frame>]) -> Self {
        Self::of_shared(frames.into())
    }

    fn of_shared(frames: Arc<[Arc<Frame>]>) -> Self {
        Self {
            hash: FixedState::default().hash_one(&*frames),
            has_hints: frames.iter().any(|frame| frame.hint.is_some()),
            frames,
        }
    }

    pub fn placeholder(name: &str) -> Self {
        Self::new(&[Arc::new(Frame::placeholder(name))])
    }

    pub fn frames(&self) -> &[Arc<Frame>] {
        &self.frames
    }

    pub(crate) fn has_hints(&self) -> bool {
        self.has_hints
    }

    /// Whether its outermost frame is the placeholder of that name.
    pub fn has_root(&self, placeholder: &str) -> bool {
        self.frames.last().is_some_and(|root| *root.dso.path == *placeholder)
    }
}

impl Hash for Stack {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u64(self.hash);
    }
}
