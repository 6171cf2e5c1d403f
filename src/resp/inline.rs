//! Splits an inline request into arguments, with Redis's quoting rules.

/// `None` if the quotes are unbalanced.
pub(super) fn split(mut line: &[u8]) -> Option<Vec<Vec<u8>>> {
    let mut arguments = Vec::new();
    loop {
        let Some(start) = line.iter().position(|&byte| !is_space(byte)) else {
            return Some(arguments);
        };
        line = &line[start..];
        let end = line.iter().position(|byte| b" \t\r\n\"'".contains(byte));
        let mut argument = line.split_off(..end.unwrap_or(line.len()))?.to_vec();
        if let [quote @ (b'"' | b'\''), rest @ ..] = line {
            line = unquote(rest, *quote, &mut argument)?;
            if line.first().is_some_and(|&byte| !is_space(byte)) {
                return None;
            }
        }
        arguments.push(argument);
    }
}

/// Appends the text up to the closing quote, and returns what follows that quote.
fn unquote<'a>(mut text: &'a [u8], quote: u8, out: &mut Vec<u8>) -> Option<&'a [u8]> {
    let hex = |digit: u8| char::from(digit).to_digit(16).map(|value| value as u8);
    loop {
        let (byte, length) = match (quote, text) {
            (_, []) => return None,
            (_, [first, rest @ ..]) if *first == quote => return Some(rest),
            (b'"', [b'\\', b'x', high, low, ..]) if hex(*high).and(hex(*low)).is_some() => {
                (hex(*high)? * 16 + hex(*low)?, 4)
            }
            (b'"', [b'\\', b'n', ..]) => (b'\n', 2),
            (b'"', [b'\\', b'r', ..]) => (b'\r', 2),
            (b'"', [b'\\', b't', ..]) => (b'\t', 2),
            (b'"', [b'\\', b'b', ..]) => (0x08, 2),
            (b'"', [b'\\', b'a', ..]) => (0x07, 2),
            (b'"', [b'\\', escaped, ..]) | (b'\'', [b'\\', escaped @ b'\'', ..]) => (*escaped, 2),
            (_, [byte, ..]) => (*byte, 1),
        };
        out.push(byte);
        text = &text[length..];
    }
}

fn is_space(byte: u8) -> bool {
    matches!(byte, b' ' | b'\t'..=b'\r')
}

#[cfg(test)]
mod tests {
    use super::split;

    #[test]
    fn quotes_and_escapes_follow_redis() {
        let words = split(br#" set  k"\x41\n\q" 'it\'s \n' "" "#).unwrap();
        assert_eq!(words, [&b"set"[..], b"kA\nq", br"it's \n", b""]);
        for unbalanced in [r#"a "b"#, r#""a"b"#, "'a", r#""a\"#] {
            assert_eq!(split(unbalanced.as_bytes()), None, "{unbalanced}");
        }
    }
}
