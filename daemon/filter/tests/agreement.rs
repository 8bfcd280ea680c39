//! The evaluator, the compiled program as an independent BPF machine runs it, and the manual.

use std::cell::Cell;

use cgperf_bpf::Assembler;
use cgperf_filter::{Ancestor, Context, Credentials, Filter, KernelLayout, TERMS, Target};
use cgperf_record::{
    Address, Attr, CgroupId, CpuId, DataSource, EventId, Pid, Sample, SampleFields, Tid, Timestamp,
    Weight,
};
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;

const CAST: u32 = 9999;
const WORDS: usize = 16;
const CREDENTIALS: usize = 13;

const SELF: usize = 15;
const LAYOUT: KernelLayout = KernelLayout {
    cast_function: CAST,
    ip: 0,
    id: 8,
    task: 16,
    cpu: 24,
    time: 32,
    address: 40,
    period: 48,
    transaction: 56,
    weight: 64,
    data_source: 72,
    physical_address: 80,
    code_page_size: 88,
    data_page_size: 96,
    sample_data: 8 * SELF as i16,
};

thread_local! {
    /// The memory's address, the credentials, and a bit for each level whose cgroup matches.
    static KERNEL: Cell<(u64, u64, u64)> = const { Cell::new((0, 0, 0)) };
}

fn run_compiled(filter: &Filter, mut words: [u64; WORDS], within: u64) -> bool {
    let cgroups: Vec<_> =
        (0..filter.cgroups.len() as u32).map(|level| Ancestor { level, id: CgroupId(1) }).collect();
    let attr = Attr { fields: SampleFields::all(), ..Attr::default() };
    let mut code = Assembler::default();
    let reject = code.label();
    filter.compile(&mut code, &Target { layout: &LAYOUT, attr: &attr, cgroups: &cgroups }, reject);
    code.exit_with(1);
    code.place(reject);
    code.exit_with(0);
    let mut program = code.finish().instructions;
    // This machine knows helpers but no kernel functions, and the source register tells them apart.
    program.iter_mut().filter(|instruction| instruction[0] == 0x85).for_each(|call| call[1] = 0);
    let memory = vec![0_u8; 8 * WORDS].leak();
    words[SELF] = memory.as_ptr() as u64;
    memory.copy_from_slice(words.map(u64::to_le_bytes).as_flattened());
    KERNEL.set((words[SELF], words[CREDENTIALS], within));
    let mut machine = rbpf::EbpfVmRaw::new(Some(program.as_flattened())).unwrap();
    machine.register_helper(CAST, |_, _, _, _, _| KERNEL.get().0).unwrap();

    machine.register_helper(15, |_, _, _, _, _| KERNEL.get().1).unwrap();
    machine.register_helper(123, |level, _, _, _, _| KERNEL.get().2 >> level & 1).unwrap();
    machine.execute_program(std::hint::black_box(&mut *memory)).unwrap() != 0
}

fn evaluate(filter: &Filter, words: [u64; WORDS], within: u64) -> bool {
    let halves = |word: u64| (word as u32, (word >> 32) as u32);
    let (uid, gid) = halves(words[CREDENTIALS]);
    let sample = Sample {
        ip: Some(Address(words[0])),
        id: Some(EventId(words[1])),
        task: Some((Pid(halves(words[2]).0), Tid(halves(words[2]).1))),
        cpu: Some(CpuId(words[3] as u32)),
        time: Some(Timestamp(words[4])),
        address: Some(Address(words[5])),
        period: Some(words[6]),
        transaction: Some(words[7]),
        weight: Some(Weight::Parts(
            words[8] as u32,
            (words[8] >> 32) as u16,
            (words[8] >> 48) as u16,
        )),
        data_source: Some(DataSource(words[9])),
        physical_address: Some(words[10]),
        code_page_size: Some(words[11]),
        data_page_size: Some(words[12]),
        ..Sample::default()
    };
    filter.accepts(
        &sample,
        Context { credentials: Some(Credentials { uid, gid }), within, ..Context::default() },
    )
}

/// Mostly from a few values, so that `==` often holds.
fn word() -> impl Strategy<Value = u64> {
    prop_oneof![
        0..3_u64,
        select(vec![1 << 32, 1 << 48 | 2 << 32 | 1, 1 << 63, u64::MAX, u32::MAX.into()]),
        any::<u64>()
    ]
}

