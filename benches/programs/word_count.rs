//! Counts the words of a file in a `HashMap`, a line at a time. With `--cfg timed`, the calls go through the timer.

use std::collections::HashMap;

#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn count_words(counts: &mut HashMap<String, u64>, line: &&str) {
    for word in line.split_whitespace() {
        *counts.entry(word.to_owned()).or_default() += 1;
    }
}

#[cfg(timed)]
#[allow(improper_ctypes)]
unsafe extern "C" {
    // The wrapper passes its arguments on to the function above, so it is as safe to call.
    safe fn count_words_timed(counts: &mut HashMap<String, u64>, line: &&str);
}

fn main() {
    let text = std::fs::read_to_string(std::env::args().nth(1).unwrap()).unwrap();
    let mut counts = HashMap::new();
    for line in text.lines().take(100_000) {
        #[cfg(timed)]
        count_words_timed(&mut counts, &line);
        #[cfg(not(timed))]
        count_words(&mut counts, &line);
    }
    std::hint::black_box(count_words as extern "C" fn(_, _));
    println!("{}", counts.len());
}
