//! The memory of a traced process.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use nix::unistd::Pid;

/// It can be used while the process runs, and usually still after it has crashed.
pub struct Memory(File);

impl Memory {
    pub fn of(task: Pid) -> io::Result<Self> {
        File::options().read(true).write(true).open(format!("/proc/{task}/mem")).map(Self)
    }

    pub fn read(&self, address: u64, buffer: &mut [u8]) -> io::Result<()> {
        self.0.read_exact_at(buffer, address)
    }

    /// Up to `length` bytes: as many as are mapped.
    pub fn read_some(&self, address: u64, length: usize) -> Vec<u8> {
        let mut bytes = vec![0; length];
        let read = self.0.read_at(&mut bytes, address).unwrap_or(0);
        bytes.truncate(read);
        bytes
    }

    /// Writes to read-only memory too. The file behind it stays as it is.
    pub fn write(&self, address: u64, bytes: &[u8]) -> io::Result<()> {
        self.0.write_all_at(bytes, address)
    }
}
