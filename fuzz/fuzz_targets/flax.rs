#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| steadygraph_fuzz::flax(bytes));
