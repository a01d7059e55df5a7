//! The `tls` rows of a comparison: a throw-away certificate, and each broker's settings for it.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use rustls::CipherSuite;

use super::host::Process;
use crate::client::{Tls, TlsOptions};
use crate::config::read_text;

/// What Java and OpenSSL choose first. The client offers no other.
const CIPHER: CipherSuite = CipherSuite::TLS13_AES_256_GCM_SHA384;
pub const CONDITIONS: &str = " TLS is 1.3, with TLS_AES_256_GCM_SHA384.";
const REQUEST: &str = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 \
    -subj /CN=bench -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=critical,CA:FALSE \
    -keyout key.pem -out cert.pem";

pub struct Certificate {
    /// The key, and then the certificate.
    file: PathBuf,
    pub client: Tls,
}

impl Certificate {
    pub fn make(dir: &Path) -> Result<Certificate> {
        let mut openssl = Command::new("openssl");
        openssl.args(REQUEST.split(' ')).current_dir(dir);
        Process::complete(openssl, &dir.join("log")).context("cannot make a certificate")?;
        let (file, cert) = (std::path::absolute(dir.join("key.pem"))?, dir.join("cert.pem"));
        std::fs::write(&file, read_text(&file)? + &read_text(&cert)?)?;
        let options = TlsOptions { authorities: Some(&cert), identity: None, cipher: Some(CIPHER) };
        Ok(Certificate { file, client: Tls::load(&options)? })
    }

    /// Kafka runs in a directory beside the file. The listener keeps its name.
    pub const KAFKA_PROPERTIES: &str = "\
        listener.security.protocol.map=PLAINTEXT:SSL,CONTROLLER:PLAINTEXT\n\
        inter.broker.listener.name=PLAINTEXT\n\
        ssl.keystore.type=PEM\n\
        ssl.keystore.location=../key.pem\n\
        ssl.truststore.type=PEM\n\
        ssl.truststore.location=../cert.pem\n";

    /// The settings in `base`, with one listener.
    pub fn weirlog_config(&self, base: Option<&Path>, address: &str) -> Result<String> {
        let text = base.map(read_text).transpose().context("cannot read --config")?;
        let mut settings: toml::Table = text.unwrap_or_default().parse()?;
        let file = self.file.to_str().context("the path of --work-dir is not UTF-8")?;
        let listener = [("address", address), ("tls_cert", file), ("tls_key", file)];
        let listener = toml::Table::from_iter(listener.map(|(key, it)| (key.into(), it.into())));
        settings.insert("listener".into(), vec![listener].into());
        Ok(settings.to_string())
    }
}
