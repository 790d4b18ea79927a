//! Tenant files, model configurations and GGUF files.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| verirow::fuzzing::parse_settings(bytes));
