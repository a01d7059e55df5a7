//! Changes to the settings that a topic was given.

use std::collections::HashSet;

use super::kind::{joined, list_items};
use super::{Overrides, SettingError, check, table};
use crate::config::quoted;
use crate::config::shown::ValueType;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Edit {
    Set(String),
    /// Back to the default.
    Delete,
    /// Adds those of these items that a list lacks.
    Append(String),
    Subtract(String),
}

/// Makes every edit and checks the result as a whole.
pub fn edit(
    mut overrides: Overrides,
    edits: Vec<(String, Edit)>,
) -> Result<Overrides, SettingError> {
    for (name, edit) in edits {
        let value = match edit {
            Edit::Delete => {
                overrides.remove(&name);
                continue;
            }
            Edit::Set(value) => value,
            Edit::Append(added) => {
                let items = present_list(&overrides, &name, "APPEND")?;
                joined(items.chain(added.split(',').map(str::trim)))
            }
            Edit::Subtract(removed) => {
                let removed: HashSet<_> = list_items(&removed).collect();
                let items = present_list(&overrides, &name, "SUBTRACT")?;
                joined(items.filter(|item| !removed.contains(item)))
            }
        };
        overrides.insert(name, value);
    }
    check(&overrides)?;
    Ok(overrides)
}

/// A list that was never set starts from its default.
fn present_list<'a>(
    overrides: &'a Overrides,
    name: &str,
    operation: &'static str,
) -> Result<impl Iterator<Item = &'a str> + use<'a>, SettingError> {
    let definition = table::find(name)
        .filter(|definition| definition.kind.value_type() == ValueType::List)
        .ok_or_else(|| SettingError::NotAList { operation, name: quoted(name) })?;
    let value = overrides.get(name).map(String::as_str).or(definition.default);
    Ok(list_items(value.unwrap_or_default()))
}
