//! Metrics and health behind TLS and a login.

use std::io::Read;
use std::net::TcpStream;

use base64::prelude::{BASE64_STANDARD, Engine};

use super::*;
use crate::common::wait_for;

/// The whole reply, which is empty if the handshake fails.
fn get(mut stream: impl Read + Write, path: &str, login: Option<&str>) -> String {
    let header = |login| format!("Authorization: Basic {}\r\n", BASE64_STANDARD.encode(login));
    let request = format!("GET {path} HTTP/1.1\r\n{}\r\n", login.map(header).unwrap_or_default());
    let mut reply = Vec::new();
    let _ = stream.write_all(request.as_bytes()).and_then(|()| stream.read_to_end(&mut reply));
    String::from_utf8_lossy(&reply).into_owned()
}

#[test]
fn only_those_who_may_describe_the_cluster_see_metrics_or_health() {
    let site = Site::start("");
    site.files.issue("metrics", 3001);
    let [cert, key, ca] = ["metrics.pem", "metrics.key", "ca.pem"].map(|it| site.files.path(it));
    let listeners = fs::read_to_string(site.broker.config_path()).unwrap();
    let protect = |keys: &str| {
        let tls = format!("address = '127.0.0.1:0'\ntls_cert = {cert:?}\ntls_key = {key:?}");
        site.broker.reload_with(format!("{listeners}[metrics]\n{tls}\n{keys}")).unwrap();
    };
    let allow =
        |user: &str| site.admin(&format!("acl add {user} --operation describe --cluster")).unwrap();
    protect("sasl = 'PLAIN'");
    let address = site.json("status")["metrics_address"].as_str().unwrap().to_owned();
    let ask = |path, identity, login| get(site.files.connect(&address, identity), path, login);
    let ann = format!("ann:{}", site.password);
    for path in ["/metrics", "/health", "/ready"] {
        let reply = ask(path, None, None);
        assert!(reply.starts_with("HTTP/1.1 401") && reply.contains("Basic realm"), "{reply}");
    }
    assert!(ask("/health", None, Some("ann:wrong")).starts_with("HTTP/1.1 401"));
    assert!(ask("/health", None, Some(&ann)).starts_with("HTTP/1.1 403"));
    allow("ann");
    assert!(!get(TcpStream::connect(&address).unwrap(), "/health", Some(&ann)).contains("HTTP"));

    // Those who have not logged in take none of the 16 places.
    let _silent = Vec::from_iter((0..20).map(|_| TcpStream::connect(&address).unwrap()));
    assert!(ask("/ready", None, Some(&ann)).ends_with("\r\n\r\nok\n"));
    let page = ask("/metrics", None, Some(&ann));
    assert!(page.contains("weirlog_shard_up") && page.contains("metrics.pem"), "{page}");
    site.admin("user delete ann --yes").unwrap();
    assert!(ask("/metrics", None, Some(&ann)).starts_with("HTTP/1.1 401"));

    protect(&format!("tls_client_ca = {ca:?}"));
    assert_eq!(ask("/health", None, None), "");
    assert!(ask("/health", Some("pump"), None).starts_with("HTTP/1.1 403"));
    allow("CN=pump");
    wait_for(|| ask("/health", Some("pump"), None).ends_with("\r\n\r\nok\n"));
}
