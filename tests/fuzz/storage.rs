#![no_main]

libfuzzer_sys::fuzz_target!(
    init: weirlog::fuzz::STORAGE.plant_seeds(),
    |input: &[u8]| {
        weirlog::fuzz::STORAGE.run(input);
    }
);
