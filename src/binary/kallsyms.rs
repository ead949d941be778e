//! The text of `/proc/kallsyms`. Few of its lines are ever needed, so at first only their addresses are read.

use std::ops::Range;

/// The last function of a module is followed by a gap of unknown size.
const MAX_FUNCTION_BYTES: u64 = 1 << 18;

pub struct Kallsyms {
    text: String,
    /// In order of address. There are none if the file hides addresses.
    lines: Vec<Line>,
    /// The kernel's own image. Modules and BPF programs lie outside it, and elsewhere after each boot.
    pub image: Range<u64>,
}

struct Line {
    address: u64,
    /// Where it starts in the text.
    offset: u32,
    may_be_in_image: bool,
}

impl Kallsyms {
    /// `None` if it has no function, or hides their addresses.
    pub fn parse(text: String) -> Option<Self> {
        let (bytes, mut lines, mut start) = (text.as_bytes(), Vec::new(), 0);
        for end in memchr::memchr_iter(b'\n', bytes).chain([bytes.len()]) {
            let line = &bytes[start..end];
            if let Some((address @ 1.., [b' ', kind, _, ..])) = leading_hex(line) {
                let may_be_in_image = is_code(*kind) && !line.ends_with(b"]");
                lines.push(Line { address, offset: start.try_into().ok()?, may_be_in_image });
            }
            start = end + 1;
        }
        lines.sort_by_key(|line| line.address);
        let mut kallsyms = Self { text, lines, image: 0..0 };
        kallsyms.lines.iter().find_map(|line| kallsyms.find(line.address))?;
        let own = kallsyms.lines.iter().filter(|line| line.may_be_in_image);
        let mut functions = own.filter_map(|line| Some(kallsyms.find(line.address)?.1));
        if let Some(first) = functions.next() {
            kallsyms.image = first.start..functions.next_back().map_or(first.end, |last| last.end);
        }
        Some(kallsyms)
    }

    /// The function at an address, and its extent, which reaches to the next symbol.
    pub fn find(&self, address: u64) -> Option<(&str, Range<u64>)> {
        let (before, after) = self.lines.split_at(self.lines.partition_point(|line| line.address <= address));
        let aliases = before.chunk_by(|a, b| a.address == b.address).next_back()?;
        let symbols = aliases.iter().filter_map(|line| self.text[line.offset as usize..].lines().next());
        let functions = symbols.filter_map(KernelSymbol::parse).filter(KernelSymbol::is_function);
        let best = functions.max_by_key(KernelSymbol::rank)?;
        let next = after.first().map_or(u64::MAX, |next| next.address);
        let extent = best.address..next.min(best.address.saturating_add(MAX_FUNCTION_BYTES));
        extent.contains(&address).then_some((best.name, extent))
    }

    pub fn address_of(&self, name: &str) -> Option<u64> {
        kallsyms_address(&self.text, name)
    }
}

/// The number that some bytes start with, and the bytes after it.
#[inline]
fn leading_hex(bytes: &[u8]) -> Option<(u64, &[u8])> {
    const MAX_DIGITS: usize = 16;
    // Testing all sixteen without a branch takes a few vector instructions.
    let is_full = |digits: &[u8; MAX_DIGITS]| digits.iter().fold(true, |all, digit| all & digit.is_ascii_hexdigit());
    if let Some((digits, rest)) = bytes.split_first_chunk()
        && is_full(digits)
    {
        let digits = u128::from_be_bytes(*digits);
        return Some((value_of_eight((digits >> 64) as u64) << 32 | value_of_eight(digits as u64), rest));
    }
    let (digits, rest) = bytes.split_at(bytes.iter().position(|byte| !byte.is_ascii_hexdigit())?);
    Some((u64::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()?, rest))
}

/// Of eight hexadecimal digits, the first in the highest byte. Each step joins pairs of neighbours.
#[inline]
fn value_of_eight(digits: u64) -> u64 {
    const ONES: u64 = 0x0101_0101_0101_0101;
    let nibbles = (digits & (0xf * ONES)) + 9 * (digits >> 6 & ONES);
    let bytes = (nibbles | nibbles >> 4) & 0x00ff_00ff_00ff_00ff;
    let halves = (bytes | bytes >> 8) & 0x0000_ffff_0000_ffff;
    (halves | halves >> 16) & 0xffff_ffff
}

fn is_code(kind: u8) -> bool {
    matches!(kind, b't' | b'T' | b'w' | b'W')
}

/// The address of one symbol in the text of `/proc/kallsyms`.
pub fn kallsyms_address(text: &str, name: &str) -> Option<u64> {
    text.lines().filter_map(KernelSymbol::parse).find(|symbol| symbol.name == name).map(|symbol| symbol.address)
}

struct KernelSymbol<'a> {
    address: u64,
    kind: u8,
    name: &'a str,
}

impl<'a> KernelSymbol<'a> {
    /// `ADDRESS KIND name`, then a tab and the module if it is in one.
    fn parse(line: &'a str) -> Option<Self> {
        let digits = line.bytes().position(|byte| byte == b' ')?;
        let name = line.get(digits + 3..)?;
        let name = if name.ends_with(']') { name.split('\t').next()? } else { name };
        let address = u64::from_str_radix(&line[..digits], 16).ok()?;
        Some(Self { address, kind: line.as_bytes()[digits + 1], name })
    }

    fn is_function(&self) -> bool {
        is_code(self.kind) && !matches!(self.name, "_etext" | "_einittext")
    }

    /// Among aliases perf prefers strong, then global, then fewer underscores, then longer names. A system call's
    /// entry for 32-bit programs comes last, since few programs are.
    fn rank(&self) -> impl Ord + use<> {
        let underscores = self.name.bytes().take_while(|&byte| byte == b'_').count();
        let is_for_32_bits = self.name.starts_with("__ia32_");
        (!is_for_32_bits, self.kind != b'W', self.kind == b'T', std::cmp::Reverse(underscores), self.name.len())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_kernel_function_reaches_to_the_next_symbol() {
        let text = "1000 T _text\n1000 T startup\n9000 t probe\t[module]\n1040 t helper\n1080 D data\n";
        let kallsyms = Kallsyms::parse(text.into()).unwrap();
        let names = [0x103f, 0x1040, 0x1080, 0x9001].map(|address| kallsyms.find(address));
        let probe = ("probe", 0x9000..0x9000 + MAX_FUNCTION_BYTES);
        assert_eq!(names, [Some(("startup", 0x1000..0x1040)), Some(("helper", 0x1040..0x1080)), None, Some(probe)]);
        assert_eq!((kallsyms.address_of("_text"), kallsyms.image), (Some(0x1000), 0x1000..0x1080));
        assert!(Kallsyms::parse("0000 T _text\n0000 t hidden\n".into()).is_none());
    }

    #[test]
    fn a_system_call_is_not_named_by_its_32_bit_alias() {
        let text = ["t __do_sys_getpid", "T __ia32_sys_getpid", "T __x64_sys_getpid"];
        let kallsyms = Kallsyms::parse(text.map(|rest| format!("ffffffff8100aB00 {rest}\r\n")).concat()).unwrap();
        assert_eq!(kallsyms.find(0xffff_ffff_8100_ab00).unwrap().0, "__x64_sys_getpid");
    }
}
