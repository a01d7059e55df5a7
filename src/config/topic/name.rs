//! Kafka's rules for topic names.

pub const NAME_LEN_MAX: usize = 249;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum NameError {
    #[error("a topic name cannot be empty")]
    Empty,
    #[error("a topic name cannot be '.' or '..'")]
    Dots,
    #[error("a topic name has at most {NAME_LEN_MAX} characters, and this one has {0}")]
    TooLong(usize),
    #[error("a topic name takes only ASCII letters, digits, '.', '_' and '-', and not {0:?}")]
    Character(char),
    #[error("only the broker writes to the topic of this name")]
    Internal,
}

pub fn check_name(name: &str) -> Result<(), NameError> {
    let legal = |c: &char| c.is_ascii_alphanumeric() || matches!(c, '.' | '_' | '-');
    if let Some(character) = name.chars().find(|c| !legal(c)) {
        return Err(NameError::Character(character));
    }
    match name {
        "" => Err(NameError::Empty),
        "." | ".." => Err(NameError::Dots),
        _ if name.len() > NAME_LEN_MAX => Err(NameError::TooLong(name.len())),
        _ => Ok(()),
    }
}
