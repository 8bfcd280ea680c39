//! Names for kernel addresses.

use std::io::BufRead;
use std::ops::Range;

use cgperf_record::Address;

use crate::table::{Symbol, SymbolTable};

#[derive(Debug, Default)]
pub struct KernelSymbols {
    table: SymbolTable,
    /// The kernel's own text, then each module's memory.
    pub parts: Vec<(Range<u64>, String)>,
    /// The address of `_text`, which on some architectures lies before `_stext`.
    image_start: u64,
}

/// A symbol's address, kind and name. `None` where the address is hidden.
pub(crate) fn parse_line(line: &str) -> Option<(u64, &str, &str)> {
    let mut parts = line.split_ascii_whitespace();
    let address = u64::from_str_radix(parts.next()?, 16).ok().filter(|&address| address > 0)?;
    Some((address, parts.next()?, parts.next()?))
}

impl KernelSymbols {
    /// kallsyms has no sizes, so only addresses in the kernel's text or in a module are named:
    /// code made at run time would otherwise take the name of whatever lies before it.
    pub fn read(mut kallsyms: impl BufRead, modules: &str) -> Self {
        // Blocks this large are given back when they are freed, where growing ones would stay in the heap.
        let (mut symbols, mut strings) = (Vec::with_capacity(1 << 18), Vec::with_capacity(8 << 20));
        let mut text = 0..0;
        let mut image_start = 0;
        let mut line = String::new();
        loop {
            line.clear();
            let Ok(1..) = kallsyms.read_line(&mut line) else { break };
            let Some((start, kind, name)) = parse_line(&line) else { continue };
            let rank = match (name, kind) {
                ("_stext", _) => {
                    text.start = start;
                    continue;
                }
                ("_text", _) => {
                    image_start = start;
                    continue;
                }
                ("_etext", _) => {
                    text.end = start;
                    continue;
                }
                (_, "T") => 0,
                (_, "t") => 1,
                (_, "W" | "w") => 2,
                _ => continue,
            };
            symbols.push(Symbol::new(start, 0, strings.len() as u32, rank));
            strings.extend_from_slice(name.as_bytes());
            strings.push(0);
        }
        let modules = modules.lines().filter_map(|line| {
            let [name, size, _, _, _, start, ..] = line.split(' ').collect::<Vec<_>>()[..] else {
                return None;
            };
            let start = u64::from_str_radix(start.strip_prefix("0x")?, 16).ok()?;
            Some((start..start.checked_add(size.parse().ok()?)?, format!("[{name}]")))
        });
        let parts = [(text, "[kernel]".to_owned())].into_iter().chain(modules).collect();
        let mut kernel = Self { parts, image_start, ..Self::default() };
        kernel.table = SymbolTable::new(symbols, &strings, |start| Some(kernel.part(start)?.0.end));
        kernel
    }

    pub fn bytes(&self) -> usize {
        self.table.bytes()
    }

    /// A module's size includes its data, which lies elsewhere, so ranges can overlap.
    fn part(&self, address: u64) -> Option<&(Range<u64>, String)> {
        self.parts
            .iter()
            .filter(|(range, _)| range.contains(&address))
            .max_by_key(|(range, _)| range.start)
    }

    /// The address of a symbol by which a recording says where its kernel was.
    pub fn reference(&self, symbol: &str) -> Option<u64> {
        match symbol {
            "_text" => Some(self.image_start),
            "_stext" => self.parts.first().map(|(text, _)| text.start),
            _ => None,
        }
    }

    /// The kernel or module, the offset in it, and the function.
    pub fn name(&self, address: Address) -> (&str, u64, Option<Vec<u8>>) {
        let Some((range, part)) = self.part(address.0) else {
            return ("[kernel]", address.0, None);
        };
        let symbol = self.table.find(address.0).filter(|symbol| symbol.start >= range.start);
        (part, address.0 - range.start, symbol.map(|symbol| self.table.name(symbol)))
    }
}
