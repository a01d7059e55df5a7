#![no_main]

libfuzzer_sys::fuzz_target!(
    init: weirlog::fuzz::REQUESTS.plant_seeds(),
    |input: &[u8]| {
        weirlog::fuzz::REQUESTS.run(input);
    }
);
