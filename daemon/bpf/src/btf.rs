//! The kernel's description of its own types, as `/sys/kernel/btf/vmlinux` has it.

const MAGIC_AND_VERSION: [u8; 3] = [0x9f, 0xeb, 1];
const STRUCT: u32 = 4;
const FUNCTION: u32 = 12;
const HEADER_BYTES: usize = 12;
const MEMBER_BYTES: usize = 12;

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
    /// What follows its header.
    body: &'a [u8],
}

pub struct Struct<'a> {
    btf: Btf<'a>,
    members: &'a [u8],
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
        Some(Struct { btf: self, members: self.find(STRUCT, name)?.body })
    }

    /// The type id by which a program calls it.
    pub fn function_id(self, name: &str) -> Option<u32> {
        Some(self.find(FUNCTION, name)?.id)
    }

    fn is_named(self, offset: u32, name: &str) -> bool {
        let text = self.strings.get(offset as usize..).unwrap_or_default();
        text.strip_prefix(name.as_bytes()).is_some_and(|rest| rest.first() == Some(&0))
    }

    fn find(self, wanted: u32, name: &str) -> Option<Type<'a>> {
        let mut rest = self.types;
        for id in 1.. {
            let info = word(rest, 1)?;
            let kind = info >> 24 & 0x1f;
            let entries = info as usize & 0xffff;
            let size = match kind {
                2 | 7..=12 | 16 | 18 => 0,
                1 | 14 | 17 => 4,
                3 => 12,
                6 | 13 => 8 * entries,
                4 | 5 | 15 | 19 => 12 * entries,
                _ => return None,
            };
            let (body, after) = rest.get(HEADER_BYTES..)?.split_at_checked(size)?;
            if kind == wanted && self.is_named(word(rest, 0)?, name) {
                return Some(Type { id, body });
            }
            rest = after;
        }
        None
    }
}

impl Struct<'_> {
    /// In bytes, as an instruction takes it.
    pub fn offset_of(&self, member: &str) -> Option<i16> {
        let is_wanted =
            |entry: &&[u8]| word(entry, 0).is_some_and(|name| self.btf.is_named(name, member));
        let bits = word(self.members.chunks(MEMBER_BYTES).find(is_wanted)?, 2)? & 0xff_ffff;
        // Below the maximum, so that the second word of a pair has an offset too.
        i16::try_from(bits / 8).ok().filter(|&offset| offset < i16::MAX - 8)
    }
}
