#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    perfql_fuzz::runtime_tables(input);
});
