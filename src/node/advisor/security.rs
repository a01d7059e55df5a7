//! Certificates that end, and secrets that others could learn.

use super::{advice, span, worst_of};
use crate::node::status::Severity::{Critical, Warning};
use crate::node::status::{Advice, CertificateStatus, Protection, Status};

/// Automatic renewal of a certificate of 90 days is two weeks overdue by then.
const EXPIRY_NEAR_MS: i64 = 14 * 86_400_000;

pub fn find(status: &Status) -> Vec<Advice> {
    let security = &status.security;
    let mut all =
        worst_of(security.certificates.iter().filter_map(|it| expiry(it, status.time_ms)));
    all.extend(worst_of(security.listeners.iter().filter_map(sasl_without_tls)));
    all.extend(worst_of(security.exposed_keys.iter().map(|file| (0.0, key_exposed(file)))));
    all
}

fn expiry(certificate: &CertificateStatus, now_ms: i64) -> Option<(f64, Advice)> {
    let left_ms = certificate.expires_ms - now_ms;
    (left_ms < EXPIRY_NEAR_MS).then(|| {
        let time = span(left_ms.abs() as f64 / 1000.0);
        let (severity, finding) = match left_ms {
            ..0 => (Critical, format!("a certificate expired {time} ago")),
            _ => (Warning, format!("a certificate expires in {time}")),
        };
        let end = jiff::Timestamp::from_millisecond(certificate.expires_ms).unwrap_or_default();
        let item = advice(
            "certificate_expiry",
            severity,
            finding,
            format!("one in {:?} is valid until {end}", certificate.file),
            "write the renewed certificate and its key over the old files, or take an authority \
             that is no longer used out of its file; no restart is needed",
        );
        (-left_ms as f64, item)
    })
}

fn sasl_without_tls(listener: &Protection) -> Option<(f64, Advice)> {
    let is_local = listener.address.ip().to_canonical().is_loopback();
    (!listener.tls && !listener.sasl.is_empty() && !is_local).then(|| {
        let has_plain =
            listener.sasl.iter().any(|name| name == crate::config::Mechanism::Plain.name());
        let risk = if has_plain { "read the passwords" } else { "guess the passwords offline" };
        let item = advice(
            "sasl_without_tls",
            Warning,
            format!("clients log in on {} without TLS", listener.address),
            format!("whoever sees that network can {risk}, and take over connections"),
            "set the listener's tls_cert and tls_key",
        );
        (has_plain.into(), item)
    })
}

fn key_exposed(file: &str) -> Advice {
    advice(
        "key_exposed",
        Warning,
        "every user of this machine can read a TLS key",
        format!("{file:?} and its directories are open to others"),
        "give it to the broker's user with mode 600, and replace it if others may have read it",
    )
}
