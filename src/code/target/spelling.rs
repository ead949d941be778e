//! Tells a place in a file from assembly text.

use perfql_base::{Result, expand_home, fail};

#[derive(Debug, PartialEq)]
pub enum TargetSpelling<'a> {
    InFile { file: &'a str, name: &'a str },
    Assembly(&'a str),
}

impl<'a> TargetSpelling<'a> {
    pub fn parse(text: &'a str) -> Result<Self> {
        let text = text.trim();
        // A path may hold colons, so a file that exists settles where it ends.
        let mut splits = text.match_indices(':').map(|(at, _)| (&text[..at], text[at + 1..].trim()));
        let existing = splits.clone().find(|(file, _)| expand_home(file).is_file());
        match existing.or_else(|| splits.next().filter(|(before, after)| looks_like_path(before, after))) {
            Some((file, "")) => fail!("the target '{text}' names no function; write '{file}:FUNCTION'"),
            Some((file, name)) => Ok(Self::InFile { file, name }),
            None if text.is_empty() => fail!("the target is empty; write 'FILE:function', or assembly"),
            None if expand_home(text).is_file() || !text.contains(char::is_whitespace) && has_path_marks(text) => {
                fail!("the target '{text}' names no function; write '{text}:FUNCTION'. symbols('{text}') lists them")
            }
            None => Ok(Self::Assembly(text)),
        }
    }
}

fn has_path_marks(text: &str) -> bool {
    !text.contains([',', ';', '\n', '[', '#']) && (text.contains('/') || text.contains('.') && !text.starts_with('.'))
}

/// Whether `before:after` is a file and a name, not a label or a segment in assembly.
fn looks_like_path(before: &str, after: &str) -> bool {
    let is_one_word = !before.is_empty() && !before.contains(|c: char| c.is_whitespace() || ",;[".contains(c));
    let name_alone = after.split(['(', '<']).next().unwrap_or(after);
    let is_name = !after.contains([';', '\n']) && (!name_alone.contains(' ') || name_alone.contains("operator"));
    has_path_marks(before) && !after.contains([';', '\n']) || is_one_word && is_name
}

/// The two ends of `begin..end`. The dots of a variadic parameter list make no region.
pub fn region_bounds(name: &str) -> Option<(&str, &str)> {
    let is_pair = |at: &usize| !name[..*at].ends_with('.') && !name[at + 2..].starts_with(['.', ')']);
    // Rust's mangling writes `::` as `..`.
    if name.contains('$') {
        return None;
    }
    let at = name.match_indices("..").map(|(at, _)| at).find(is_pair)?;
    Some((name[..at].trim(), name[at + 2..].trim()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_precedes_the_first_colon_decides() {
        for text in
            ["imul rax, rax", "mov rax, fs:[0x28]", "again: dec rcx; jnz again", "1: jmp 1b", "nop", ".byte 0x90"]
        {
            assert_eq!(TargetSpelling::parse(text).unwrap(), TargetSpelling::Assembly(text));
        }
        for (file, name) in [("a.out", "f"), ("prog", "ns::f(int, int)"), ("my dir/p", "a..b"), ("libc.so.6", "strlen")]
        {
            assert_eq!(
                TargetSpelling::parse(&format!("{file}:{name}")).unwrap(),
                TargetSpelling::InFile { file, name }
            );
        }
        for text in ["", "a.out", "a.out:", "./prog"] {
            let cause = if text.is_empty() { "is empty" } else { "names no function" };
            assert!(TargetSpelling::parse(text).unwrap_err().to_string().contains(cause), "{text}");
        }
    }

    #[test]
    fn two_dots_make_a_region() {
        assert_eq!(region_bounds("0x10..0x20"), Some(("0x10", "0x20")));
        assert_eq!(region_bounds("log(char const*, ...)"), None);
        assert_eq!(region_bounds("f.isra.0"), None);
    }
}
