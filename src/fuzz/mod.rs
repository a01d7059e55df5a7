//! Feeds every parser with bytes that may be anything. None may panic or hang, and each checks what
//! must hold of whatever it accepts.
//!
//! `cargo test` makes a short seeded run, and `tests/long fuzz` a coverage-guided one.

mod batches;
mod http;
mod mqtt;
mod provision;
mod requests;
mod state;
mod storage;
mod syslog;

pub use batches::BATCHES;
pub use requests::REQUESTS;
pub use state::STATE;
pub use storage::STORAGE;

struct Parser {
    /// Returns whether the input was accepted.
    parse: fn(&[u8]) -> bool,
    /// Inputs that it accepts.
    seeds: fn() -> Vec<Vec<u8>>,
}

/// The first byte of an input chooses one of its parsers.
pub struct Target(&'static [Parser]);

impl Target {
    pub fn run(&self, input: &[u8]) -> bool {
        input
            .split_first()
            .is_some_and(|(&choice, rest)| (self.0[usize::from(choice) % self.0.len()].parse)(rest))
    }

    fn seeds(&self) -> Vec<Vec<u8>> {
        let chosen = |(choice, parser): (u8, &Parser)| {
            (parser.seeds)().into_iter().map(move |seed| [vec![choice], seed].concat())
        };
        (0..).zip(self.0).flat_map(chosen).collect()
    }

    /// Writes them to the directory that `WEIRLOG_CORPUS` names, before libFuzzer reads that.
    pub fn plant_seeds(&self) {
        let Some(corpus) = std::env::var_os("WEIRLOG_CORPUS") else { return };
        for (number, seed) in self.seeds().iter().enumerate() {
            let path = std::path::Path::new(&corpus).join(format!("seed-{number}"));
            std::fs::write(path, seed).expect("the corpus is a directory that can be written");
        }
    }
}

/// One input for several records or messages, each after its length.
fn join(parts: &[impl AsRef<[u8]>]) -> Vec<u8> {
    let prefixed = |part: &[u8]| [&(part.len() as u16).to_be_bytes(), part].concat();
    parts.iter().flat_map(|part| prefixed(part.as_ref())).collect()
}

fn split(mut input: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let length = u16::from_be_bytes(input.split_off(..2)?.try_into().ok()?);
        input.split_off(..input.len().min(length.into()))
    })
}

fn texts(texts: &[&str]) -> Vec<Vec<u8>> {
    texts.iter().map(|&text| text.into()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const MUTANTS: usize = 2000;

    /// The first byte stays, so that a mutant meets the parser of its seed.
    fn mutate(input: &mut Vec<u8>, rng: &mut fastrand::Rng) {
        const EDGES: [u8; 6] = [0, 1, 0x7f, 0x80, 0xfe, 0xff];
        let at = rng.usize(1..=input.len());
        let end = (at + rng.usize(1..=8)).min(input.len());
        match rng.u8(..6) {
            0 => input[at..end].fill(EDGES[rng.usize(..EDGES.len())]),
            1 => drop(input.drain(at..end)),
            2 => input.insert(at, rng.u8(..)),
            3 if rng.bool() => input.truncate(at),
            _ => input.iter_mut().skip(at).take(1).for_each(|byte| *byte ^= 1 << rng.u8(..8)),
        }
    }

    fn try_mutants(target: &Target) {
        let (seeds, mut rng) = (target.seeds(), fastrand::Rng::with_seed(1));
        for seed in &seeds {
            assert!(target.run(seed), "a seed is refused: {}", seed.escape_ascii());
        }
        let rounds = std::env::var("WEIRLOG_SEEDS").map_or(1, |count| count.parse().unwrap());
        for seed in seeds.iter().cycle().take(MUTANTS * rounds) {
            let mut input = seed.clone();
            (0..rng.u8(1..4)).for_each(|_| mutate(&mut input, &mut rng));
            let survived = std::panic::catch_unwind(|| target.run(&input));
            assert!(survived.is_ok(), "the input was b\"{}\"", input.escape_ascii());
        }
    }

    #[test]
    fn requests() {
        try_mutants(&REQUESTS);
    }

    #[test]
    fn batches() {
        try_mutants(&BATCHES);
    }

    #[test]
    fn storage() {
        try_mutants(&STORAGE);
    }

    #[test]
    fn state() {
        try_mutants(&STATE);
    }
}
