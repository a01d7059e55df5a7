//! What `--rows` can name.

use clap::ValueEnum;

use super::super::groups::Benchmark;
use super::super::workload::Preset;

#[derive(Clone, Copy, PartialEq)]
pub enum Row {
    Workload(Preset),
    Groups(Benchmark),
    Set(Set),
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Set {
    Restart,
    Compaction,
    Transactions,
    Tls,
    Admin,
    Cold,
    Shapes,
    Sizing,
    Ceiling,
    Tools,
}

impl Row {
    /// The others take long, or much disk space.
    pub fn is_default(self) -> bool {
        !matches!(self, Row::Set(Set::Shapes | Set::Sizing | Set::Ceiling | Set::Tools))
    }

    pub fn parse(text: &str) -> Result<Row, String> {
        (Preset::from_str(text, true).map(Row::Workload))
            .or_else(|_| Benchmark::from_str(text, true).map(Row::Groups))
            .or_else(|_| Set::from_str(text, true).map(Row::Set))
            .map_err(|_| {
                let all = [names::<Preset>(), names::<Benchmark>(), names::<Set>()];
                format!("expected one of {}", all.concat().join(", "))
            })
    }
}

fn names<T: ValueEnum>() -> Vec<String> {
    let values = T::value_variants().iter().filter_map(T::to_possible_value);
    values.map(|value| value.get_name().into()).collect()
}
