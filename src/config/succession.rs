//! Whether one config file may follow another. Saving a file must never delete data by accident.

use std::time::Duration;

use super::{Config, document, keys};

/// A config, and the text that it came from.
#[derive(Clone)]
pub struct Loaded {
    pub text: String,
    pub config: Config,
}

impl Loaded {
    fn sets(&self, path: &str) -> bool {
        let key = keys::find(path);
        let root = document::parse(&self.text).ok();
        let table = root.as_ref().and_then(|root| root.get(key.table)?.get_ref().as_table());
        table.is_some_and(|table| table.get(key.name).is_some())
    }

    /// A file that has lost lines still parses, and would give the defaults. Those that could cost
    /// data must be asked for in writing.
    pub fn may_follow(&self, earlier: &Loaded) -> Result<(), String> {
        let (old, new) = (&earlier.config, &self.config);
        let shorter = |old: Option<Duration>, new: Option<Duration>| {
            new.unwrap_or(Duration::MAX) < old.unwrap_or(Duration::MAX)
        };
        let risks = [
            (
                "topic_defaults.retention",
                shorter(old.topic_defaults.retention, new.topic_defaults.retention),
            ),
            (
                "groups.offsets_retention",
                shorter(old.groups.offsets_retention, new.groups.offsets_retention),
            ),
            ("storage.dirs", old.storage.dirs != new.storage.dirs),
        ];
        match risks.into_iter().find(|&(path, harmful)| harmful && !self.sets(path)) {
            None => Ok(()),
            Some((path, _)) => {
                let (was, default) = (keys::find(path).value(old), keys::find(path).value(new));
                Err(format!(
                    "{path} was {was} and is no longer set; if its default of {default} is meant, write that in the config file"
                ))
            }
        }
    }

    /// Refuses a file that is the start of the earlier one, and says less.
    pub fn check_whole(&self, earlier: &Loaded) -> Result<(), String> {
        if earlier.text.starts_with(self.text.trim_end()) && self.config != earlier.config {
            let advice = "if it is meant to end there, run `weirlog reload`";
            return Err(format!("the file looks cut short; {advice}"));
        }
        Ok(())
    }
}
