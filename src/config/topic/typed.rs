//! Topic settings in everyday units, and as Kafka's numbers.

use std::time::Duration;

use crate::config::units;

pub const RETENTION: [&str; 2] = ["retention.ms", "retention.bytes"];

/// A size or a duration becomes a number in the unit that the name ends with.
pub fn read(name: &str, value: &str) -> Result<String, String> {
    let value = value.trim();
    Ok(if value.parse::<i64>().is_ok() {
        value.into()
    } else if RETENTION.contains(&name) && value.eq_ignore_ascii_case("forever") {
        "-1".into()
    } else if name.ends_with(".ms") {
        let length = units::duration(value)?;
        if length.subsec_nanos() % 1_000_000 != 0 {
            return Err("it is not a whole number of milliseconds".into());
        }
        length.as_millis().to_string()
    } else if name.ends_with(".bytes") {
        units::size(value)?.to_string()
    } else {
        value.into()
    })
}

/// The most readable text that [`read`] turns back into exactly `value`.
pub fn spell(name: &str, value: &str) -> String {
    let spelled = match value.parse() {
        Ok(ms) if name.ends_with(".ms") => units::exact_duration(Duration::from_millis(ms)),
        Ok(bytes @ 1..) if name.ends_with(".bytes") => units::exact_size(bytes),
        _ => "forever".into(),
    };
    let is_exact = read(name, &spelled).is_ok_and(|number| number == value);
    if is_exact { spelled } else { value.into() }
}
