//! Flags and value parsers that several commands share.

use std::time::Duration;

use bytesize::ByteSize;
use jiff::SpanRelativeTo;
use jiff::fmt::friendly::SpanParser;

use super::credentials::Credentials;
use crate::client::Client;

#[derive(Clone, clap::Args)]
pub struct BrokerArgs {
    /// A broker of the cluster
    #[arg(short, long, value_name = "HOST:PORT", default_value = "127.0.0.1:9092", value_parser = address)]
    pub bootstrap: String,
    /// How long to wait for a reply, and to keep retrying
    #[arg(long, value_name = "DURATION", default_value = "30s", value_parser = positive_duration)]
    pub timeout: Duration,
    #[command(flatten)]
    pub credentials: Credentials,
}

impl BrokerArgs {
    pub async fn connect(&self) -> anyhow::Result<Client> {
        Ok(Client::connect(&self.bootstrap, self.credentials.load()?, self.timeout).await?)
    }
}

pub fn address(text: &str) -> Result<String, String> {
    match text.rsplit_once(':') {
        _ if text.contains(',') => Err("give one broker: the others are found through it".into()),
        Some((host, port))
            if !host.is_empty() && !host.contains('/') && port.parse::<u16>().is_ok() =>
        {
            Ok(text.into())
        }
        _ => Err("expected HOST:PORT, such as 127.0.0.1:9092".into()),
    }
}

/// Such as `500ms`, `1.5s`, `10 min` or `2d`.
pub fn duration(text: &str) -> Result<Duration, String> {
    if text == "0" {
        return Ok(Duration::ZERO);
    }
    SpanParser::new()
        .parse_span(text.trim().to_lowercase())
        .and_then(|span| span.to_duration(SpanRelativeTo::days_are_24_hours()))
        .and_then(Duration::try_from)
        .map_err(|_| "expected a duration with a unit, such as 500ms, 10s, 5m or 2d".into())
}

pub fn positive_duration(text: &str) -> Result<Duration, String> {
    Some(duration(text)?).filter(|length| !length.is_zero()).ok_or("it must be above zero".into())
}

/// Such as `512`, `16KiB` or `1.5 GB`.
pub fn size(text: &str) -> Result<u64, String> {
    match text.trim().parse::<ByteSize>() {
        Ok(size) if size.as_u64() > 0 => Ok(size.as_u64()),
        _ => Err("expected a size above zero, such as 512, 16KiB or 2GB".into()),
    }
}

/// Bytes a second, such as `25MB` or `25MB/s`.
pub fn rate(text: &str) -> Result<u64, String> {
    size(text.trim().trim_end_matches("/s"))
}

/// A separator as typed in a shell, where a tab is hard to type.
pub fn separator(text: &str) -> Result<String, String> {
    match text {
        "" => Err("it cannot be empty".into()),
        r"\t" => Ok("\t".into()),
        _ => Ok(text.into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_take_any_spelling_but_need_a_unit() {
        for (text, ms) in [("1.5s", 1500), ("10 Min", 600_000), ("2d", 172_800_000), ("0", 0)] {
            assert_eq!(duration(text), Ok(Duration::from_millis(ms)), "{text}");
        }
        for text in ["10", "-5s", "", "1 month"] {
            assert!(duration(text).is_err(), "{text}");
        }
    }

    #[test]
    fn addresses_need_one_host_and_a_port() {
        assert!(address("[::1]:9092").is_ok());
        for text in ["localhost", ":9092", "a:1,b:2", "PLAINTEXT://a:9092", "a:99999"] {
            assert!(address(text).is_err(), "{text}");
        }
    }
}
