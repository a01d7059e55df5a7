//! How a client protects its connections, and whom it logs in as.

use std::io;
use std::path::Path;
use std::sync::Arc;

use rustls::pki_types::ServerName;
use rustls::{AlertDescription, CertificateError, ClientConfig, RootCertStore};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use super::{ClientError, Login};
use crate::wire::pem::{self, TlsError, fault};

/// The default is plain text, and no login.
#[derive(Clone, Default)]
pub struct Security {
    pub tls: Option<Tls>,
    pub login: Option<Arc<Login>>,
}

/// It always verifies the broker's certificate, and that it is for the host that was asked for.
#[derive(Clone)]
pub struct Tls(TlsConnector);

#[derive(Default)]
pub struct TlsOptions<'a> {
    /// Without it the system's roots are trusted.
    pub authorities: Option<&'a Path>,
    /// The client's certificates, and its key.
    pub identity: Option<(&'a Path, &'a Path)>,
    /// The only cipher to offer.
    pub cipher: Option<rustls::CipherSuite>,
}

impl Tls {
    /// It blocks.
    pub fn load(options: &TlsOptions) -> anyhow::Result<Tls> {
        let mut provider = rustls::crypto::aws_lc_rs::default_provider();
        provider.cipher_suites.retain(|each| options.cipher.is_none_or(|it| it == each.suite()));
        let roots = match options.authorities {
            Some(file) => roots_in(file)?,
            None => system_roots()?,
        };
        let builder = ClientConfig::builder_with_provider(provider.into())
            .with_safe_default_protocol_versions()?
            .with_root_certificates(roots);
        let config = match options.identity {
            Some((cert, key)) => {
                let chain = pem::certificates(cert, &pem::read(cert)?)?;
                let secret = pem::private_key(key, &pem::read(key)?)?;
                builder.with_client_auth_cert(chain, secret).map_err(pem::bad_pair(cert, key))?
            }
            None => builder.with_no_client_auth(),
        };
        Ok(Tls(Arc::new(config).into()))
    }

    pub(super) async fn secure(
        &self,
        address: &str,
        tcp: TcpStream,
    ) -> Result<TlsStream<TcpStream>, ClientError> {
        let host = address.rsplit_once(':').map_or(address, |(host, _)| host);
        let name =
            ServerName::try_from(host.trim_matches(['[', ']']).to_owned()).map_err(|cause| {
                ClientError::Tls { address: address.into(), cause: cause.to_string() }
            })?;
        self.0.connect(name, tcp).await.map_err(|error| {
            tls_failure(address, &error).unwrap_or_else(|| {
                let cause = format!("it broke off the TLS handshake; does it speak TLS? ({error})");
                ClientError::Connect { address: address.into(), cause: io::Error::other(cause) }
            })
        })
    }
}

fn roots_in(file: &Path) -> Result<RootCertStore, TlsError> {
    let mut roots = RootCertStore::empty();
    for authority in pem::certificates(file, &pem::read(file)?)? {
        roots.add(authority).map_err(fault(file))?;
    }
    Ok(roots)
}

fn system_roots() -> anyhow::Result<RootCertStore> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    anyhow::ensure!(!roots.is_empty(), "this system has no root certificates: pass --tls-ca");
    Ok(roots)
}

/// `None` unless TLS itself failed. A broker's refusal of our certificate comes after the handshake.
pub(super) fn tls_failure(address: &str, error: &io::Error) -> Option<ClientError> {
    use rustls::Error::{AlertReceived, InvalidCertificate};
    let cause = match error.get_ref()?.downcast_ref()? {
        InvalidCertificate(CertificateError::UnknownIssuer | CertificateError::BadSignature) => {
            "no trusted authority has signed its certificate: name one with --tls-ca".into()
        }
        AlertReceived(AlertDescription::CertificateRequired) => {
            "it asks for a client certificate: pass --tls-cert and --tls-key".into()
        }
        AlertReceived(AlertDescription::UnknownCA) => {
            "it does not trust the authority of the client certificate".into()
        }
        other => pem::explain(other),
    };
    Some(ClientError::Tls { address: address.into(), cause })
}
