//! What protected listeners say of themselves.

use std::io::{Read, Write};
use std::net::TcpStream;

use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::protocol::{Decodable, HeaderVersion, Request};

use super::*;
use crate::describe_configs::BROKER;

/// The first listener is open to all, and the second needs SASL.
fn start(config: String) -> Option<Site> {
    kafka_address().is_none().then(|| {
        let broker = Broker::builder().own_listeners().config(config).start();
        let mut site = Site::at(broker.address(), &broker.addresses()[1]);
        site.broker = Some(broker);
        site
    })
}

fn call<R: Request>(stream: &mut (impl Read + Write), version: i16, request: &R) -> R::Response {
    let (frame, mut length) = (request_frame(version, 1, None, request), [0; 4]);
    stream.write_all(&[&(frame.len() as u32).to_be_bytes(), &frame[..]].concat()).unwrap();
    stream.read_exact(&mut length).unwrap();
    let mut reply = vec![0; u32::from_be_bytes(length) as usize];
    stream.read_exact(&mut reply).unwrap();
    let mut reply = Bytes::from(reply);
    ResponseHeader::decode(&mut reply, R::Response::header_version(version)).unwrap();
    R::Response::decode(&mut reply, version).unwrap()
}

/// `listeners` and `advertised.listeners`.
fn described(mut stream: impl Read + Write, user: Option<&str>) -> [String; 2] {
    if let Some(user) = user {
        call(&mut stream, 1, &new!(SaslHandshakeRequest, mechanism = text("PLAIN")));
        let message = format!("\0{user}\0{}", *PASSWORD);
        let login = new!(SaslAuthenticateRequest, auth_bytes = message.into());
        assert_eq!(error(call(&mut stream, 2, &login).error_code), None);
    }
    let broker = new!(DescribeConfigsResource, resource_type = BROKER, resource_name = text("1"));
    let request = new!(DescribeConfigsRequest, resources = vec![broker]);
    let settings = call(&mut stream, 4, &request).results.remove(0).configs;
    ["listeners", "advertised.listeners"].map(|name| {
        let setting = settings.iter().find(|setting| setting.name.as_str() == name);
        setting.expect(name).value.as_deref().unwrap().to_owned()
    })
}

#[test]
fn the_brokers_settings_name_each_listeners_security_protocol() {
    let files = Files::new();
    let (tls, sasl) = (files.listener_keys(), "sasl = 'PLAIN'");
    let both = format!("{tls}{sasl}");
    let listeners = (1..).zip(["", sasl, &tls, &both]).map(|(n, keys)| {
        format!("[[listener]]\naddress = '127.0.0.{n}:0'\nadvertise = 'edge.invalid:{n}'\n{keys}\n")
    });
    let Some(mut site) = start(listeners.collect()) else { return };
    let user = site.user(&[(Operation::DescribeConfigs, ResourceType::Cluster)]);
    let addresses = site.broker().addresses();
    let plain = |index: usize| {
        let stream = TcpStream::connect(&addresses[index]).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        stream
    };
    let secured = |index: usize| files.connect(&addresses[index], None);
    let all = "PLAINTEXT://127.0.0.1:0,SASL_PLAINTEXT://127.0.0.2:0,\
        SSL://127.0.0.3:0,SASL_SSL://127.0.0.4:0";
    assert_eq!(described(plain(0), None), [all, "PLAINTEXT://edge.invalid:1"]);
    assert_eq!(described(plain(1), Some(&user)), [all, "SASL_PLAINTEXT://edge.invalid:2"]);
    assert_eq!(described(secured(2), None), [all, "SSL://edge.invalid:3"]);
    assert_eq!(described(secured(3), Some(&user)), [all, "SASL_SSL://edge.invalid:4"]);
}

/// It needs a login, so that the test opens nothing to the network.
#[test]
fn a_listener_on_all_addresses_advertises_the_one_that_was_reached() {
    let config = "listener = [{ address = '127.0.0.1:0' },
        { address = '0.0.0.0:0', sasl = 'SCRAM-SHA-256' }]";
    let Some(mut site) = start(config.into()) else { return };
    let (user, bound) = (site.user(&[]), site.sasl_address.clone());
    for host in ["127.0.0.1", "127.0.0.2"] {
        site.sasl_address = bound.replace("0.0.0.0", host);
        let told = site.log_in(&user).call(12, &metadata_request(&[])).brokers.remove(0);
        assert_eq!(format!("{}:{}", told.host, told.port), site.sasl_address);
    }
}
