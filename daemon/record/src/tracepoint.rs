//! Tracepoint payloads, decoded by the `format` files of tracefs.

use crate::cursor::until_nul;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Shape {
    Unsigned,
    Signed,
    Pointer,
    Text,
    Bytes,
}

/// Where a field's bytes are. Dynamic fields hold a 16-bit offset and a 16-bit length.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Placement {
    Inline,
    FromPayloadStart,
    FromFieldEnd,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Field {
    pub name: String,
    offset: usize,
    size: usize,
    shape: Shape,
    placement: Placement,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FieldValue<'a> {
    Unsigned(u64),
    Signed(i64),
    Pointer(u64),
    Text(&'a [u8]),
    Bytes(&'a [u8]),
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Format {
    pub id: u64,
    /// Without the `common_` fields, which repeat what a sample has.
    pub fields: Vec<Field>,
    /// The file itself, which a recording must carry.
    pub text: String,
}

impl Format {
    pub fn parse(text: &str) -> Option<Self> {
        let id = text.lines().find_map(|line| line.strip_prefix("ID:")?.trim().parse().ok())?;
        let fields = text.lines().filter_map(Field::parse);
        Some(Self {
            id,
            text: text.to_owned(),
            fields: fields.filter(|field| !field.name.starts_with("common_")).collect(),
        })
    }
}

impl Field {
    /// Reads `field:char comm[16]; offset:8; size:16; signed:0;`.
    fn parse(line: &str) -> Option<Self> {
        let part = |key| line.split(';').find_map(|part| part.trim().strip_prefix(key));
        let declaration = part("field:")?;
        let (offset, size) = (part("offset:")?.parse().ok()?, part("size:")?.parse().ok()?);
        let placement = match declaration.split(' ').next()? {
            "__data_loc" => Placement::FromPayloadStart,
            "__rel_loc" => Placement::FromFieldEnd,
            _ => Placement::Inline,
        };
        let fixed_array = declaration.ends_with(']');
        let named = if fixed_array { declaration.split_once('[')?.0 } else { declaration };
        let (c_type, name) = named.split_at(named.rfind([' ', '*'])? + 1);
        let plain_char =
            c_type.contains("char") && !c_type.contains("unsigned") && !c_type.contains('*');
        let shape = match (fixed_array || placement != Placement::Inline, size) {
            (true, _) if plain_char => Shape::Text,
            (false, 1 | 2 | 4 | 8) if c_type.contains('*') => Shape::Pointer,
            (false, 1 | 2 | 4 | 8) if part("signed:") == Some("1") => Shape::Signed,
            (false, 1 | 2 | 4 | 8) => Shape::Unsigned,
            _ => Shape::Bytes,
        };
        Some(Self { name: name.to_owned(), offset, size, shape, placement })
    }

    /// `field_` may go before its name, and must where that means something else.
    pub fn is_called(&self, typed: &str) -> bool {
        let plain = typed.strip_prefix("field_").unwrap_or(typed);
        self.name.eq_ignore_ascii_case(typed) || self.name.eq_ignore_ascii_case(plain)
    }

    pub fn is_text(&self) -> bool {
        self.shape == Shape::Text
    }

    pub fn is_number(&self) -> bool {
        matches!(self.shape, Shape::Signed | Shape::Unsigned)
    }

    /// `None` where the payload is too short to hold the field.
    pub fn read<'a>(&self, payload: &'a [u8]) -> Option<FieldValue<'a>> {
        let end = self.offset.checked_add(self.size)?;
        let mut bytes = payload.get(self.offset..end)?;
        if self.placement != Placement::Inline {
            let location = little_endian(bytes) as usize;
            let base = if self.placement == Placement::FromFieldEnd { end } else { 0 };
            bytes = payload.get(base + (location & 0xffff)..)?.get(..location >> 16 & 0xffff)?;
        }
        Some(match self.shape {
            Shape::Unsigned => FieldValue::Unsigned(little_endian(bytes)),
            Shape::Pointer => FieldValue::Pointer(little_endian(bytes)),
            Shape::Signed => {
                let unused = 64 - 8 * self.size;
                FieldValue::Signed((little_endian(bytes) << unused) as i64 >> unused)
            }
            Shape::Text => FieldValue::Text(until_nul(bytes)),
            Shape::Bytes => FieldValue::Bytes(bytes),
        })
    }
}

fn little_endian(bytes: &[u8]) -> u64 {
    bytes.iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte))
}