fn comparison() -> impl Strategy<Value = String> {
    (
        0..TERMS.len(),
        select(vec!["==", "!=", ">", ">=", "<", "<=", "&"]),
        word(),
        any::<Option<usize>>(),
    )
        .prop_map(|(term, operator, value, constant)| {
            let term = &TERMS[term];
            match constant.filter(|_| !term.constants.is_empty()) {
                _ if term.name == "cgroup" => {
                    format!("cgroup {} /a", if value % 2 == 0 { "==" } else { "!=" })
                }
                Some(index) => format!(
                    "{} {operator} {}",
                    term.name,
                    term.constants[index % term.constants.len()].0
                ),
                None => format!("{}{operator}{:#x}", term.name, value & term.maximum()),
            }
        })
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 10_000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn the_evaluator_and_the_compiled_program_agree(
        clauses in prop::collection::vec(prop::collection::vec(comparison(), 1..4), 1..4),
        words in prop::array::uniform16(word()),
        within: u64,
    ) {
        let text = clauses.iter().map(|clause| clause.join(" || ")).collect::<Vec<_>>().join(", ");
        let filter = Filter::parse(&text).unwrap();
        let accepted = evaluate(&filter, words, within);
        prop_assert_eq!(run_compiled(&filter, words, within), accepted, "{}", text);
    }

    #[test]
    fn any_text_is_a_filter_or_gets_a_caret(text in "(ip|cgroup|mem_lvl|l1|0x|[0-9]|[ ,|&=<>!'/é\t]|\\PC){0,12}") {
        prop_assert!(Filter::parse(&text).err().is_none_or(|error| error.to_string().ends_with('^')));
    }
}

fn accepts(text: &str, index: usize, word: u64) -> bool {
    evaluate(
        &Filter::parse(text).unwrap(),
        std::array::from_fn(|at| if at == index { word } else { 0 }),
        0,
    )
}

#[test]
fn or_binds_tighter_than_and() {
    assert_eq!(
        [0, 1, 2, 3, 4].map(|ip| accepts("ip > 0, ip < 3 || ip == 4, ip != 2", 0, ip)),
        [false, true, false, false, true]
    );
    assert!(accepts("\u{feff} Data_PgSz==2m\r\n", 12, 2 << 20));
}

#[test]
fn perfs_faults_are_not_copied() {
    // From a Skylake: a load that hit L1, with a TLB hit in "L1 or L2". Then an unknown level, and FWD.
    let (l1_hit, unknown, forwarded) = (0x10268100142, 15 << 33, 1 << 38);
    let cases = [
        ("mem_lvl == na", l1_hit, false),
        ("mem_lvl == na", unknown, true),
        ("mem_lvl > l1", unknown, false),
        ("mem_snoop == fwd", forwarded, true),
        ("mem_snoop & peer", l1_hit, false),
        ("mem_dtlb == l1_hit", l1_hit, true),
        ("mem_dtlb & l1_miss", l1_hit, false),
    ];
    cases
        .into_iter()
        .for_each(|(text, word, holds)| assert_eq!(accepts(text, 9, word), holds, "{text}"));
}

#[test]
fn a_mistake_gets_carets_and_the_valid_choices() {
    let error = |text: &str| Filter::parse(text).unwrap_err().to_string();
    let expected = "`load` belongs to `mem_op`; `mem_lock` takes a number or one of na, locked\n  mem_lock == load\n              ^^^^";
    assert_eq!(error("mem_lock == load"), expected);
    assert!(error(&["ip > 0"; 65].join(",")).contains("may have 64 comparisons"));
    assert!(error(&" ".repeat(5000)).contains("the limit is 4096"));
}

#[test]
fn the_manual_has_every_term_and_constant() {
    let manual = include_str!("../../../docs/filters.md");
    for term in &TERMS {
        let rows = || {
            manual
                .lines()
                .filter(|line| line.starts_with('|') && line.contains(&format!("`{}`", term.name)))
        };
        let has_all = |row: &str| {
            term.constants.iter().all(|(name, value)| row.contains(&format!("`{name}` {value}")))
        };
        assert!(rows().any(has_all), "{}", term.name);
    }
}

#[test]
fn damaged_btf_gives_no_layout() {
    let header = [0x0001_eb9f_u32, 24, 0, 40, 40, 8].map(u32::to_le_bytes).concat();
    let config = ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    };
    proptest!(config, |(body in prop::collection::vec(0..20_u8, 0..60))| prop_assert_eq!(KernelLayout::from_btf(&[&header[..], &body].concat()), None));
}
