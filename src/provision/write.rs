//! Writes a file, in which each value is on one line and nothing can drive a terminal.

use super::read::Role;
use super::{Manifest, WantedTopic, word};
use crate::auth::{Acl, Entity, Name, Rates, User};
use crate::config::topic::typed;
use crate::config::units;

/// It holds nothing of the node or the time, so that equal nodes give equal files.
pub fn write(manifest: &Manifest) -> String {
    let mut file = File("# For `weirlog apply`.\n".into());
    if !manifest.users.is_empty() {
        file.0 += "# Keep it secret: passwords can be guessed against its verifiers.\n";
    }
    manifest.topics.iter().for_each(|entry| file.topic(&entry.wanted));
    manifest.users.iter().for_each(|entry| file.user(&entry.wanted.0, &entry.wanted.1));
    manifest.acls.iter().for_each(|entry| file.acl(&entry.wanted));
    manifest.quotas.iter().for_each(|entry| file.quota(&entry.wanted.0, entry.wanted.1));
    file.0
}

struct File(String);

impl File {
    fn line(&mut self, key: &str, value: impl std::fmt::Display) {
        self.0 += &format!("{key} = {value}\n");
    }

    fn name(&mut self, key: &str, name: &str, role: Role) {
        let suffix = if role.doubt(name).is_some() { ".verbatim" } else { "" };
        self.line(&format!("{key}{suffix}"), string(name));
    }

    fn topic(&mut self, topic: &WantedTopic) {
        self.0 += "\n[[topic]]\n";
        self.line("name", string(&topic.name));
        topic.partitions.inspect(|count| self.line("partitions", count));
        topic.replication_factor.inspect(|factor| self.line("replication_factor", factor));
        for (name, value) in &topic.settings {
            let value = match value.as_deref().map(|value| typed::spell(name, value)) {
                None => string("default"),
                // A disk may have this name.
                Some(word) if word.eq_ignore_ascii_case("default") => {
                    format!("[{}]", string(&word))
                }
                Some(bare) if is_bare(&bare) => bare,
                Some(text) => string(&text),
            };
            self.line(name, value);
        }
    }

    fn user(&mut self, name: &str, user: &User) {
        self.0 += "\n[[user]]\n";
        self.name("name", name, Role::User);
        self.0 += "verifiers = [\n";
        for (&hash, verifier) in &user.verifiers {
            self.0 += &format!("    {},\n", string(&verifier.to_text(hash)));
        }
        self.0 += "]\n";
    }

    fn acl(&mut self, Acl { pattern, rule }: &Acl) {
        self.0 += "\n[[acl]]\n";
        self.name("principal", &rule.principal, Role::Principal);
        self.line("permission", string(if rule.allows { "allow" } else { "deny" }));
        self.line("operation", string(&word(rule.operation)));
        self.line("resource", string(&word(pattern.kind)));
        let role = if pattern.is_prefix { Role::Prefix } else { Role::Pattern };
        self.name("name", &pattern.name, role);
        if pattern.is_prefix {
            self.line("match", string("prefix"));
        }
        if &*rule.host != "*" {
            self.line("host", string(&rule.host));
        }
    }

    fn quota(&mut self, entity: &Entity, rates: Rates) {
        self.0 += "\n[[quota]]\n";
        for (key, name, role) in
            [("user", &entity.user, Role::User), ("client_id", &entity.client_id, Role::Prefix)]
        {
            match name {
                Some(Name::Default) => self.line(key, string("*")),
                Some(Name::Given(name)) => self.name(key, name, role),
                None => {}
            }
        }
        for (key, rate) in [("produce", rates.produce), ("consume", rates.fetch)] {
            let Some(rate) = rate else { continue };
            // With a unit, a size passes through a float, which the very largest do not fit.
            let spelled = Some(units::exact_size(rate)).filter(|it| units::rate(it) == Ok(rate));
            self.line(key, string(&spelled.unwrap_or(rate.to_string())));
        }
    }
}

/// Whether TOML gives the text back unchanged without quotes.
fn is_bare(text: &str) -> bool {
    text.parse::<bool>().is_ok() || text.parse::<i64>().is_ok_and(|it| it.to_string() == text)
}

/// The toml crate would write line ends as they are, which an editor may then convert, and leaves
/// the controls beyond ASCII unescaped.
fn string(text: &str) -> String {
    let mut string = String::from('"');
    for character in text.chars() {
        match character {
            '"' | '\\' => string.extend(['\\', character]),
            _ if character == '\'' || character.escape_debug().len() == 1 => string.push(character),
            ..='\u{ffff}' => string += &format!("\\u{:04X}", u32::from(character)),
            _ => string += &format!("\\U{:08X}", u32::from(character)),
        }
    }
    string + "\""
}
