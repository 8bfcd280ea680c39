//! Where the running kernel keeps a sample's fields, from its BTF.

/// Byte offsets in `perf_sample_data`, unless said otherwise.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KernelLayout {
    /// The type id of `bpf_cast_to_kern_ctx`.
    pub cast_function: u32,
    /// The offset of `data` in `bpf_perf_event_data_kern`.
    pub sample_data: i16,
    pub ip: i16,
    pub id: i16,
    pub task: i16,
    pub cpu: i16,
    pub time: i16,
    pub address: i16,
    pub period: i16,
    pub transaction: i16,
    pub weight: i16,
    pub data_source: i16,
    pub physical_address: i16,
    pub code_page_size: i16,
    pub data_page_size: i16,
}

const MAGIC_AND_VERSION: [u8; 3] = [0x9f, 0xeb, 1];
const STRUCT: u32 = 4;
const FUNCTION: u32 = 12;

fn word(bytes: &[u8], index: usize) -> Option<u32> {
    bytes.as_chunks().0.get(index).copied().map(u32::from_le_bytes)
}

struct Btf<'a> {
    types: &'a [u8],
    strings: &'a [u8],
}

impl<'a> Btf<'a> {
    fn parse(bytes: &'a [u8]) -> Option<Self> {
        let body = bytes.get(word(bytes, 1)? as usize..)?;
        let section =
            |at| body.get(word(bytes, at)? as usize..)?.get(..word(bytes, at + 1)? as usize);
        let (types, strings) = (section(2)?, section(4)?);
        bytes.starts_with(&MAGIC_AND_VERSION).then_some(Self { types, strings })
    }

    fn is_named(&self, offset: u32, name: &str) -> bool {
        let text = self.strings.get(offset as usize..).unwrap_or_default();
        text.strip_prefix(name.as_bytes()).is_some_and(|rest| rest.first() == Some(&0))
    }

    /// A type's id, and the bytes that follow its header.
    fn find(&self, wanted: u32, name: &str) -> Option<(u32, &'a [u8])> {
        let mut rest = self.types;
        for id in 1.. {
            let info = word(rest, 1)?;
            let (kind, entries) = (info >> 24 & 0x1f, info as usize & 0xffff);
            let size = match kind {
                2 | 7..=12 | 16 | 18 => 0,
                1 | 14 | 17 => 4,
                3 => 12,
                6 | 13 => 8 * entries,
                4 | 5 | 15 | 19 => 12 * entries,
                _ => return None,
            };
            let (body, after) = rest.get(12..)?.split_at_checked(size)?;
            if kind == wanted && self.is_named(word(rest, 0)?, name) {
                return Some((id, body));
            }
            rest = after;
        }
        None
    }

    fn offset(&self, members: &[u8], name: &str) -> Option<i16> {
        let named = |member: &&[u8]| word(member, 0).is_some_and(|at| self.is_named(at, name));
        let bits = word(members.chunks(12).find(named)?, 2)? & 0xff_ffff;
        // Below the maximum, so that the second word of a pair has an offset too.
        i16::try_from(bits / 8).ok().filter(|&offset| offset < i16::MAX - 8)
    }
}

impl KernelLayout {
    /// `None` for a kernel whose BPF programs cannot see a whole sample, as before Linux 6.3.
    pub fn from_btf(bytes: &[u8]) -> Option<Self> {
        let btf = Btf::parse(bytes)?;
        let (_, context) = btf.find(STRUCT, "bpf_perf_event_data_kern")?;
        let (_, sample) = btf.find(STRUCT, "perf_sample_data")?;
        let field = |name| btf.offset(sample, name);
        // This member came with the change that fills the sample before the program runs.
        field("dyn_size")?;
        Some(Self {
            cast_function: btf.find(FUNCTION, "bpf_cast_to_kern_ctx")?.0,
            sample_data: btf.offset(context, "data")?,
            ip: field("ip")?,
            id: field("id")?,
            task: field("tid_entry")?,
            cpu: field("cpu_entry")?,
            time: field("time")?,
            address: field("addr")?,
            period: field("period")?,
            transaction: field("txn")?,
            weight: field("weight")?,
            data_source: field("data_src")?,
            physical_address: field("phys_addr")?,
            code_page_size: field("code_page_size")?,
            data_page_size: field("data_page_size")?,
        })
    }
}
