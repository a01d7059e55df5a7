//! Certificates and keys from PEM files, for both ends of TLS.

use std::path::{Path, PathBuf};

use rustls::pki_types::pem::{self, PemObject};
use rustls::pki_types::{CertificateDer, PrivateKeyDer};

use crate::config::read_text;

#[derive(Debug, thiserror::Error)]
#[error("cannot use {0:?}: {1}")]
pub struct TlsError(PathBuf, String);

pub fn fault<E: ToString>(path: &Path) -> impl Fn(E) -> TlsError {
    move |error| TlsError(path.into(), error.to_string())
}

/// Editors and ticket systems leave it with a BOM, indented, or with spaces at the ends of lines.
pub fn read(path: &Path) -> Result<String, TlsError> {
    let text = read_text(path).map_err(|error| match error.kind() {
        std::io::ErrorKind::Other => fault(path)(format!("{error}. It must be PEM, and not DER")),
        _ => fault(path)(error.to_string()),
    })?;
    let lines = text.lines().map(|line| line.trim_start_matches('\u{feff}').trim());
    Ok(Vec::from_iter(lines).join("\n") + "\n")
}

pub fn certificates(path: &Path, text: &str) -> Result<Vec<CertificateDer<'static>>, TlsError> {
    let found: Vec<_> = CertificateDer::pem_slice_iter(text.as_bytes())
        .collect::<Result<_, _>>()
        .or(Err(fault(path)("its PEM is damaged")))?;
    if found.is_empty() { Err(fault(path)("it holds no PEM certificate")) } else { Ok(found) }
}

pub fn private_key(path: &Path, text: &str) -> Result<PrivateKeyDer<'static>, TlsError> {
    // The parser's own errors may quote the file.
    PrivateKeyDer::from_pem_slice(text.as_bytes()).map_err(|error| match error {
        pem::Error::NoItemsFound => {
            fault(path)("it holds no PEM private key, or only an encrypted one")
        }
        _ => fault(path)("its PEM is damaged, or it is encrypted"),
    })
}

/// Why rustls does not take a key for a chain of certificates.
pub fn bad_pair(cert: &Path, key: &Path) -> impl Fn(rustls::Error) -> TlsError {
    move |error| match error {
        rustls::Error::InconsistentKeys(_) => {
            fault(key)(format!("it is not the key of the first certificate in {cert:?}"))
        }
        rustls::Error::InvalidCertificate(_) => fault(cert)(explain(&error)),
        error => fault(key)(error.to_string()),
    }
}

/// With the remedy for the certificates that `openssl` makes unless it is told otherwise.
pub fn explain(error: &rustls::Error) -> String {
    // These reach us only as text.
    match error.to_string() {
        words if words.contains("CaUsedAsEndEntity") => {
            "the certificate is an authority's: make it with basicConstraints=CA:FALSE".into()
        }
        words if words.contains("UnsupportedCertVersion") => {
            "the certificate is not X.509 version 3: give it an extension, such as subjectAltName"
                .into()
        }
        words => words,
    }
}
