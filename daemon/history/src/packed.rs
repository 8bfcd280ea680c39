//! Lists of numbers, as protobuf packs them. They are kept as bytes and read one by one, since
//! prost's vectors of them took a quarter of a query's time.

use prost::encoding::encode_varint;

pub type Packed = Vec<u8>;

pub fn pack(numbers: impl Iterator<Item = u64>) -> Packed {
    let mut bytes = Vec::new();
    numbers.for_each(|number| encode_varint(number, &mut bytes));
    bytes
}

/// Undoes [`pack`].
#[inline]
pub fn unpack(bytes: &[u8]) -> impl Iterator<Item = u64> {
    let mut bytes = bytes.iter();
    std::iter::from_fn(move || {
        let (mut number, mut shift) = (0, 0_u32);
        loop {
            let byte = *bytes.next()?;
            number |= u64::from(byte & 0x7f).wrapping_shl(shift);
            if byte < 0x80 {
                return Some(number);
            }
            shift = shift.wrapping_add(7);
        }
    })
}

/// Nothing at all if they are all 0.
pub fn unless_zero(numbers: impl Iterator<Item = u64>) -> Packed {
    let bytes = pack(numbers);
    if bytes.iter().all(|&byte| byte == 0) { Vec::new() } else { bytes }
}

/// Undoes [`unless_zero`]. It goes on for ever.
#[inline]
pub fn padded(bytes: &[u8]) -> impl Iterator<Item = u64> {
    let mut numbers = unpack(bytes);
    std::iter::repeat_with(move || numbers.next().unwrap_or(0))
}

/// `a - b` with wraparound, as a `sint64`.
pub fn difference(a: u64, b: u64) -> u64 {
    let difference = a.wrapping_sub(b) as i64;
    (difference << 1 ^ difference >> 63) as u64
}

/// Undoes [`difference`].
#[inline]
pub fn plus(b: u64, difference: u64) -> u64 {
    b.wrapping_add(difference >> 1 ^ (difference & 1).wrapping_neg())
}

/// Each number less the one before. Nothing at all if they are all 0.
pub fn differences(numbers: impl Iterator<Item = u64>) -> Packed {
    let mut before = 0;
    unless_zero(numbers.map(|it| difference(it, std::mem::replace(&mut before, it))))
}

/// Undoes [`differences`]. It goes on for ever.
#[inline]
pub fn running_sums(differences: &[u8]) -> impl Iterator<Item = u64> {
    let mut sum = 0;
    padded(differences).map(move |difference| {
        sum = plus(sum, difference);
        sum
    })
}

#[cfg(test)]
mod tests {
    use prost::Message;

    use super::*;

    #[derive(Clone, Message)]
    struct Lists {
        #[prost(uint64, repeated, tag = "1")]
        plain: Vec<u64>,
        #[prost(sint64, repeated, tag = "2")]
        differences: Vec<i64>,
    }

    #[derive(Clone, Message)]
    struct PackedLists {
        #[prost(bytes = "vec", tag = "1")]
        plain: Packed,
        #[prost(bytes = "vec", tag = "2")]
        differences: Packed,
    }

    #[test]
    fn the_bytes_are_protobufs() {
        let mut random = fastrand::Rng::with_seed(1);
        let plain: Vec<_> = (0..10_000).map(|_| random.u64(..) >> random.u32(..64)).collect();
        let steps = plain.iter().zip([0].iter().chain(&plain));
        let steps = steps.map(|(it, before)| it.wrapping_sub(*before) as i64).collect();
        let expected = Lists { plain: plain.clone(), differences: steps }.encode_to_vec();

        let numbers = || plain.iter().copied();
        let made = PackedLists { plain: pack(numbers()), differences: differences(numbers()) };
        assert_eq!(made.encode_to_vec(), expected);
        assert!(unpack(&made.plain).eq(numbers()));
        assert!(running_sums(&made.differences).take(plain.len()).eq(numbers()));
    }
}
