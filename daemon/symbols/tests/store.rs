//! What the store shares, keeps and loads again, with files in memory and a clock that the test moves.

use std::cell::Cell;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use cgperf_record::{BuildId, FileOffset};
use cgperf_symbols::{
    Contents, FileError, FileKey, Opener, Roots, Scope, Shortfall, Store, Tables,
};

const CODE: u64 = 0x1000;
const FUNCTIONS: u64 = 2000;

/// An x86-64 program whose functions, of 16 bytes each, are named `{prefix}{number}`.
fn elf_with(prefix: &str) -> Vec<u8> {
    let words =
        |words: &[u64]| words.iter().flat_map(|word| word.to_le_bytes()).collect::<Vec<_>>();
    let mut strings = b"\0.symtab\0.strtab\0.text\0".to_vec();
    let mut symbols = vec![0; 24];
    for number in 0..FUNCTIONS {
        // A global function in the third section.
        symbols.extend(words(&[
            strings.len() as u64 | 0x12 << 32 | 3 << 48,
            CODE + 16 * number,
            16,
        ]));
        strings.extend(format!("{prefix}{number}\0").bytes());
    }
    let symbols_at = CODE + 16 * FUNCTIONS;
    let sections_at = symbols_at + symbols.len() as u64;
    let strings_at = sections_at + 4 * 64;
    let mut file = b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0".to_vec();
    file.extend(words(&[
        3 | 62 << 16 | 1 << 32,
        CODE,
        64,
        sections_at,
        64 << 32 | 56 << 48,
        1 | 64 << 16 | 4 << 32 | 2 << 48,
    ]));
    file.extend(words(&[1 | 5 << 32, CODE, CODE, CODE, 16 * FUNCTIONS, 16 * FUNCTIONS, 0x1000]));
    file.resize(symbols_at as usize, 0);
    file.extend(&symbols);
    file.extend([0; 64]);
    file.extend(words(&[1 | 2 << 32, 0, 0, symbols_at, symbols.len() as u64, 2 | 1 << 32, 8, 24]));
    file.extend(words(&[9 | 3 << 32, 0, 0, strings_at, strings.len() as u64, 0, 1, 0]));
    file.extend(words(&[17 | 1 << 32, 6, CODE, CODE, 16 * FUNCTIONS, 0, 16, 0]));
    file.extend(strings);
    file
}

struct Program {
    key: FileKey,
    bytes: Arc<Vec<u8>>,
    opens: Cell<u32>,
    is_out_of_descriptors: Cell<bool>,
}

impl Opener for Program {
    fn open(&self) -> Result<Arc<dyn Contents>, FileError> {
        if self.is_out_of_descriptors.get() {
            return Err(FileError::Passing);
        }
        self.opens.set(self.opens.get() + 1);
        Ok(self.bytes.clone())
    }

    fn path(&self) -> &Path {
        Path::new("/program")
    }

    fn roots(&self) -> Roots {
        Roots::default()
    }
}

impl Program {
    /// Each number stands for another file.
    fn new(number: u8, prefix: &str) -> Self {
        let key = FileKey::Build(Scope::Live, BuildId::new(&[number; 20]));
        Self {
            key,
            bytes: Arc::new(elf_with(prefix)),
            opens: Cell::new(0),
            is_out_of_descriptors: Cell::new(false),
        }
    }

    fn seventh_function(&self, store: &Store) -> Result<String, Shortfall> {
        let load = |need| store.load(&self.key, need, self);
        let tables = Tables::new(store, &self.key, &load);
        let name = tables.name("/program", FileOffset(CODE + 7 * 16 + 3), false);
        tables.shortfall().map_or_else(|| Ok(name.unwrap().calls.remove(0).function.unwrap()), Err)
    }
}

fn bytes_for_one() -> usize {
    let store = Store::new(1 << 30, None);
    Program::new(0, "a").seventh_function(&store).unwrap();
    store.bytes()
}

#[test]
fn forty_copies_of_a_program_share_one_table() {
    let store = Store::new(1 << 30, None);
    for number in 0..40 {
        assert_eq!(Program::new(number, "a").seventh_function(&store).as_deref(), Ok("a7"));
    }
    // Each further file costs only its link to the table.
    assert_eq!(store.bytes(), bytes_for_one() + 39 * 256);
}

#[test]
fn a_file_with_the_same_size_and_headers_keeps_its_own_names() {
    let store = Store::new(1 << 30, None);
    let names =
        [Program::new(1, "a"), Program::new(2, "b")].map(|it| it.seventh_function(&store).unwrap());
    assert_eq!(names, ["a7", "b7"]);
}

#[test]
fn with_more_in_use_than_fits_one_table_is_loaded_a_second_and_the_rest_are_marked() {
    let (now, budget) = (Arc::new(Mutex::new(Instant::now())), bytes_for_one() * 21 / 2);
    let clock = now.clone();
    let store = Store::with_clock(budget, None, Box::new(move || *clock.lock().unwrap()));
    let programs: Vec<_> =
        (b'a'..=b't').map(|letter| Program::new(letter, &char::from(letter).to_string())).collect();
    let opens = || programs.iter().map(|it| it.opens.get()).sum::<u32>();
    let look_up_all = || programs.iter().map(|it| it.seventh_function(&store)).collect::<Vec<_>>();
    assert!(look_up_all().iter().all(Result::is_ok));
    assert_eq!(opens(), 20);
    for second in 1..=30 {
        *now.lock().unwrap() += Duration::from_secs(1);
        for _ in 0..10 {
            assert!(look_up_all().contains(&Err(Shortfall::NoRoom)));
        }
        assert_eq!(opens(), 20 + second);
        assert!(store.bytes() <= budget);
    }
    store.tidy(budget * 3);
    assert!(look_up_all().iter().all(Result::is_ok));
}

#[test]
fn a_passing_failure_is_told_and_not_remembered() {
    let (store, program) = (Store::new(1 << 30, None), Program::new(1, "a"));
    program.is_out_of_descriptors.set(true);
    assert_eq!(program.seventh_function(&store), Err(Shortfall::Failing));
    program.is_out_of_descriptors.set(false);
    assert_eq!(program.seventh_function(&store).as_deref(), Ok("a7"));
}
