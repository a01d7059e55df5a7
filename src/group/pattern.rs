//! Subscriptions by regular expression. Kafka reads them as RE2, and matches whole names.

use regex::bytes::{Regex, RegexBuilder};

use super::GroupError;

const COMPILED_BYTES_MAX: usize = 1 << 20;

pub struct Pattern(Regex);

impl Pattern {
    pub fn matches(&self, topic: &str) -> bool {
        self.0.is_match(topic.as_bytes())
    }
}

pub fn compile(pattern: &str) -> Result<Pattern, GroupError> {
    let pattern = escape_quotes(pattern);
    // As in RE2, `\w` is ASCII. In Unicode, twenty of them would pass the limit.
    let unicode = !pattern.is_ascii() || pattern.contains(r"\p") || pattern.contains(r"\P");
    let build = |text: &str| {
        RegexBuilder::new(text).unicode(unicode).size_limit(COMPILED_BYTES_MAX).build()
    };
    // Alone first, so that a stray parenthesis cannot pair up with ours.
    let anchored = build(&pattern).and_then(|_| build(&format!("^(?:{pattern})$")));
    let last_line =
        |error: regex::Error| error.to_string().lines().last().unwrap_or_default().into();
    anchored.map(Pattern).map_err(|error| GroupError::InvalidRegularExpression(last_line(error)))
}

/// Rewrites `\Q...\E`, which Java's `Pattern.quote` makes and the `regex` crate does not know.
fn escape_quotes(mut rest: &str) -> String {
    let mut escaped = String::new();
    while let Some((plain, after)) = rest.split_once('\\') {
        escaped += plain;
        if let Some(quoted) = after.strip_prefix('Q') {
            let literal;
            (literal, rest) = quoted.split_once(r"\E").unwrap_or((quoted, ""));
            escaped += &regex::escape(literal);
        } else {
            let next;
            (next, rest) = after.split_at(after.ceil_char_boundary(1));
            escaped.extend(["\\", next]);
        }
    }
    escaped + rest
}
