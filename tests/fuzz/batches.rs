#![no_main]

libfuzzer_sys::fuzz_target!(
    init: weirlog::fuzz::BATCHES.plant_seeds(),
    |input: &[u8]| {
        weirlog::fuzz::BATCHES.run(input);
    }
);
