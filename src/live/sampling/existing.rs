//! Describes what was already there when sampling began: the kernel, and running processes' threads and code.

use std::fs::File;
use std::io::{BufRead, BufReader};

use perfql_binary::kallsyms_address;
use perfql_linux::maps::mappings;
use perfql_linux::threads::threads_of;
use perfql_linux::{Pid, sysfs};
use perfql_perfdata::{FileId, Synthesizer};

pub fn kernel(records: &mut Synthesizer) {
    // The symbol is among the first lines, and the kernel is slow to print them all.
    let file = File::open("/proc/kallsyms").ok();
    let mut lines = file.into_iter().flat_map(|file| BufReader::new(file).lines().map_while(Result::ok));
    let anchor_in =
        |line: String| ["_text", "_stext"].into_iter().find_map(|name| Some((name, kallsyms_address(&line, name)?)));
    let (anchor, address) = lines.find_map(anchor_in).unwrap_or(("_text", 0));
    records.kernel(anchor, address);
    for line in sysfs::text("/proc/modules").unwrap_or_default().lines() {
        if let [name, size, _, _, _, start, ..] = line.split(' ').collect::<Vec<_>>()[..]
            && let (Ok(size), Ok(start @ 1..)) = (size.parse(), u64::from_str_radix(start.trim_start_matches("0x"), 16))
        {
            records.module(name, start, size);
        }
    }
}

/// Whatever cannot be read has ended meanwhile, or is hidden from this user.
pub fn process(records: &mut Synthesizer, pid: i32, with_data: bool) {
    for thread in threads_of(pid) {
        if let Ok(name) = std::fs::read(format!("/proc/{pid}/task/{thread}/comm")) {
            records.thread(pid, thread.as_raw(), String::from_utf8_lossy(&name).trim_end_matches('\n'));
        }
    }
    for mapping in
        mappings(Pid::from_raw(pid)).unwrap_or_default().into_iter().filter(|mapping| mapping.executable || with_data)
    {
        let name = if mapping.name.is_empty() { "//anon" } else { &mapping.name };
        let file_id = FileId { device: mapping.device, inode: mapping.inode, generation: 0 };
        records.mapping(pid, mapping.range, mapping.offset, file_id, name, mapping.executable);
    }
}
