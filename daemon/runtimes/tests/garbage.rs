//! Every walker, on memory that is made to lead it astray. `PROPTEST_CASES` asks for a longer run.
//!
//! Random bytes would stop a walker at its first read. So most words here point to others, or are
//! small enough to be a type, a size or an offset.

use std::cell::Cell;

use cgperf_record::companion::{CapturedFrame, stamp};
use cgperf_record::{Address, Timestamp};
use cgperf_runtimes::{
    AppFrame, BlockedThread, Build, Entry, Memory, NativeCode, NativeFrame, Question, Runtime,
    Walker,
};
use cgperf_symbols::{Export, Exports};
use cgperf_unwind::Position;
use fastrand::Rng;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

const START: u64 = 0x10_0000;
const GARBAGE_BYTES: u64 = 16 << 10;
const STACK: u64 = 0x7000_0000;

/// Garbage, and after it what a runtime must have right to be walked at all.
struct Process {
    bytes: Vec<u8>,
    reads: Cell<usize>,
    /// It is gone after so many.
    most_reads: usize,
}

impl Memory for Process {
    fn read(&self, address: u64, into: &mut [u8]) -> Option<()> {
        self.reads.set(self.reads.get() + 1);
        let bytes = self.bytes.get(address.checked_sub(START)? as usize..)?.get(..into.len())?;
        (!self.is_gone()).then(|| into.copy_from_slice(bytes))
    }

    fn is_gone(&self) -> bool {
        self.reads.get() > self.most_reads
    }
}

fn pointer(rng: &mut Rng) -> u64 {
    START + 8 * rng.u64(..GARBAGE_BYTES / 8)
}

impl Process {
    fn new(rng: &mut Rng, mut word: impl FnMut(&mut Rng) -> u64) -> Self {
        let mut any = |rng: &mut Rng| match rng.u8(..40) {
            0 => rng.u64(..),
            1 => u64::MAX - rng.u64(..16),
            _ => word(rng),
        };
        let bytes = (0..GARBAGE_BYTES / 8).flat_map(|_| any(rng).to_le_bytes()).collect();
        Self {
            bytes,
            reads: Cell::new(0),
            most_reads: if rng.bool() { usize::MAX } else { rng.usize(..2000) },
        }
    }

    fn word(&self, address: u64) -> u64 {
        let bytes =
            self.bytes.get(address.wrapping_sub(START) as usize..).and_then(<[u8]>::first_chunk);
        bytes.map_or(0, |bytes| u64::from_le_bytes(*bytes))
    }

    fn put(&mut self, address: u64, words: &[u64]) {
        let bytes = words.iter().flat_map(|word| word.to_le_bytes());
        self.bytes[(address - START) as usize..]
            .iter_mut()
            .zip(bytes)
            .for_each(|(old, new)| *old = new);
    }

    fn append(&mut self, bytes: &[u8]) -> u64 {
        let address = START + self.bytes.len() as u64;
        self.bytes.extend(bytes);
        self.bytes.resize((self.bytes.len() + 128).next_multiple_of(8), 0);
        address
    }

    fn append_words(&mut self, words: &[u64]) -> u64 {
        self.append(&words.iter().flat_map(|word| word.to_le_bytes()).collect::<Vec<_>>())
    }
}

fn exports(symbols: impl IntoIterator<Item = (String, u64, Vec<u8>)>) -> Exports {
    let symbols =
        symbols.into_iter().map(|(name, address, initial)| Export { name, address, initial });
    Exports { symbols: symbols.collect(), ..Exports::default() }
}

