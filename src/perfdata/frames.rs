//! The frames of a sample that the kernel or the CPU recorded.

use crate::cursor::Words;
use crate::record::Mode;

/// `PERF_CONTEXT_*`: entries of a call chain that say whose addresses follow.
mod context {
    pub const KERNEL: u64 = -128i64 as u64;
    pub const USER: u64 = -512i64 as u64;
    pub const USER_DEFERRED: u64 = -640i64 as u64;
    pub const LOWEST: u64 = -4095i64 as u64;
}

/// A branch is its two ends and its flags.
const BRANCH_WORDS: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CodeAddress {
    pub mode: Mode,
    pub address: u64,
    /// It follows a call, so the byte before it tells the function and line.
    pub is_return: bool,
}

/// Otherwise an entry of a chain is padding, or says whose addresses follow.
#[inline(always)]
pub fn is_address(entry: u64) -> bool {
    (1..context::LOWEST).contains(&entry)
}

/// The entries of a chain after the first frame, if that is `leaf` in user space.
#[inline(always)]
pub(crate) fn user_callers(chain: Words<'_>, leaf: u64) -> Option<Words<'_>> {
    let (start, callers) = chain.0.split_first_chunk()?;
    (start.map(u64::from_le_bytes) == [context::USER, leaf] && is_address(leaf)).then_some(Words(callers))
}

/// Leaf first.
pub struct RecordedFrames<'a> {
    chain: &'a [[u8; 8]],
    /// The calls that the CPU recorded. They take the place of the chain's callers in user space.
    calls: Option<&'a [[u8; 8]]>,
    mode: Mode,
    is_return: bool,
}

impl<'a> RecordedFrames<'a> {
    #[inline(always)]
    pub(crate) fn new(mode: Mode, chain: Words<'a>, calls: Option<Words<'a>>) -> Self {
        Self { chain: chain.0, calls: calls.map(|calls| calls.0), mode, is_return: false }
    }

    /// Offers the entries that follow the last frame to `take`, which says how many of them it has taken as callers.
    #[inline(always)]
    pub fn take_callers(&mut self, take: impl FnOnce(Words) -> usize) {
        self.chain = &self.chain[take(Words(self.chain))..];
    }
}

impl Iterator for RecordedFrames<'_> {
    type Item = CodeAddress;

    #[inline(always)]
    fn next(&mut self) -> Option<CodeAddress> {
        while let Some(entry) = self.chain.split_off_first() {
            let mode = match u64::from_le_bytes(*entry) {
                0 => continue,
                address @ ..context::LOWEST => {
                    if self.mode == Mode::User && self.calls.is_some() {
                        self.chain = &[];
                    }
                    let is_return = std::mem::replace(&mut self.is_return, true);
                    return Some(CodeAddress { mode: self.mode, address, is_return });
                }
                context::KERNEL => Mode::Kernel,
                context::USER => Mode::User,
                // What follows is a cookie, not an address.
                context::USER_DEFERRED => break,
                _ => Mode::Other,
            };
            (self.mode, self.is_return) = (mode, false);
        }
        self.chain = &[];
        let from = self.calls.as_mut()?.split_off(..BRANCH_WORDS)?[0];
        Some(CodeAddress { mode: Mode::User, address: u64::from_le_bytes(from), is_return: false })
    }
}
