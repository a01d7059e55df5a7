//! A listener's certificate and key, and the authorities of its clients.

use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustls::pki_types::CertificateDer;
use rustls::server::WebPkiClientVerifier;
use rustls::{RootCertStore, ServerConfig};
use x509_parser::prelude::{FromDer, GeneralName, X509Certificate};

use crate::config::Listener;
pub use crate::wire::pem::TlsError;
use crate::wire::pem::{self, certificates, fault};

/// The texts of a listener's files: its certificates, its key, and those of its clients' authorities.
#[derive(PartialEq)]
struct Texts([Option<String>; 3]);

pub struct Credentials {
    pub(super) server: Arc<ServerConfig>,
    texts: Texts,
    names: Vec<String>,
    addresses: Vec<IpAddr>,
    /// Each file of certificates, with when the first of them ends, in milliseconds.
    pub expiries: Vec<(PathBuf, i64)>,
}

pub(super) fn parse<'a>(certificate: &'a CertificateDer) -> Result<X509Certificate<'a>, String> {
    X509Certificate::from_der(certificate)
        .map(|(_, parsed)| parsed)
        .map_err(|error| error.to_string())
}

impl Credentials {
    /// `None` for a listener without TLS. It blocks. `known` is handed back if the files are as they were.
    pub fn load(
        listener: &Listener,
        known: Option<&Arc<Credentials>>,
    ) -> Result<Option<Arc<Credentials>>, TlsError> {
        let Listener { tls_cert: Some(cert), tls_key: Some(key), tls_client_ca: ca, .. } = listener
        else {
            return Ok(None);
        };
        let read = |path: &PathBuf| pem::read(path);
        let (chain, secret, authorities) =
            (read(cert)?, read(key)?, ca.as_ref().map(read).transpose()?);
        let texts = Texts([Some(chain.clone()), Some(secret.clone()), authorities.clone()]);
        if let Some(known) = known.filter(|known| known.texts == texts) {
            return Ok(Some(known.clone()));
        }
        let secret = pem::private_key(key, &secret)?;
        let (chain, mut verifier) =
            (certificates(cert, &chain)?, WebPkiClientVerifier::no_client_auth());
        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let mut expiries = vec![expiry(cert, &chain)?];
        if let Some((ca, authorities)) = ca.as_ref().zip(authorities) {
            let (authorities, mut roots) =
                (certificates(ca, &authorities)?, RootCertStore::empty());
            expiries.push(expiry(ca, &authorities)?);
            authorities
                .into_iter()
                .try_for_each(|authority| roots.add(authority))
                .map_err(fault(ca))?;
            verifier = WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone())
                .build()
                .map_err(fault(ca))?;
        }
        let (names, addresses) = covered(&parse(&chain[0]).map_err(fault(cert))?);
        let builder = ServerConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .map_err(fault(cert))?;
        let mut server = builder
            .with_client_cert_verifier(verifier)
            .with_single_cert(chain, secret)
            .map_err(pem::bad_pair(cert, key))?;
        if ca.is_some() {
            // A session that is resumed would not have its certificate checked again, and could outlive it.
            server.session_storage = Arc::new(rustls::server::NoServerSessionStorage {});
            server.send_tls13_tickets = 0;
        }
        Ok(Some(Arc::new(Credentials { server: server.into(), texts, names, addresses, expiries })))
    }

    /// A host for a client that arrived on `local` and asked for no name, which it can then verify.
    pub(super) fn host_for(&self, local: IpAddr) -> String {
        let name = self.names.iter().find(|name| !name.contains('*')).cloned();
        let other = || name.or(self.addresses.first().map(IpAddr::to_string));
        (!self.addresses.contains(&local)).then(other).flatten().unwrap_or(local.to_string())
    }
}

fn expiry(path: &Path, certificates: &[CertificateDer]) -> Result<(PathBuf, i64), TlsError> {
    let end_ms = |certificate| {
        parse(certificate).map(|parsed| parsed.validity().not_after.timestamp() * 1000)
    };
    let ends: Vec<_> =
        certificates.iter().map(end_ms).collect::<Result<_, _>>().map_err(fault(path))?;
    Ok((path.into(), ends.into_iter().min().unwrap_or(i64::MAX)))
}

fn covered(certificate: &X509Certificate) -> (Vec<String>, Vec<IpAddr>) {
    let (mut names, mut addresses) = (Vec::new(), Vec::new());
    for name in certificate
        .subject_alternative_name()
        .ok()
        .flatten()
        .iter()
        .flat_map(|all| &all.value.general_names)
    {
        match *name {
            GeneralName::DNSName(name) => names.push(name.to_owned()),
            GeneralName::IPAddress(bytes) => addresses.extend(
                <[u8; 4]>::try_from(bytes)
                    .map(IpAddr::from)
                    .or(<[u8; 16]>::try_from(bytes).map(IpAddr::from)),
            ),
            _ => {}
        }
    }
    (names, addresses)
}