/// Returns how many frames got a name.
fn ask(
    build: &Build,
    process: &Process,
    rng: &mut Rng,
    captured: impl Fn(&mut Rng) -> CapturedFrame,
) -> usize {
    let in_stack = |rng: &mut Rng| STACK + 8 * rng.u64(..80);
    let native = |rng: &mut Rng| NativeFrame {
        position: Position {
            instruction: pointer(rng) + rng.u64(..8),
            stack: in_stack(rng),
            frame: if rng.bool() { in_stack(rng) } else { rng.u64(..) },
            link: rng.bool().then(|| pointer(rng)),
            is_interrupted: rng.bool(),
        },
        code: [
            NativeCode::Jit,
            NativeCode::InterpreterLoop,
            NativeCode::Assembly,
            NativeCode::Other,
        ][rng.usize(..4)],
    };
    let question = |rng: &mut Rng| Question {
        natives: (0..rng.usize(..5)).map(|_| native(rng)).collect(),
        time: Timestamp(0),
        is_whole: rng.bool(),
        captured: (0..rng.usize(..8))
            .map(|_| CapturedFrame {
                anchor: Address(in_stack(rng) * rng.u64(..2)),
                ..captured(rng)
            })
            .collect(),
        stack_start: STACK,
        stack: (0..64)
            .flat_map(|_| if rng.u8(..4) == 0 { in_stack(rng) } else { pointer(rng) }.to_le_bytes())
            .collect(),
    };
    let (mut walker, mut named) = (Walker::new(build, 0, Some(Timestamp(0))), 0);
    for _ in 0..3 {
        let questions: Vec<_> = (0..20).map(|_| question(rng)).collect();
        walker.learn(&questions[0].captured, process, Timestamp(0));
        let before = process.reads.get();
        for (answer, question) in
            walker.answer(&questions, process, Timestamp(1)).into_iter().zip(&questions)
        {
            for entry in answer.entries {
                match entry {
                    Entry::Native(index) => assert!(index < question.natives.len()),
                    Entry::App(frame) => {
                        assert_eq!(AppFrame::from_path(&frame.to_path()), Some(frame.clone()));
                        assert!(
                            frame.function.len() < 8192
                                && !frame.function.contains(char::is_control)
                        );
                        named += usize::from(!frame.is_unverified());
                    }
                    Entry::Gap => {}
                }
            }
        }
        assert!(process.reads.get() - before <= 100_000);

        let Some(probe) = build.probe(0) else { continue };
        let own_data = pointer(rng);
        let thread = BlockedThread {
            stack_pointer: STACK,
            stack: &questions[0].stack,
            own_data: own_data..own_data + rng.u64(..GARBAGE_BYTES),
            is_main: rng.bool(),
        };
        let before = process.reads.get();
        let frames = thread.frames(&probe, process, &mut (pointer(rng) * rng.u64(..2)));
        assert!(frames.len() <= BlockedThread::MAX_FRAMES);
        assert!(process.reads.get() - before <= 100_000);
    }
    named
}

fn python(rng: &mut Rng) -> usize {
    const TYPE: u64 = START + GARBAGE_BYTES + 136;
    const ASCII: u64 = 0x64;
    let mut process = Process::new(rng, |rng| {
        [pointer(rng), pointer(rng), rng.u64(..40), ASCII, TYPE][rng.usize(..5)]
    });
    let name = process.append(b"code\0\0\0\0");
    assert_eq!(process.append_words(&[0, 0, 0, name]), TYPE);
    let (minor, [first_line, file, lines]) =
        [(9, [40, 104, 120]), (10, [40, 104, 120]), (11, [72, 112, 136]), (12, [68, 112, 136])]
            [rng.usize(..4)];
    let symbols =
        [("_PyRuntime".into(), START, Vec::new()), ("Py_Version".into(), 0, vec![0, 0, minor, 3])];
    let build = Build::new(Runtime::Python, "python3", &exports(symbols)).unwrap();
    ask(&build, &process, rng, |rng| {
        let code = pointer(rng);
        let word = |offset| process.word(code + offset);
        let hash = process.word(word(file + 8).wrapping_add(24));
        CapturedFrame {
            function: Address(code),
            position: if rng.bool() { code + rng.u64(..400) } else { rng.u64(..) },
            stamp: stamp([word(first_line) & 0xffff_ffff, word(file), word(lines), hash]),
            extra: rng.u32(..),
            anchor: Address(0),
        }
    })
}

const V8: &str = "TaggedSize=8 class_SharedFunctionInfo__name_or_scope_info__=24 class_SharedFunctionInfo__script=40 \
    class_SharedFunctionInfo__flags__=56 class_BytecodeArray__data__=64 class_Code__flags__=52 class_JSFunction__shared__=32 \
    type_SharedFunctionInfo__=130 type_Script__=131 type_ScopeInfo__=132 type_Code__=133 type_InstructionStream__=134 \
    type_BytecodeArray__=135 scopeinfo_idx_first_vars=5 class_InstructionStream__instruction_start__=32 CodeKindBaseline=10 \
    DeoptimizationDataLiteralArrayIndex=3 DeoptimizationDataInliningPositionsIndex=8";

