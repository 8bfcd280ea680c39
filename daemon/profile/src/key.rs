//! What rows can be grouped by.

use std::borrow::Cow;
use std::fmt;
use std::hash::{BuildHasher, Hash, Hasher};
use std::sync::Arc;

use crate::{Stack, Text};

/// A name such as `function`, `comm`, or a tracepoint's field.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Key(Cow<'static, str>);

impl Key {
    pub const FUNCTION: Key = Key::fixed("function");
    pub const LINE: Key = Key::fixed("line");
    pub const INSTRUCTION: Key = Key::fixed("instruction");
    pub const DSO: Key = Key::fixed("dso");
    /// That of the file which has the code.
    pub const BUILD_ID: Key = Key::fixed("build_id");
    pub const STACK: Key = Key::fixed("stack");
    /// A stack of the frames at the sampled instruction: those inlined there, and their function.
    pub const LEAF: Key = Key::fixed("leaf");
    /// That of the frame, or `inlined`.
    pub const FRAME_KIND: Key = Key::fixed("frame_kind");
    pub const PID: Key = Key::fixed("pid");
    pub const TID: Key = Key::fixed("tid");
    pub const COMM: Key = Key::fixed("comm");
    pub const CPU: Key = Key::fixed("cpu");
    pub const CGROUP: Key = Key::fixed("cgroup");
    pub const EVENT: Key = Key::fixed("event");
    /// The name of the executable that a process runs, without its directory.
    pub const EXE: Key = Key::fixed("exe");
    /// That executable's build id.
    pub const EXE_BUILD_ID: Key = Key::fixed("exe_build_id");
    pub const IMAGE: Key = Key::fixed("image");
    /// The start of a step of history, in milliseconds since 1970.
    pub const TIME: Key = Key::fixed("time");
    pub const SERVICE: Key = Key::fixed("service_name");
    /// It is among a task's labels, so that rows can be chosen by it.
    pub const WAIT_KIND: Key = Key::fixed("wait_kind");
    /// The name of the thread that has the lock.
    pub const HOLDER: Key = Key::fixed("holder");
    pub const HOST: Key = Key::fixed("host");
    pub const ADDRESS: Key = Key::fixed("addr");
    pub const PHYSICAL_ADDRESS: Key = Key::fixed("phys_addr");
    pub const DATA_DSO: Key = Key::fixed("data_dso");
    pub const DATA_SYMBOL: Key = Key::fixed("data_symbol");
    pub const NUMA_NODE: Key = Key::fixed("numa_node");
    pub const WEIGHTS: [Key; 3] =
        [Key::fixed("weight"), Key::fixed("weight2"), Key::fixed("weight3")];
    pub const CACHE_LINE: Key = Key::fixed("cacheline");
    pub const PHYSICAL_CACHE_LINE: Key = Key::fixed("phys_cacheline");
    pub const CACHE_LINE_OFFSET: Key = Key::fixed("cacheline_offset");
    pub const SPE_EVENT_BITS: Key = Key::fixed("spe_event_bits");
    pub const SPE_OPERATION_BITS: Key = Key::fixed("spe_op_bits");
    /// A sample counts under each event that it has.
    pub const SPE_EVENT: Key = Key::fixed("spe_event");
    pub const SPE_OPERATION: Key = Key::fixed("spe_op");
    pub const DATA_PAGE_SIZE: Key = Key::fixed("data_page_size");
    pub const DATA_SOURCE: Key = Key::fixed("data_src");
    /// A stack of two frames: a branch instruction and its target.
    pub const BRANCH: Key = Key::fixed("branch");
    /// A stack of two frames: a basic block's first instruction and its last.
    pub const BLOCK: Key = Key::fixed("block");

    /// Whether its values come from a sample's stack.
    pub fn is_of_code(&self) -> bool {
        [
            Self::FUNCTION,
            Self::LINE,
            Self::INSTRUCTION,
            Self::DSO,
            Self::BUILD_ID,
            Self::STACK,
            Self::LEAF,
            Self::FRAME_KIND,
        ]
        .contains(self)
    }

    pub const fn fixed(name: &'static str) -> Self {
        Self(Cow::Borrowed(name))
    }

    pub fn new(name: impl Into<String>) -> Self {
        Self(Cow::Owned(name.into()))
    }
}

impl AsRef<str> for Key {
    fn as_ref(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Value {
    /// The row's samples do not have this key.
    Absent,
    Text(Text),
    Number(u64),
    Signed(i64),
    Address(u64),
    Stack(Stack),
}

impl Value {
    /// What takes the place of values that a full profile had no room for.
    pub const OTHER: &str = "[other]";
}

impl From<&str> for Value {
    fn from(text: &str) -> Self {
        Self::Text(text.into())
    }
}

impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Absent => f.write_str("-"),
            Self::Text(text) => f.write_str(text),
            Self::Number(number) => number.fmt(f),
            Self::Signed(number) => number.fmt(f),
            Self::Address(address) => write!(f, "{address:#x}"),
            Self::Stack(stack) => {
                let root_first: Vec<_> =
                    stack.frames().iter().rev().map(|frame| &*frame.name).collect();
                f.write_str(&root_first.join(";"))
            }
        }
    }
}

/// Values for some keys. Cheap to clone, hash and compare.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Labels {
    hash: u64,
    pairs: Arc<[(Key, Value)]>,
}

impl Labels {
    pub fn get(&self, key: &Key) -> Option<&Value> {
        self.pairs.iter().find(|(known, _)| known == key).map(|(_, value)| value)
    }

    /// Empty where the key has no text.
    pub fn text(&self, key: &str) -> &str {
        match self.pairs.iter().find(|(known, _)| known.as_ref() == key) {
            Some((_, Value::Text(text))) => text,
            _ => "",
        }
    }

    pub fn wait_kind(&self) -> Option<crate::WaitKind> {
        crate::WaitKind::from_name(self.text(Key::WAIT_KIND.as_ref()))
    }

    pub fn is_idle(&self) -> bool {
        self.wait_kind() == Some(crate::WaitKind::Idle)
    }

    pub fn iter(&self) -> impl Iterator<Item = &(Key, Value)> {
        self.pairs.iter()
    }

    /// The same keys, with `[other]` for each value that is not `kept`.
    pub(crate) fn folded(&self, kept: impl Fn(&Key, &Value) -> bool) -> Self {
        let fold = |(key, value): &(Key, Value)| {
            (key.clone(), if kept(key, value) { value.clone() } else { Value::OTHER.into() })
        };
        self.iter().map(fold).collect()
    }

    pub(crate) fn bytes(&self) -> usize {
        let text = |(_, value): &(Key, Value)| {
            if let Value::Text(text) = value { 32 + text.len() } else { 0 }
        };
        48 + size_of_val(&*self.pairs) + self.iter().map(text).sum::<usize>()
    }
}

impl FromIterator<(Key, Value)> for Labels {
    fn from_iter<T: IntoIterator<Item = (Key, Value)>>(pairs: T) -> Self {
        let pairs: Arc<[_]> = pairs.into_iter().collect();
        Self { hash: foldhash::fast::FixedState::default().hash_one(&pairs), pairs }
    }
}

impl Hash for Labels {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u64(self.hash);
    }
}
