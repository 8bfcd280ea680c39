//! Symbol names as people read them.

use std::fmt::{self, Write};

/// A short mangled name can expand to gigabytes.
const MAX_NAME_BYTES: usize = 2048;

#[derive(Default)]
struct Bounded(String);

impl Write for Bounded {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        let fits = text.floor_char_boundary(MAX_NAME_BYTES.saturating_sub(self.0.len()));
        self.0.push_str(&text[..fits]);
        if fits < text.len() { Err(fmt::Error) } else { Ok(()) }
    }
}

/// Like perf, this leaves out C++ parameters and Rust hashes.
pub fn demangle(symbol: &[u8]) -> String {
    if let Some(target) = symbol.strip_suffix(b"@plt").filter(|target| !target.ends_with(b"@plt")) {
        return demangle(target) + "@plt";
    }
    let symbol = String::from_utf8_lossy(symbol);
    let symbol = symbol.split_once('@').map_or(&*symbol, |(unversioned, _)| unversioned);
    let mut name = Bounded::default();
    let cpp = || cpp_demangle::Symbol::new(symbol).ok().filter(|_| symbol.starts_with("_Z"));
    let written = match rustc_demangle::try_demangle(symbol) {
        Ok(rust) => write!(name, "{rust:#}"),
        Err(_) => cpp().map_or(Err(fmt::Error), |cpp| {
            let options = cpp_demangle::DemangleOptions::new().no_params().no_return_type();
            cpp.structured_demangle(&mut name, &options)
        }),
    };
    match written {
        Ok(()) => name.0,
        Err(_) if name.0.len() > MAX_NAME_BYTES - 4 => name.0 + "…",
        Err(_) => symbol[..symbol.floor_char_boundary(MAX_NAME_BYTES)].to_owned(),
    }
}
