//! What a request's line and headers say.

use base64::Engine;
use base64::prelude::BASE64_STANDARD_NO_PAD;
use hyper::header::{CONTENT_ENCODING, CONTENT_TYPE, HeaderName, ORIGIN, TRANSFER_ENCODING};
use hyper::http::request::Parts;
use hyper::{HeaderMap, Method, StatusCode};
use percent_encoding::percent_decode_str;

use super::reply::Failure;
use crate::config::quoted;

/// What holds for every request.
pub fn check(head: &Parts) -> Result<(), Failure> {
    // A browser names the page's origin in every POST, and the page cannot prevent it. That also
    // holds for a page whose own host name has been pointed at this machine.
    if head.headers.contains_key(ORIGIN) {
        let cause = "it has an Origin header: web pages may not post here";
        return Err(Failure::new(StatusCode::FORBIDDEN, cause));
    }
    if head.method != Method::POST {
        return Err(Failure::new(StatusCode::METHOD_NOT_ALLOWED, "only POST is served"));
    }
    // hyper undoes that one, and would pass on a body that is still in any other.
    match &codings(&head.headers, TRANSFER_ENCODING)[..] {
        [] => Ok(()),
        [only] if only == "chunked" => Ok(()),
        _ => Err(Failure::new(StatusCode::NOT_IMPLEMENTED, "Transfer-Encoding must be chunked")),
    }
}

fn codings(headers: &HeaderMap, name: HeaderName) -> Vec<String> {
    let values = headers.get_all(name).into_iter();
    let words = values.flat_map(|value| value.as_bytes().split(|&byte| byte == b','));
    words.map(lower_case).filter(|word| !["", "identity"].contains(&&**word)).collect()
}

fn lower_case(word: &[u8]) -> String {
    String::from_utf8_lossy(word.trim_ascii()).to_ascii_lowercase()
}

pub fn is_gzip(headers: &HeaderMap) -> Result<bool, Failure> {
    match &codings(headers, CONTENT_ENCODING)[..] {
        [] => Ok(false),
        [only] if only == "gzip" || only == "x-gzip" => Ok(true),
        others => Err(Failure::new(
            StatusCode::UNSUPPORTED_MEDIA_TYPE,
            format!("Content-Encoding must be gzip or none, not {}", quoted(&others.join(", "))),
        )),
    }
}

/// In lower case and without its parameters. Empty if there is none.
pub fn media_type(headers: &HeaderMap) -> String {
    let value = headers.get(CONTENT_TYPE).map_or(&[][..], |value| value.as_bytes());
    lower_case(value.split(|&byte| byte == b';').next().unwrap_or_default())
}

/// The name and the password in an Authorization header.
pub fn basic_credentials(header: &[u8]) -> Option<(Vec<u8>, Vec<u8>)> {
    let (scheme, token) = str::from_utf8(header).ok()?.split_once(' ')?;
    let pair = BASE64_STANDARD_NO_PAD.decode(token.trim().trim_end_matches('=')).ok()?;
    let colon = memchr::memchr(b':', &pair).filter(|_| scheme.eq_ignore_ascii_case("basic"))?;
    Some((pair[..colon].into(), pair[colon + 1..].into()))
}

/// Where a request's records get their keys.
#[derive(Debug, PartialEq)]
pub enum Keys {
    None,
    Given(Vec<u8>),
    /// From this field of each one's JSON.
    Field(String),
}

impl Keys {
    pub fn from_query(query: &str) -> Result<Keys, Failure> {
        let mut keys = Keys::None;
        for pair in query.split('&').filter(|pair| !pair.is_empty()) {
            let (name, value) = pair.split_once('=').unwrap_or((pair, ""));
            let value = Vec::from_iter(percent_decode_str(&value.replace('+', " ")));
            let problem = match name {
                _ if !["key", "key_field"].contains(&name) => {
                    format!("the parameters are key and key_field, not {}", quoted(name))
                }
                _ if keys != Keys::None => "give key or key_field, and only once".into(),
                _ if value.is_empty() => format!("{name} is empty"),
                "key" => {
                    keys = Keys::Given(value);
                    continue;
                }
                _ => {
                    keys = Keys::Field(String::from_utf8_lossy(&value).into());
                    continue;
                }
            };
            return Err(Failure::bad(problem));
        }
        Ok(keys)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_are_read_as_forms_write_them() {
        let keys = |query| Keys::from_query(query).map_err(|failure| failure.message);
        assert_eq!(keys(""), Ok(Keys::None));
        assert_eq!(keys("key=a+b%2B%ff=&"), Ok(Keys::Given(b"a b+\xff=".into())));
        assert_eq!(keys("key_field=ger%C3%A4t"), Ok(Keys::Field("gerät".into())));
        assert_eq!(keys("key="), Err("key is empty".into()));
        assert!(keys("key=a&key_field=b").unwrap_err().contains("only once"));
        assert!(keys("Key=a").unwrap_err().contains("not \"Key\""));
    }

    #[test]
    fn a_password_may_hold_colons() {
        let header = format!("bASIC  {}==", BASE64_STANDARD_NO_PAD.encode("ann:a:é!"));
        assert_eq!(basic_credentials(header.as_bytes()), Some(("ann".into(), "a:é!".into())));
        for other in ["", "Basic", "Basic YW5u", "Bearer YTpi", "Basic ?"] {
            assert_eq!(basic_credentials(other.as_bytes()), None, "{other}");
        }
    }
}
