//! The section that holds the formats of tracepoints.

use super::Header;
use super::write::Bytes;
use crate::PmuType;
use crate::cursor::{Cursor, DecodeError, until_nul};
use crate::tracepoint::Format;

/// perf will not go on without a description of ftrace's pages, although samples have none.
const PAGE_FORMAT: &str = "\tfield: u64 timestamp;\toffset:0;\tsize:8;\tsigned:0;\n\tfield: \
                           local_t commit;\toffset:8;\tsize:8;\tsigned:1;\n\tfield: int \
                           overwrite;\toffset:8;\tsize:1;\tsigned:1;\n\tfield: char \
                           data;\toffset:16;\tsize:4080;\tsigned:1;\n";

fn skip_text(cursor: &mut Cursor<'_>) -> Result<(), DecodeError> {
    cursor.bytes(until_nul(cursor.0).len() as u64 + 1).map(drop)
}

fn sized<'a>(cursor: &mut Cursor<'a>) -> Result<&'a [u8], DecodeError> {
    let size = cursor.u64()?;
    cursor.bytes(size)
}

pub fn formats(cursor: &mut Cursor<'_>) -> Result<Vec<Format>, DecodeError> {
    skip_text(cursor)?;
    let _byte_order_and_sizes = cursor.bytes(6)?;
    for _page_and_event_headers in 0..2 {
        skip_text(cursor)?;
        sized(cursor)?;
    }
    let mut formats = Vec::new();
    let mut read_system = |cursor: &mut Cursor<'_>| {
        for _ in 0..cursor.u32()? {
            formats.extend(Format::parse(&String::from_utf8_lossy(sized(cursor)?)));
        }
        Ok(())
    };
    read_system(cursor)?;
    for _ in 0..cursor.u32()? {
        skip_text(cursor)?;
        read_system(cursor)?;
    }
    Ok(formats)
}

pub fn write(header: &Header, out: &mut Bytes) {
    let sized = |out: &mut Bytes, text: &str| {
        out.words([text.len() as u64]).raw(text.as_bytes());
    };
    out.raw(b"\x17\x08\x44tracing0.6\0\0\x08").u32(4096).raw(b"header_page\0");
    sized(out, PAGE_FORMAT);
    out.raw(b"header_event\0").words([0]).u32(0).u32(header.formats.len() as u32);
    for format in &header.formats {
        let mut events = header.events.iter().filter(|event| event.attr.pmu == PmuType::TRACEPOINT);
        let name = events
            .find(|event| event.attr.config[0] == format.id)
            .and_then(|event| event.name.as_ref());
        let system = name.and_then(|name| name.split([':', '\0']).next()).unwrap_or_default();
        out.raw(system.as_bytes()).raw(b"\0").u32(1);
        sized(out, &format.text);
    }
    // No kernel symbols, printk formats or command lines.
    out.u32(0).u32(0).words([0]);
}
