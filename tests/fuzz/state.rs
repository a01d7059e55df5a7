#![no_main]

libfuzzer_sys::fuzz_target!(
    init: weirlog::fuzz::STATE.plant_seeds(),
    |input: &[u8]| {
        weirlog::fuzz::STATE.run(input);
    }
);
