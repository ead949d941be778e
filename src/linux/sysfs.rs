//! The small text files of /sys and /proc.

use std::fs;
use std::path::{Path, PathBuf};
use std::str::FromStr;

/// A file's trimmed text, or `None` where it is absent or unreadable.
pub fn text(path: impl AsRef<Path>) -> Option<String> {
    // A thread's name is cut at a number of bytes, and so need not be UTF-8.
    fs::read(path).ok().map(|bytes| String::from_utf8_lossy(&bytes).trim().to_owned())
}

pub fn number<T: FromStr>(path: impl AsRef<Path>) -> Option<T> {
    text(path)?.parse().ok()
}

/// A list of CPUs or nodes in the kernel's form: `0-3,8`.
pub fn list(path: impl AsRef<Path>) -> Option<Vec<usize>> {
    let mut all = Vec::new();
    for part in text(path)?.split(',').filter(|part| !part.is_empty()) {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        all.extend(first.parse::<usize>().ok()?..=last.parse().ok()?);
    }
    Some(all)
}

/// A folder's entries as name and path, sorted. Empty where it cannot be read.
pub fn entries(folder: impl AsRef<Path>) -> Vec<(String, PathBuf)> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut all: Vec<_> = entries.map(|e| (e.file_name().to_string_lossy().into_owned(), e.path())).collect();
    all.sort();
    all
}

/// The value on the first `key: value` line, as in /proc/cpuinfo and /proc/PID/status.
pub fn field<'a>(text: &'a str, key: &str) -> Option<&'a str> {
    text.lines().filter_map(|line| line.split_once(':')).find(|(name, _)| name.trim() == key).map(|(_, v)| v.trim())
}

pub fn paranoid_level() -> Option<i32> {
    number("/proc/sys/kernel/perf_event_paranoid")
}

pub fn kernel_release() -> Option<String> {
    text("/proc/sys/kernel/osrelease")
}

pub fn is_kernel_before(major: u32, minor: u32) -> bool {
    let numbers = |release: String| release.split(['.', '-']).map_while(|part| part.parse().ok()).collect::<Vec<u32>>();
    kernel_release().is_some_and(|release| numbers(release) < vec![major, minor])
}

pub fn host_name() -> Option<String> {
    text("/proc/sys/kernel/hostname")
}

pub fn ignores_signal(number: i32) -> bool {
    let status = text("/proc/self/status").unwrap_or_default();
    let ignored = field(&status, "SigIgn").and_then(|mask| u64::from_str_radix(mask, 16).ok());
    ignored.is_some_and(|mask| mask >> (number - 1) & 1 == 1)
}
