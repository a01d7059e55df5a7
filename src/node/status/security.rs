//! How the listeners are protected. Nothing here is a secret.

use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

use crate::node::Node;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct SecurityStatus {
    pub listeners: Vec<Protection>,
    /// Each file of certificates that is in use.
    pub certificates: Vec<CertificateStatus>,
    /// The files of keys in use that every user of the machine can read.
    pub exposed_keys: Vec<String>,
    pub users: usize,
    pub acls: usize,
    pub quotas: usize,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Protection {
    pub address: SocketAddr,
    pub tls: bool,
    pub client_certificates: bool,
    pub sasl: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CertificateStatus {
    pub file: String,
    /// When the first of those in the file ends.
    pub expires_ms: i64,
}

impl Protection {
    pub fn is_any(&self) -> bool {
        self.tls || !self.sasl.is_empty()
    }

    pub fn describe(&self) -> String {
        let transport = match (self.tls, self.client_certificates) {
            (_, true) => "mutual TLS",
            (true, false) => "TLS",
            (false, false) => "no TLS",
        };
        match (&self.sasl[..], self.client_certificates) {
            ([], true) => transport.into(),
            ([], false) => format!("{transport}, no login: all is allowed"),
            (mechanisms, _) => format!("{transport}, SASL {}", mechanisms.join(" or ")),
        }
    }
}

impl SecurityStatus {
    /// Otherwise there is nothing to show.
    pub fn is_in_use(&self) -> bool {
        self.listeners.iter().any(Protection::is_any) || self.users + self.acls + self.quotas > 0
    }
}

impl Node {
    pub(super) fn security_status(&self) -> SecurityStatus {
        let protection = |(address, listener): (_, crate::config::Listener)| Protection {
            address,
            tls: listener.tls_cert.is_some(),
            client_certificates: listener.tls_client_ca.is_some(),
            sasl: listener.sasl.iter().map(|mechanism| mechanism.name().into()).collect(),
        };
        let certificates = self.certificate_expiries().into_iter().map(|(file, expires_ms)| {
            CertificateStatus { file: file.display().to_string(), expires_ms }
        });
        let catalog = self.shared.catalog.load();
        SecurityStatus {
            listeners: self.doors.listeners().into_iter().map(protection).collect(),
            certificates: certificates.collect(),
            exposed_keys: self
                .exposed_keys
                .borrow()
                .iter()
                .map(|it| it.display().to_string())
                .collect(),
            users: catalog.access().users.len(),
            acls: catalog.access().acls.len(),
            quotas: catalog.access().quotas.len(),
        }
    }
}
