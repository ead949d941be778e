//! Where a region is: inlining may have copied its labels into several functions.

use iced_x86::Instruction;
use perfql_binary::{Disassembler, Elf, ElfAddress, Listing, Region, cold_parent, falls_through, jump_target};

/// The entry and the code of each function in which the region begins. The likeliest original comes first.
pub fn functions_holding(region: &Region, elf: &Elf, disassembler: &Disassembler) -> Vec<(ElfAddress, Listing)> {
    let holder = |begin: &ElfAddress| {
        let function = disassembler.extent(*begin).map(|extent| ElfAddress(extent.start));
        let parent = elf.function_at(*begin).and_then(|symbol| cold_parent(&symbol.name));
        let parent = parent.and_then(|parent| elf.find_function(parent).ok()).map(|symbol| symbol.address);
        parent.or(function).or_else(|| label_leading_to(*begin, elf, disassembler))
    };
    let mut holders: Vec<ElfAddress> = region.begins.iter().filter_map(holder).collect();
    holders.dedup();
    let mut listings: Vec<_> = holders.into_iter().map(|at| (at, disassembler.function(at))).collect();
    // The smallest is the one that the others inlined.
    listings.sort_by_key(|(at, listing)| {
        (elf.function_at(*at).is_some_and(|f| f.name == "main"), listing.instructions.len())
    });
    listings
}

/// In assembly without `.size`, the nearest global label from which the code runs on to `begin`.
fn label_leading_to(begin: ElfAddress, elf: &Elf, disassembler: &Disassembler) -> Option<ElfAddress> {
    let is_bound = |name: &str| name.ends_with("_begin") || name.ends_with("_end");
    let mut labels = elf.symbols().iter().rev().filter(|symbol| symbol.is_code() && symbol.address <= begin);
    let start =
        labels.find(|label| label.global && !is_bound(&label.name)).filter(|label| label.address < begin)?.address;
    let mut furthest_jump = 0;
    let runs_on = |instruction: Instruction| {
        furthest_jump = jump_target(&instruction).unwrap_or(0).max(furthest_jump);
        falls_through(&instruction) || furthest_jump >= instruction.next_ip()
    };
    disassembler.sweep(start.0..begin.0).all(runs_on).then_some(start)
}