fn node(rng: &mut Rng) -> usize {
    const OBJECT_BYTES: u64 = 96;
    let object = |rng: &mut Rng| START + OBJECT_BYTES * rng.u64(..GARBAGE_BYTES / OBJECT_BYTES) + 1;
    let mut process =
        Process::new(rng, |rng| if rng.u8(..3) == 0 { rng.u64(..12) << 32 } else { object(rng) });
    let types = [8, 8, 0, 9, 10, 11, 13, 130, 130, 130, 131, 131, 131, 132, 133, 134, 135];
    let maps = types.map(|number| process.append_words(&[0, number << 32]) + 1);
    for index in (0..GARBAGE_BYTES / OBJECT_BYTES - 2).rev() {
        let start = START + index * OBJECT_BYTES;
        process.put(start, &[maps[rng.usize(..maps.len())]]);
        if rng.u8(..8) == 0 {
            // Instructions, and the code object that points back to them.
            let code = start + OBJECT_BYTES;
            process.put(start, &[maps[15], code + 1]);
            process.put(code, &[maps[14]]);
            process.put(code + 40, &[start + 32, rng.u64(8..14) << 32, rng.u64(..2000)]);
        }
    }
    let values = V8.split_whitespace().map(|pair| pair.split_once('=').unwrap());
    let values = values.map(|(name, value)| (format!("v8dbg_{name}"), value.parse().unwrap()));
    let all = values.chain([("_ZN2v88internal7Version6major_E".into(), rng.u32(12..=14))]);
    let symbols = all.map(|(name, value)| (name, 0, value.to_le_bytes().into()));
    let build = Build::new(Runtime::Node, "node", &exports(symbols)).unwrap();
    ask(&build, &process, rng, |rng| {
        let shared = object(rng);
        let words = [60, 64].map(|offset| process.word(shared - 1 + offset) & 0xffff_ffff);
        CapturedFrame {
            function: Address(shared),
            position: pointer(rng),
            stamp: stamp(words.into_iter().chain([0])),
            extra: rng.u32(..200),
            anchor: Address(0),
        }
    })
}

/// Each is `type::field:C type@offset`.
const HOTSPOT: &str = "Method::_constMethod:p@8 ConstMethod::_constants:p@8 ConstMethod::_constMethod_size:int@24 \
    ConstMethod::_flags:u2@28 ConstMethod::_code_size:u2@32 ConstMethod::_name_index:u2@34 ConstantPool::_pool_holder:p@24 \
    ConstantPool::_source_file_name_index:u2@54 Klass::_name:p@24 Symbol::_length:u2@4 Symbol::_body:u1@6 \
    VirtualSpace::_low:p@0 VirtualSpace::_high_boundary:p@8 CodeHeap::_memory:p@0 CodeHeap::_segmap:p@16 \
    CodeHeap::_log2_segment_size:int@24 HeapBlock::Header::_used:bool@0 StubQueue::_stub_buffer:p@0 StubQueue::_buffer_limit:int@8 \
    CodeBlob::_name:p@0 CodeBlob::_size:u2@8 CodeBlob::_frame_size:u1@16 CodeBlob::_frame_complete_offset:u1@17 \
    CodeBlob::_code_offset:u1@18 nmethod::_method:p@24 nmethod::_compile_id:int@32 nmethod::_orig_pc_offset:int@36 \
    nmethod::_scopes_pcs_offset:u1@40 nmethod::_dependencies_offset:u2@48 nmethod::_scopes_data_offset:u1@41 \
    nmethod::_metadata_offset:u1@56 nmethod::_deoptimize_offset:u1@57";

