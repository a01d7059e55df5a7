//! The keys of one entry of a file, each of which must be taken.

use crate::config::document::{Problem, Value, spelling_advice};
use crate::config::{closest, quoted};

pub struct Fields<'a> {
    entry: Value<'a>,
    /// By their dotted names in lower case, so that `a.b`, `"a.b"` and `a = { b = .. }` are one.
    left: std::collections::BTreeMap<String, Value<'a>>,
    asked: Vec<&'static str>,
}

impl<'a> Fields<'a> {
    pub fn of(entry: Value<'a>) -> Result<Fields<'a>, Problem> {
        let members = entry.members().ok_or_else(|| {
            entry.problem(format!("start each with a line that says [[{}]]", entry.key()))
        })?;
        let mut fields = Fields { entry, left: Default::default(), asked: Vec::new() };
        fields.gather("", members)?;
        Ok(fields)
    }

    /// The parser bounds the depth.
    fn gather(&mut self, prefix: &str, members: Vec<Value<'a>>) -> Result<(), Problem> {
        for value in members {
            let name = format!("{prefix}{}", value.key().trim().to_lowercase());
            if let Some(inner) = value.members().filter(|inner| !inner.is_empty()) {
                self.gather(&format!("{name}."), inner)?;
            } else if let Some(other) = self.left.insert(name.clone(), value) {
                let message = format!("{} is given twice", quoted(&name));
                return Err(Problem { position: value.position().max(other.position()), message });
            }
        }
        Ok(())
    }

    pub fn take(&mut self, key: &'static str) -> Option<Value<'a>> {
        self.asked.push(key);
        self.left.remove(key).map(|value| value.named(key))
    }

    /// All that has not been taken.
    pub fn rest(&mut self) -> impl Iterator<Item = (String, Value<'a>)> + use<'a> {
        std::mem::take(&mut self.left).into_iter()
    }

    /// The key that was asked for which `typed` most plausibly stands for.
    pub fn guess(&self, typed: &str) -> Option<&'static str> {
        closest(typed, self.asked.iter().copied())
    }

    /// Refuses a key that has not been taken.
    pub fn finish(&self) -> Result<(), Problem> {
        let Some((key, value)) = self.left.iter().min_by_key(|(_, value)| value.position()) else {
            return Ok(());
        };
        Err(unknown(key, *value, &self.asked))
    }

    pub fn require(&self, key: &str, value: Option<Value<'a>>) -> Result<Value<'a>, Problem> {
        value.ok_or_else(|| self.problem(format!("the key {key} is missing")))
    }

    pub fn problem(&self, cause: impl ToString) -> Problem {
        self.entry.problem(cause.to_string())
    }
}

pub fn unknown(key: &str, value: Value<'_>, known: &[&str]) -> Problem {
    let advice = spelling_advice(key, known);
    Problem {
        position: value.position(),
        message: format!("unknown key {}; {advice}", quoted(key)),
    }
}
