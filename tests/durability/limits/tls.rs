//! A broker with a plain and a TLS listener, and what TLS adds to reading.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::sync::Arc;

use rustls::{ClientConfig, ClientConnection, RootCertStore, StreamOwned};
use tempfile::TempDir;

use super::{MIB, announcement, framed_produce, process_figure};
use crate::common::*;

pub struct Site {
    pub broker: Broker,
    pub client: Arc<ClientConfig>,
    _files: TempDir,
}

type Secured = StreamOwned<ClientConnection, TcpStream>;

impl Site {
    pub fn start(limits: &str) -> Site {
        let made = rcgen::generate_simple_self_signed(["localhost".into()]).unwrap();
        let files = tempfile::tempdir().unwrap();
        let [cert, key] = ["cert.pem", "key.pem"].map(|name| files.path().join(name));
        std::fs::write(&cert, made.cert.pem()).unwrap();
        std::fs::write(&key, made.signing_key.serialize_pem()).unwrap();
        let listener = "[[listener]]\naddress = \"127.0.0.1:0\"";
        let config = format!(
            "[limits]\n{limits}\n{listener}\n{listener}\ntls_cert = {cert:?}\ntls_key = {key:?}"
        );
        let mut roots = RootCertStore::empty();
        roots.add(made.cert.der().clone()).unwrap();
        let provider = rustls::crypto::aws_lc_rs::default_provider().into();
        let client = ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_root_certificates(roots)
            .with_no_client_auth();
        let broker = Broker::builder().shards(2).own_listeners().config(config).start();
        Site { broker, client: client.into(), _files: files }
    }

    fn connect(&self) -> Secured {
        let tcp = TcpStream::connect(&self.broker.addresses()[1]).unwrap();
        tcp.set_read_timeout(Some(PATIENCE)).unwrap();
        let name = "localhost".try_into().unwrap();
        StreamOwned::new(ClientConnection::new(self.client.clone(), name).unwrap(), tcp)
    }
}

fn read_reply(stream: &mut Secured) -> std::io::Result<()> {
    let mut length = [0; 4];
    stream.read_exact(&mut length)?;
    stream.read_exact(&mut vec![0; u32::from_be_bytes(length) as usize])
}

/// Sizes about those of a read and of a record, so that decrypted bytes are left over in every way.
const SIZES: [usize; 9] = [1, 3950, 4096, 1, 16_250, 16_384, 40_000, 1, 300_000];

#[test]
fn requests_are_answered_however_they_lie_in_records_even_while_memory_is_short() {
    let site = Site::start("memory = \"16MiB\"");
    let topic = site.broker.connect().create_topic("t", 1, &[]);
    let requests = SIZES.map(|size| framed_produce(&topic, 0, size));
    let mut hog = site.broker.connect();
    for is_short in [false, true] {
        if is_short {
            hog.send_bytes(&announcement(90 * MIB, 20 * MIB));
        }
        let mut stream = site.connect();
        stream.write_all(&requests.concat()).unwrap();
        requests.iter().for_each(|_| read_reply(&mut stream).unwrap());
        for request in &requests {
            stream.conn.refresh_traffic_keys().unwrap();
            stream.write_all(request).unwrap();
            read_reply(&mut stream).unwrap();
        }
    }
    assert_eq!(site.broker.connect().list_offset(&topic, 0, LATEST).offset, 4 * SIZES.len() as i64);
}

#[test]
fn half_a_record_counts_as_memory_and_a_damaged_one_gets_an_alert() {
    let site = Site::start("");
    let mut stream = site.connect();
    stream.conn.complete_io(&mut stream.sock).unwrap();
    let record = [&[23, 3, 3, 0x40, 0][..], &[0; 0x4000]].concat();
    stream.sock.write_all(&record[..16_000]).unwrap();
    wait_for(|| process_figure(&site.broker, "request_bytes") > 32_000);
    stream.sock.write_all(&record[16_000..]).unwrap();
    let error = read_reply(&mut stream).unwrap_err().to_string();
    assert!(error.contains("BadRecordMac"), "{error}");
    wait_for(|| process_figure(&site.broker, "request_bytes") == 0);
}
