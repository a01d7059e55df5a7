//! An authority of the test's own, and what it issues.

use std::fs;
use std::net::TcpStream;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, ClientConnection, RootCertStore, StreamOwned};
use tempfile::TempDir;

pub type TlsStream = StreamOwned<ClientConnection, TcpStream>;

/// A private directory with `ca.pem`.
pub struct Files {
    pub dir: TempDir,
    authority: CertifiedIssuer<'static, KeyPair>,
}

impl Files {
    pub fn new() -> Files {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let authority = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
        let files = Files { dir: tempfile::tempdir().unwrap(), authority };
        fs::set_permissions(&files.dir, PermissionsExt::from_mode(0o700)).unwrap();
        files.write("ca.pem", files.authority.pem());
        files
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    pub fn write(&self, name: &str, bytes: impl AsRef<[u8]>) {
        fs::write(self.path(name), bytes).unwrap();
    }

    /// Writes `NAME.pem` and `NAME.key`, for localhost and no address.
    pub fn issue(&self, name: &str, last_year: i32) {
        let mut params = CertificateParams::new(["localhost".to_owned()]).unwrap();
        params.distinguished_name.push(DnType::CommonName, name);
        params.not_after = rcgen::date_time_ymd(last_year, 1, 1);
        let key = KeyPair::generate().unwrap();
        self.write(&format!("{name}.pem"), params.signed_by(&key, &self.authority).unwrap().pem());
        self.write(&format!("{name}.key"), key.serialize_pem());
    }

    /// The keys of a listener with TLS, and a new certificate for it.
    pub fn listener_keys(&self) -> String {
        self.issue("broker", 3000);
        format!(
            "tls_cert = {:?}\ntls_key = {:?}\n",
            self.path("broker.pem"),
            self.path("broker.key")
        )
    }

    /// `identity` names a certificate that was issued. The handshake comes with the first use.
    pub fn connect(&self, address: &str, identity: Option<&str>) -> TlsStream {
        let mut roots = RootCertStore::empty();
        roots.add(self.authority.der().clone()).unwrap();
        let provider = rustls::crypto::aws_lc_rs::default_provider().into();
        let builder = ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_root_certificates(roots);
        let config = match identity {
            None => builder.with_no_client_auth(),
            Some(name) => {
                let cert = CertificateDer::from_pem_file(self.path(&format!("{name}.pem")));
                let key = PrivateKeyDer::from_pem_file(self.path(&format!("{name}.key")));
                builder.with_client_auth_cert(vec![cert.unwrap()], key.unwrap()).unwrap()
            }
        };
        let session = ClientConnection::new(config.into(), "localhost".try_into().unwrap());
        let tcp = TcpStream::connect(address).unwrap();
        tcp.set_read_timeout(Some(super::PATIENCE)).unwrap();
        StreamOwned::new(session.unwrap(), tcp)
    }
}
