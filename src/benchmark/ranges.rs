//! Sets of addresses, as sorted lists of ranges.

use std::ops::Range;

pub type Ranges = Vec<Range<u64>>;

/// Sorted, with those that touch or overlap joined.
pub fn merged(mut ranges: Ranges) -> Ranges {
    ranges.retain(|range| !range.is_empty());
    ranges.sort_by_key(|range| range.start);
    ranges.dedup_by(|next, kept| {
        let joins = next.start <= kept.end;
        if joins {
            kept.end = kept.end.max(next.end);
        }
        joins
    });
    ranges
}

/// Widened to whole multiples of `unit`.
pub fn widened(ranges: &[Range<u64>], unit: u64) -> Ranges {
    let whole = |range: &Range<u64>| range.start / unit * unit..range.end.saturating_add(unit - 1) / unit * unit;
    merged(ranges.iter().filter(|range| !range.is_empty()).map(whole).collect())
}

/// The addresses of `ranges` that are not in `others`.
pub fn without(ranges: &[Range<u64>], others: &[Range<u64>]) -> Ranges {
    let (others, mut rest) = (merged(others.into()), Vec::new());
    for range in merged(ranges.into()) {
        let mut start = range.start;
        let first = others.partition_point(|other| other.end <= start);
        for other in others[first..].iter().take_while(|other| other.start < range.end) {
            rest.push(start..other.start);
            start = other.end;
        }
        rest.push(start..range.end);
    }
    merged(rest)
}

/// The addresses that are in both.
pub fn within(ranges: &[Range<u64>], others: &[Range<u64>]) -> Ranges {
    without(ranges, &without(ranges, others))
}

pub fn overlap(one: &Range<u64>, other: &Range<u64>) -> bool {
    one.start < other.end && other.start < one.end
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sets_are_joined_cut_and_intersected() {
        assert_eq!(merged(vec![8..12, 0..4, 3..6, 6..7, 20..20]), [0..7, 8..12]);
        assert_eq!(without(&[0..10, 20..30], &[2..4, 8..22, 40..50]), [0..2, 4..8, 22..30]);
        assert_eq!(within(&[0..10, 20..30], &[2..4, 8..22, 40..50]), [2..4, 8..10, 20..22]);
        assert_eq!(widened(&[1..2, 130..193], 64), [0..64, 128..256]);
    }
}
