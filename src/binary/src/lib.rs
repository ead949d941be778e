//! Internal to perfql: ELF, DWARF, labels and disassembly, read from bytes.
