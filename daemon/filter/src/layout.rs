//! Where the running kernel keeps a sample's fields, from its BTF.

use cgperf_bpf::Btf;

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

impl KernelLayout {
    /// `None` for a kernel whose BPF programs cannot see a whole sample, as before Linux 6.3.
    pub fn from_btf(bytes: &[u8]) -> Option<Self> {
        let btf = Btf::parse(bytes)?;
        let context = btf.find_struct("bpf_perf_event_data_kern")?;
        let sample = btf.find_struct("perf_sample_data")?;
        let field = |name| sample.offset_of(name);
        // This member came with the change that fills the sample before the program runs.
        field("dyn_size")?;
        Some(Self {
            cast_function: btf.function_id("bpf_cast_to_kern_ctx")?,
            sample_data: context.offset_of("data")?,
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
