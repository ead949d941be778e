//! What `.eh_frame` says about x86-64 code. It survives stripping, so it bounds functions that have no symbol.

use std::ops::Range;
use std::sync::OnceLock;

use gimli::{
    BaseAddresses, CfaRule, CieOrFde, EhFrame, EndianSlice, FrameDescriptionEntry, LittleEndian, Pointer, Reader,
};
use gimli::{UnwindContext, UnwindSection, X86_64};
use object::{Object, ObjectSection};

use crate::{Elf, ElfAddress};

type Slice<'a> = EndianSlice<'a, LittleEndian>;

#[derive(Default)]
pub struct Frames<'a> {
    section: &'a [u8],
    bases: BaseAddresses,
    /// Each entry's code and place in the section, in order of address.
    entries: OnceLock<Vec<(Range<u64>, usize)>>,
}

/// The calls in `calls` go to `landing_pad` when an exception passes through them.
#[derive(Clone, Debug)]
pub struct Handler {
    pub calls: Range<u64>,
    pub landing_pad: ElfAddress,
}

impl<'a> Frames<'a> {
    pub(crate) fn of(elf: &'a Elf) -> Self {
        let place = elf.object().and_then(|file| file.section_by_name(".eh_frame").map(|s| (s.address(), s.size())));
        let (address, size) = place.unwrap_or_default();
        let section =
            elf.bytes_at(ElfAddress(address)).and_then(|bytes| bytes.get(..size as usize)).unwrap_or_default();
        Self { section, bases: BaseAddresses::default().set_eh_frame(address), entries: OnceLock::new() }
    }

    fn entries(&self) -> &[(Range<u64>, usize)] {
        self.entries.get_or_init(|| {
            let table = EhFrame::new(self.section, LittleEndian);
            let (mut entries, mut reader) = (Vec::new(), table.entries(&self.bases));
            while let Ok(Some(entry)) = reader.next() {
                if let CieOrFde::Fde(partial) = entry
                    && let Ok(entry) = partial.parse(EhFrame::cie_from_offset)
                    && entry.len() > 0
                    // A signal trampoline is no function, and its entry starts a byte early, in the padding.
                    && !entry.is_signal_trampoline()
                {
                    entries.push((entry.initial_address()..entry.end_address(), entry.offset()));
                }
            }
            entries.sort_unstable_by_key(|(code, _)| code.start);
            entries
        })
    }

    pub fn ranges(&self) -> impl Iterator<Item = Range<u64>> {
        self.entries().iter().map(|(code, _)| code.clone())
    }

    fn find(&self, address: ElfAddress) -> Option<&(Range<u64>, usize)> {
        let after = self.entries().partition_point(|(code, _)| code.start <= address.0);
        self.entries()[..after].last().filter(|(code, _)| code.contains(&address.0))
    }

    fn entry(&self, address: ElfAddress) -> Option<FrameDescriptionEntry<Slice<'a>>> {
        let offset = gimli::EhFrameOffset(self.find(address)?.1);
        EhFrame::new(self.section, LittleEndian).fde_from_offset(&self.bases, offset, EhFrame::cie_from_offset).ok()
    }

    /// The function, or the part of one, that holds `address`.
    pub(crate) fn around(&self, address: ElfAddress) -> Option<Range<u64>> {
        self.find(address).map(|(code, _)| code.clone())
    }

    /// Whether the entry for `second` was written straight after that for `first`.
    pub(crate) fn are_consecutive(&self, first: ElfAddress, second: ElfAddress) -> bool {
        const LENGTH_FIELD: usize = 4;
        let end = self.entry(first).map(|entry| entry.offset() + LENGTH_FIELD + entry.entry_len());
        end.is_some() && end == self.find(second).map(|(_, offset)| *offset)
    }

    /// Whether the top of the stack is the return address when `address` is reached, as at a function's entry.
    pub fn is_frameless(&self, address: ElfAddress) -> Option<bool> {
        let (table, mut context) = (EhFrame::new(self.section, LittleEndian), UnwindContext::new());
        let row = self.entry(address)?.unwind_info_for_address(&table, &self.bases, &mut context, address.0).ok()?;
        Some(*row.cfa() == CfaRule::RegisterAndOffset { register: X86_64::RSP, offset: 8 })
    }

    /// The exception handlers of the code around `address`, from its call-site table (Itanium C++ ABI).
    pub fn handlers(&self, elf: &Elf, address: ElfAddress) -> Vec<Handler> {
        let read = || {
            let entry = self.entry(address)?;
            let Pointer::Direct(table) = entry.lsda()? else { return None };
            read_handlers(EndianSlice::new(elf.bytes_at(ElfAddress(table))?, LittleEndian), entry.initial_address())
                .ok()
        };
        read().unwrap_or_default()
    }
}

fn read_handlers(mut table: Slice, function: u64) -> gimli::Result<Vec<Handler>> {
    if table.read_u8()? != gimli::DW_EH_PE_omit.0 {
        return Ok(Vec::new());
    }
    if table.read_u8()? != gimli::DW_EH_PE_omit.0 {
        table.read_uleb128()?;
    }
    let is_uleb = table.read_u8()? == gimli::DW_EH_PE_uleb128.0;
    let length = table.read_uleb128()?;
    let (mut sites, mut handlers) = (table.split(length as usize)?, Vec::new());
    while !sites.is_empty() {
        let mut field = || if is_uleb { sites.read_uleb128() } else { sites.read_u32().map(u64::from) };
        let (start, length, pad) = (function.wrapping_add(field()?), field()?, field()?);
        sites.read_uleb128()?;
        if pad != 0 {
            handlers.push(Handler {
                calls: start..start.wrapping_add(length),
                landing_pad: ElfAddress(function.wrapping_add(pad)),
            });
        }
    }
    Ok(handlers)
}
