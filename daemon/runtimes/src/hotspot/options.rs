//! Whether compiled code keeps frame pointers, which only the JVM's options say.

const MAX_FILES: usize = 8;

/// What the last of some options to mention `PreserveFramePointer` says. A file of flags has it
/// without `-XX:`.
fn setting(options: &[u8]) -> Option<bool> {
    let lines = options
        .split(|&byte| byte == b'\n')
        .filter(|line| !line.trim_ascii_start().starts_with(b"#"));
    let words = lines.flat_map(|line| line.split(|byte| b" \t\r\"'".contains(byte)));
    words.rev().find_map(|word| match word.strip_prefix(b"-XX:").unwrap_or(word) {
        b"+PreserveFramePointer" => Some(true),
        b"-PreserveFramePointer" => Some(false),
        _ => None,
    })
}

/// The two lists are as /proc has them. Later options win, in the order in which HotSpot reads them.
pub fn preserves_frame_pointer(
    command_line: &[u8],
    environment: &[u8],
    read_file: impl Fn(&[u8]) -> Option<Vec<u8>>,
) -> bool {
    let variable = |start: &[u8]| {
        let value = environment.split(|&byte| byte == 0).find_map(|it| it.strip_prefix(start));
        value.unwrap_or_default().split(u8::is_ascii_whitespace)
    };
    let options = variable(b"JAVA_TOOL_OPTIONS=")
        .chain(variable(b"JDK_JAVA_OPTIONS="))
        .chain(command_line.split(|&byte| byte == 0))
        .chain(variable(b"_JAVA_OPTIONS="));
    let (mut is_preserved, mut files) = (false, 0);
    for option in options {
        let starts = [&b"@"[..], b"-XX:VMOptionsFile=", b"-XX:Flags="];
        let said = match starts.iter().find_map(|start| option.strip_prefix(*start)) {
            Some(path) if files < MAX_FILES => {
                files += 1;
                read_file(path).and_then(|options| setting(&options))
            }
            _ => setting(option),
        };
        is_preserved = said.unwrap_or(is_preserved);
    }
    is_preserved
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_option_wins_wherever_it_is_given() {
        let file = |path: &[u8]| {
            (path == b"options").then(|| {
                b"-Xmx1g \"-XX:+PreserveFramePointer\"\r\n# -XX:-PreserveFramePointer\n".to_vec()
            })
        };
        let cases: [(&[u8], &[u8], bool); 6] = [
            (b"java\0Main\0", b"HOME=/\0", false),
            (b"java\0-XX:+PreserveFramePointer\0Main\0", b"", true),
            (b"java\0Main\0", b"JAVA_TOOL_OPTIONS=-Xmx1g -XX:+PreserveFramePointer\0", true),
            (
                b"java\0-XX:-PreserveFramePointer\0",
                b"JAVA_TOOL_OPTIONS=-XX:+PreserveFramePointer\0",
                false,
            ),
            (b"java\0@options\0Main\0", b"", true),
            (b"java\0@options\0", b"_JAVA_OPTIONS=-XX:-PreserveFramePointer\0", false),
        ];
        for (command_line, environment, expected) in cases {
            assert_eq!(
                preserves_frame_pointer(command_line, environment, file),
                expected,
                "{}",
                command_line.escape_ascii()
            );
        }
    }
}