fn jvm(rng: &mut Rng) -> usize {
    const NAME: u64 = START + GARBAGE_BYTES;
    const SYMBOL: u64 = NAME + 136;
    let mut process = Process::new(rng, |rng| {
        [pointer(rng), pointer(rng), rng.u64(..600), NAME, SYMBOL][rng.usize(..5)]
    });
    process.append(b"nmethod\0");
    assert_eq!(process.append(b"\0\0\0\0\x03\0a/b"), SYMBOL);
    let segments: Vec<_> =
        (0..GARBAGE_BYTES / 64).map(|_| [0, 0, 1, 3, 0xff][rng.usize(..5)]).collect();
    let segments = process.append(&segments);
    let heap = process.append_words(&[START, START + GARBAGE_BYTES, segments, 6]);
    let interpreter = process.append_words(&[START, 4096]);
    let statics = [
        ("PerfMemory::_start", pointer(rng)),
        ("PerfMemory::_top", pointer(rng)),
        ("CodeCache::_heap", heap),
        ("AbstractInterpreter::_code", interpreter),
        ("StubRoutines::_call_stub_return_address", pointer(rng)),
        ("Abstract_VM_Version::_vm_major_version", 17 + rng.u64(8..=25)),
    ];
    let mut fields = Vec::new();
    let mut add = |process: &mut Process, name: &str, c_type: &str, place: [u64; 3]| {
        let (owner, field) = name.rsplit_once("::").unwrap();
        fields.extend(
            [owner, field, c_type]
                .map(|text| process.append(text.as_bytes()))
                .into_iter()
                .chain(place),
        );
    };
    for (name, value) in statics {
        let address = process.append_words(&[value]);
        add(&mut process, name, "p", [1, 0, address]);
    }
    for field in HOTSPOT.split_whitespace() {
        let (rest, offset) = field.split_once('@').unwrap();
        let (name, c_type) = rest.rsplit_once(':').unwrap();
        add(&mut process, name, c_type, [0, offset.parse().unwrap(), 0]);
    }
    let sizes = [
        ("ConstMethod", 48),
        ("ConstantPool", 72),
        ("HeapBlock", 8),
        ("PcDesc", 16),
        ("nmethod", 64),
    ];
    let types: Vec<_> =
        sizes.iter().flat_map(|(name, size)| [process.append(name.as_bytes()), *size]).collect();
    let tables =
        [("Structs", process.append_words(&fields)), ("Types", process.append_words(&types))];
    let columns = ["TypeName", "FieldName", "TypeString", "IsStatic", "Offset", "Address"];
    let columns =
        (0..).zip(columns).map(|(index, name)| (format!("StructEntry{name}Offset"), 8 * index));
    let others = [
        ("StructEntryArrayStride", 48),
        ("TypeEntryArrayStride", 16),
        ("TypeEntryTypeNameOffset", 0),
        ("TypeEntrySizeOffset", 8),
    ];
    let variables: Vec<_> = columns
        .chain(tables.into_iter().chain(others).map(|(name, value)| (name.into(), value)))
        .collect();
    let symbols = variables.into_iter().map(|(name, value)| {
        (format!("gHotSpotVM{name}"), process.append_words(&[value]), Vec::new())
    });
    let build =
        Build::new(Runtime::Jvm, "libjvm.so", &exports(symbols.collect::<Vec<_>>())).unwrap();
    process.append(&[0; 4096]);
    ask(&build, &process, rng, |_| CapturedFrame::default())
}

/// Otherwise the garbage would test only the first checks.
#[test]
fn garbage_gets_far_enough_to_have_names() {
    for walk in [python, node, jvm] {
        assert!((0..40).map(|seed| walk(&mut Rng::with_seed(seed))).sum::<usize>() > 0);
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn no_memory_makes_a_walker_panic_or_read_without_end(seed: u64) {
        [python, node, jvm].iter().for_each(|walk| _ = walk(&mut Rng::with_seed(seed)));
    }

    #[test]
    fn any_path_is_a_frame_or_is_refused(path in "(\\[python\\] |\\[java\\] |\t|inlined|[0-9]|\\PC){0,12}") {
        if let Some(frame) = AppFrame::from_path(&path) {
            prop_assert_eq!(AppFrame::from_path(&frame.to_path()), Some(frame));
        }
    }
}

#[test]
fn a_runtime_is_told_by_its_files_name() {
    let files = [
        ("/usr/bin/python3.11", Some(Runtime::Python)),
        ("/lib/libpython3.13t.so.1.0", Some(Runtime::Python)),
        ("/usr/libexec/platform-python3.9", Some(Runtime::Python)),
        ("/lib/_json.cpython-311-x86_64-linux-gnu.so", None),
        ("/jdk/lib/server/libjvm.so", Some(Runtime::Jvm)),
        ("/lib/libnode.so.115", Some(Runtime::Node)),
        ("/bin/node_exporter", None),
        ("/bin/node-problem-detector", None),
        ("/sbin/php-fpm8.2", Some(Runtime::Php)),
    ];
    for (path, runtime) in files {
        assert_eq!(Runtime::of_file(path), runtime, "{path}");
    }
}
