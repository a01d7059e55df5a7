//! The address that a client is told to come back to.

use std::net::TcpListener;

use kafka_protocol::messages::{DescribeClusterRequest, FindCoordinatorRequest};

use crate::peer::*;

/// As Metadata, FindCoordinator and DescribeCluster give it.
fn advertised(address: &str) -> [String; 3] {
    let mut c = Connection::open(address);
    let listed = c.call(12, &metadata_request(&[])).brokers.remove(0);
    let found = c.call(0, &new!(FindCoordinatorRequest, key = text("g")));
    let described = c.call(0, &DescribeClusterRequest::default()).brokers.remove(0);
    [(listed.host, listed.port), (found.host, found.port), (described.host, described.port)]
        .map(|(host, port)| format!("{host}:{port}"))
}

fn listening(config: &str) -> Option<Broker> {
    kafka_address().is_none().then(|| Broker::builder().own_listeners().config(config).start())
}

#[test]
fn each_listener_advertises_its_own_address_or_the_one_that_it_is_given() {
    let config = "listener = [{ address = '127.0.0.1:0' }, { address = '127.0.0.2:0' },
        { address = '127.0.0.3:0', advertise = 'gateway.invalid:19092' }]";
    let Some(broker) = listening(config) else { return };
    let [first, second, mapped] = broker.addresses() else { panic!("{:?}", broker.addresses()) };
    for (reached, told) in [(first, &**first), (second, second), (mapped, "gateway.invalid:19092")]
    {
        assert_eq!(advertised(reached), [told; 3]);
    }
}

/// librdkafka may take either for `localhost`.
#[test]
fn a_client_of_the_ipv6_loopback_is_told_to_stay_on_it() {
    if TcpListener::bind("[::1]:0").is_err() {
        return eprintln!("skipped: this machine has no IPv6");
    }
    let Some(broker) = listening("listener = [{ address = '[::1]:0' }]") else { return };
    let told = broker.address().replace(['[', ']'], "");
    assert_eq!(advertised(broker.address()), [&*told; 3]);
}
