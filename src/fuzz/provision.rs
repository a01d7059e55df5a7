//! The file of `weirlog apply`.

use super::{Parser, texts};
use crate::provision::{read, write};

pub const FILE: Parser = Parser { parse, seeds };

/// What is accepted is written in a form that reads the same.
fn parse(bytes: &[u8]) -> bool {
    let Ok(manifest) = read(&String::from_utf8_lossy(bytes)) else { return false };
    let text = write(&manifest);
    assert!(!text.contains(|it: char| it.is_control() && it != '\n'), "{text:?}");
    assert_eq!(read(&text).map(|again| write(&again)), Ok(text));
    true
}

fn seeds() -> Vec<Vec<u8>> {
    let key = format!("{}=", "A".repeat(43));
    texts(&[
        "[[topic]]\nname = 'a'\npartitions = 2\nretention.ms = '7d'\n'cleanup.policy' = ['compact']",
        &format!("[[user]]\nname = 'u'\nverifiers = ['SCRAM-SHA-256$4096:c2FsdA==${key}:{key}']"),
        "[[acl]]\nprincipal = 'User:u'\noperation = ['read']\nresource = 'group'\nname.verbatim = 'g*'",
        "quota = [{ user = '*', client_id = \"c\\nd\", produce = '1.5MB/s' }]",
    ])
}
