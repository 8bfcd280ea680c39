//! Symbol names as people read them.

use std::fmt::{self, Write};

const MAX_NAME_BYTES: usize = 2048;
/// A short mangled name can expand to gigabytes.
const MAX_EXPANDED_BYTES: usize = 1 << 20;
const DEEPEST_TEMPLATE: usize = 8;

#[derive(Default)]
struct Bounded(String);

impl Write for Bounded {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        self.0.push_str(text);
        if self.0.len() > MAX_EXPANDED_BYTES { Err(fmt::Error) } else { Ok(()) }
    }
}

/// Puts `…` for template arguments that are nested more than `deepest` times.
fn without_deep_arguments(name: &str, deepest: usize) -> String {
    let (mut short, mut depth) = (String::new(), 0);
    for (at, letter) in name.char_indices() {
        let before = &name[..at];
        let is_operator = match letter {
            '<' => before.ends_with("operator") || before.ends_with("operator<"),
            '>' => {
                ["operator", "operator>", "operator<=", "-"].iter().any(|it| before.ends_with(it))
            }
            _ => false,
        };
        if letter == '>' && !is_operator {
            depth = usize::saturating_sub(depth, 1);
        }
        if depth <= deepest {
            short.push(letter);
        }
        if letter == '<' && !is_operator {
            short.extend((depth == deepest).then_some('…'));
            depth += 1;
        }
    }
    short
}

/// A name ends in its method, so what goes is template arguments, or else its middle.
pub fn shorten(mut name: String) -> String {
    for deepest in (0..=DEEPEST_TEMPLATE).rev() {
        if name.len() <= MAX_NAME_BYTES {
            return name;
        }
        name = without_deep_arguments(&name, deepest);
    }
    if name.len() > MAX_NAME_BYTES {
        let half = MAX_NAME_BYTES / 2 - '…'.len_utf8();
        name.replace_range(
            name.floor_char_boundary(half)..name.ceil_char_boundary(name.len() - half),
            "…",
        );
    }
    name
}

/// Like perf, this leaves out C++ parameters and Rust hashes.
pub fn demangle(symbol: &[u8]) -> String {
    if let Some(target) = symbol.strip_suffix(b"@plt").filter(|target| !target.ends_with(b"@plt")) {
        return demangle(target) + "@plt";
    }
    let symbol = String::from_utf8_lossy(symbol);
    let symbol = symbol.split_once('@').map_or(&*symbol, |(unversioned, _)| unversioned);
    let mut name = Bounded::default();
    let cpp = || symbol.starts_with("_Z").then(|| cpp_demangle::Symbol::new(symbol).ok())?;
    let written = match rustc_demangle::try_demangle(symbol) {
        Ok(rust) => write!(name, "{rust:#}"),
        Err(_) => cpp().map_or(Err(fmt::Error), |cpp| {
            let options = cpp_demangle::DemangleOptions::new().no_params().no_return_type();
            cpp.structured_demangle(&mut name, &options)
        }),
    };
    // The mangled name has the method too.
    shorten(if written.is_ok() { name.0 } else { symbol.to_owned() })
}
