//! The memory mappings of a live process.

use std::io;
use std::ops::Range;

use nix::unistd::Pid;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mapping {
    pub range: Range<u64>,
    pub readable: bool,
    pub writable: bool,
    pub executable: bool,
    pub shared: bool,
    pub offset: u64,
    /// Major and minor.
    pub device: [u32; 2],
    pub inode: u64,
    /// A path, a name such as `[heap]`, or empty.
    pub name: String,
}

/// In address order.
pub fn mappings(pid: Pid) -> io::Result<Vec<Mapping>> {
    Ok(String::from_utf8_lossy(&std::fs::read(format!("/proc/{pid}/maps"))?).lines().filter_map(parse).collect())
}

/// Where a process's heap ends, or would start if it has none yet.
pub fn heap_end(pid: Pid, mappings: &[Mapping]) -> Option<u64> {
    /// Its position among the fields that follow the state in a `stat` file.
    const START_BRK_FIELD: usize = 43;
    if let Some(heap) = mappings.iter().rfind(|mapping| mapping.name == "[heap]") {
        return Some(heap.range.end);
    }
    crate::threads::state_of(pid.as_raw(), pid.as_raw())?.1.split(' ').nth(START_BRK_FIELD)?.parse().ok()
}

/// Whether the process has advised `MADV_HUGEPAGE` for a mapping. The kernel walks all its page tables to answer.
pub fn asks_for_huge_pages(pid: Pid, mapping: &Mapping) -> io::Result<bool> {
    let details = std::fs::read(format!("/proc/{pid}/smaps"))?;
    let details = String::from_utf8_lossy(&details);
    let mut own = details.lines().skip_while(|line| parse(line).is_none_or(|other| other.range != mapping.range));
    let flags = own.find_map(|line| line.strip_prefix("VmFlags:"));
    Ok(flags.is_some_and(|flags| flags.split(' ').any(|flag| flag == "hg")))
}

fn parse(line: &str) -> Option<Mapping> {
    let hex = |text| u64::from_str_radix(text, 16).ok();
    let mut fields = line.splitn(6, ' ');
    let (start, end) = fields.next()?.split_once('-')?;
    let permissions = fields.next()?;
    Some(Mapping {
        range: hex(start)?..hex(end)?,
        readable: permissions.contains('r'),
        writable: permissions.contains('w'),
        executable: permissions.contains('x'),
        shared: permissions.contains('s'),
        offset: hex(fields.next()?)?,
        device: fields
            .next()?
            .split_once(':')
            .and_then(|(major, minor)| Some([hex(major)? as u32, hex(minor)? as u32]))?,
        inode: fields.next()?.parse().ok()?,
        name: fields.next().unwrap_or_default().trim_start().to_owned(),
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_path_keeps_its_spaces() {
        let mapping = super::parse("1000-3000 r-xp 00002000 fe:00 42      /tmp/my  program").unwrap();
        assert_eq!((mapping.range, mapping.offset, mapping.inode), (0x1000..0x3000, 0x2000, 42));
        assert_eq!((mapping.name.as_str(), mapping.executable, mapping.writable), ("/tmp/my  program", true, false));
    }
}
