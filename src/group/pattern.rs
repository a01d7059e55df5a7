//! Subscriptions by regular expression. Kafka reads them as RE2, and matches whole names.

use regex::bytes::{Regex, RegexBuilder};

use super::GroupError;

const COMPILED_BYTES_MAX: usize = 1 << 20;
const BYTES_MAX: usize = 32 << 10;
const UNICODE_BYTES_MAX: usize = 1 << 10;

pub struct Pattern(Regex);

impl Pattern {
    pub fn matches(&self, topic: &str) -> bool {
        self.0.is_match(topic.as_bytes())
    }
}

pub fn compile(pattern: &str) -> Result<Pattern, GroupError> {
    check_cost(pattern).map_err(GroupError::InvalidRegularExpression)?;
    let pattern = escape_quotes(pattern);
    // As in RE2, `\w` is ASCII. In Unicode, twenty of them would pass the limit.
    let unicode = !pattern.is_ascii() || names_a_class(&pattern);
    let build = |text: &str| {
        RegexBuilder::new(text).unicode(unicode).size_limit(COMPILED_BYTES_MAX).build()
    };
    // Alone first, so that a stray parenthesis cannot pair up with ours.
    let anchored = build(&pattern).and_then(|_| build(&format!("^(?:{pattern})$")));
    let last_line =
        |error: regex::Error| error.to_string().lines().last().unwrap_or_default().into();
    anchored.map(Pattern).map_err(|error| GroupError::InvalidRegularExpression(last_line(error)))
}

fn names_a_class(pattern: &str) -> bool {
    pattern.contains(r"\p") || pattern.contains(r"\P")
}

/// The limit on the compiled size comes too late: Unicode classes are expanded, and their cases folded, before it.
fn check_cost(pattern: &str) -> Result<(), String> {
    let may_set = |flag| {
        pattern.split('?').skip(1).any(|rest| {
            rest.split_once([')', ':']).is_some_and(|(flags, _)| {
                flags.contains(flag) && flags.chars().all(|known| "imsxuUR-".contains(known))
            })
        })
    };
    let is_unicode = !pattern.is_ascii() || names_a_class(pattern) || may_set('u');
    let most = if is_unicode { UNICODE_BYTES_MAX } else { BYTES_MAX };
    if pattern.len() > most {
        return Err(format!("it is longer than {most} bytes"));
    }
    if is_unicode && may_set('i') && (names_a_class(pattern) || pattern.contains('[')) {
        return Err("it cannot both ignore case and have classes of Unicode".into());
    }
    Ok(())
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

#[cfg(test)]
mod tests {
    use super::compile;

    #[test]
    fn what_would_take_long_to_compile_is_refused() {
        for costly in [
            r"\pL".repeat(400),
            r"(?i)\p{Any}".into(),
            r"(?ui)[\x00-\x{10FFFF}]".into(),
            "a".repeat(40_000),
        ] {
            assert!(compile(&costly).is_err());
        }
        let listed = Vec::from_iter((0..300).map(|index| format!("topic-{index}"))).join("|");
        for usual in [&listed, r"(?i)TOPIC-[0-9]+", r"\p{L}+-7"] {
            assert!(compile(usual).unwrap().matches("topic-7"));
        }
    }
}
