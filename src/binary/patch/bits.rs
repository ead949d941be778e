//! A set of small numbers, as a bit for each. That of a large binary's instructions fits in the CPU's caches.

pub struct Bits(Vec<u64>);

const WORD: usize = u64::BITS as usize;

impl Bits {
    /// For the numbers below `end`.
    pub fn new(end: usize) -> Self {
        Self(vec![0; end.div_ceil(WORD)])
    }

    #[inline]
    pub fn contains(&self, number: usize) -> bool {
        self.0.get(number / WORD).is_some_and(|word| word >> (number % WORD) & 1 == 1)
    }

    /// Says whether it is new.
    #[inline]
    pub fn insert(&mut self, number: usize) -> bool {
        let is_new = !self.contains(number);
        self.0[number / WORD] |= 1 << (number % WORD);
        is_new
    }

    /// In order.
    pub fn iter(&self) -> impl Iterator<Item = usize> {
        self.0.iter().enumerate().flat_map(|(position, &word)| {
            let rests = std::iter::successors(Some(word), |rest| Some(rest & rest.wrapping_sub(1)));
            rests.take_while(|rest| *rest != 0).map(move |rest| position * WORD + rest.trailing_zeros() as usize)
        })
    }
}
