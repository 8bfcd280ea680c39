use std::borrow::Cow;

/// Escapes what would break a line, drive a terminal or reorder text. Comms, paths and symbols
/// come from profiled programs, which may put anything in them.
pub fn printable(text: &str) -> Cow<'_, str> {
    let unsafe_to_show = |c: char| {
        c.is_control()
            || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}' | '\u{fffe}' | '\u{ffff}')
    };
    if !text.contains(unsafe_to_show) {
        return text.into();
    }
    text.chars()
        .map(|c| if unsafe_to_show(c) { c.escape_default().to_string() } else { c.into() })
        .collect()
}
