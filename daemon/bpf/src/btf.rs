//! The kernel's description of its own types, as `/sys/kernel/btf/vmlinux` has it, and the little
//! that it must be told of ours.

const MAGIC_AND_VERSION: [u8; 3] = [0x9f, 0xeb, 1];
const INTEGER: u32 = 1;
const STRUCT: u32 = 4;
const UNION: u32 = 5;
const ENUM: u32 = 6;
const FUNCTION: u32 = 12;
const PROTOTYPE: u32 = 13;
const HEADER_BYTES: usize = 12;
const MEMBER_BYTES: usize = 12;
/// Of structs without a name, one inside the other.
const MAX_NESTING: usize = 3;

fn word(bytes: &[u8], index: usize) -> Option<u32> {
    bytes.as_chunks().0.get(index).copied().map(u32::from_le_bytes)
}

#[derive(Clone, Copy)]
pub struct Btf<'a> {
    types: &'a [u8],
    strings: &'a [u8],
}

struct Type<'a> {
    id: u32,
    kind: u32,
    name: u32,
    size: u32,
    /// What follows its header.
    body: &'a [u8],
}

pub struct Struct<'a> {
    btf: Btf<'a>,
    members: &'a [u8],
    pub size: u32,
}

impl<'a> Btf<'a> {
    pub fn parse(bytes: &'a [u8]) -> Option<Self> {
        let body = bytes.get(word(bytes, 1)? as usize..)?;
        let section =
            |at| body.get(word(bytes, at)? as usize..)?.get(..word(bytes, at + 1)? as usize);
        let btf = Self { types: section(2)?, strings: section(4)? };
        bytes.starts_with(&MAGIC_AND_VERSION).then_some(btf)
    }

    pub fn find_struct(self, name: &str) -> Option<Struct<'a>> {
        self.as_struct(self.find(STRUCT, name)?)
    }

    /// The type id by which a program calls it.
    pub fn function_id(self, name: &str) -> Option<u32> {
        Some(self.find(FUNCTION, name)?.id)
    }

    pub fn enum_value(self, name_of_enum: &str, name: &str) -> Option<u32> {
        let mut entries = self.find(ENUM, name_of_enum)?.body.chunks(8);
        word(entries.find(|entry| word(entry, 0).is_some_and(|it| self.is_named(it, name)))?, 1)
    }

    fn as_struct(self, found: Type<'a>) -> Option<Struct<'a>> {
        let members = Struct { btf: self, members: found.body, size: found.size };
        matches!(found.kind, STRUCT | UNION).then_some(members)
    }

    fn struct_by_id(self, id: u32) -> Option<Struct<'a>> {
        self.as_struct(self.types().find(|it| it.id == id)?)
    }

    fn is_named(self, offset: u32, name: &str) -> bool {
        let text = self.strings.get(offset as usize..).unwrap_or_default();
        text.strip_prefix(name.as_bytes()).is_some_and(|rest| rest.first() == Some(&0))
    }

    fn find(self, kind: u32, name: &str) -> Option<Type<'a>> {
        self.types().find(|it| it.kind == kind && self.is_named(it.name, name))
    }

    fn types(self) -> impl Iterator<Item = Type<'a>> {
        let mut rest = self.types;
        (1..).map_while(move |id| {
            let (name, info, size) = (word(rest, 0)?, word(rest, 1)?, word(rest, 2)?);
            let kind = info >> 24 & 0x1f;
            let entries = info as usize & 0xffff;
            let body_bytes = match kind {
                2 | 7..=12 | 16 | 18 => 0,
                1 | 14 | 17 => 4,
                3 => 12,
                6 | 13 => 8 * entries,
                4 | 5 | 15 | 19 => 12 * entries,
                _ => return None,
            };
            let body;
            (body, rest) = rest.get(HEADER_BYTES..)?.split_at_checked(body_bytes)?;
            Some(Type { id, kind, name, size, body })
        })
    }
}

struct Member {
    name: u32,
    type_id: u32,
    /// In bits.
    offset: u32,
}

impl Struct<'_> {
    fn members(&self) -> impl Iterator<Item = Member> {
        self.members.chunks(MEMBER_BYTES).filter_map(|entry| {
            let offset = word(entry, 2)? & 0xff_ffff;
            Some(Member { name: word(entry, 0)?, type_id: word(entry, 1)?, offset })
        })
    }

    /// As in C, the members of an inner struct without a name count as its own.
    fn member(&self, name: &str, nesting: usize) -> Option<Member> {
        let in_inner = |inner: Member| {
            let found = self.btf.struct_by_id(inner.type_id)?.member(name, nesting + 1)?;
            Some(Member { offset: inner.offset + found.offset, ..found })
        };
        let mut unnamed = self.members().filter(|it| it.name == 0 && nesting < MAX_NESTING);
        self.members()
            .find(|it| self.btf.is_named(it.name, name))
            .or_else(|| unnamed.find_map(in_inner))
    }

    /// In bytes, as an instruction takes it. `path` is as in C, such as `thread.fsbase`.
    pub fn offset_of(&self, path: &str) -> Option<i16> {
        let (name, rest) = path.split_once('.').unwrap_or((path, ""));
        let member = self.member(name, 0)?;
        let inside = match rest {
            "" => 0,
            _ => self.btf.struct_by_id(member.type_id)?.offset_of(rest)?,
        };
        // Below the maximum, so that the second word of a pair has an offset too.
        i16::try_from(member.offset / 8 + inside as u32).ok().filter(|&it| it < i16::MAX - 8)
    }

    /// The byte that a field of one bit is in, and its mask there.
    pub fn bit_of(&self, name: &str) -> Option<(i16, u8)> {
        Some((self.offset_of(name)?, 1 << (self.member(name, 0)?.offset % 8)))
    }
}

/// In [`function_types`], the type of every [`crate::Function`].
pub const FUNCTION_TYPE: u32 = 3;
/// Likewise of a program's first function, whose context need not be described.
pub const MAIN_TYPE: u32 = 4;

/// What the kernel must be told of a program's functions, to check each by itself.
pub fn function_types() -> Vec<u8> {
    const STRINGS: &[u8] = b"\0int\0cgperf\0";
    const GLOBAL: u32 = 1;
    const SIGNED_32_BITS: u32 = 1 << 24 | 32;
    let (int, name) = (1, 5);
    let types = [
        &[int, INTEGER << 24, 4, SIGNED_32_BITS][..],
        &[0, PROTOTYPE << 24, 1],
        &[name, FUNCTION << 24 | GLOBAL, 2],
        &[name, FUNCTION << 24, 2],
    ]
    .concat();
    let type_bytes = 4 * types.len() as u32;
    let [m0, m1, version] = MAGIC_AND_VERSION;
    let magic = u32::from_le_bytes([m0, m1, version, 0]);
    let header = [magic, 24, 0, type_bytes, type_bytes, STRINGS.len() as u32];
    let words = header.into_iter().chain(types);
    words.flat_map(u32::to_le_bytes).chain(STRINGS.iter().copied()).collect()
}
