//! The doors for devices without a Kafka client: MQTT, HTTP, OTLP and syslog.
//!
//! A protocol's `serve` gets a [`Sender`] and its socket, past TLS. It reads with
//! [`Frames`](crate::door::Frames) and writes with [`send::bytes`](crate::door::send::bytes), or
//! lends the socket to a library as a [`Duplex`](crate::door::Duplex). What it reads goes to
//! [`Sender::submit`] or [`Sender::submit_all`], and is acknowledged when its receipt resolves.

mod gather;
pub(crate) mod http;
pub(crate) mod mqtt;
pub(crate) mod otlp;
mod refusal;
mod sender;
pub(crate) mod syslog;

use std::io;
use std::rc::Rc;

use futures_util::future::LocalBoxFuture;

use crate::broker::Broker;
use crate::config::Protocol;
use crate::door::{self, Entrances, Stream};
use crate::stats::DoorCounter;

pub use gather::{Header, RECORDS_MAX, Receipt, Receipts, Record, Stored};
pub use refusal::{Refusal, RequestRefusal};
pub use sender::Sender;
pub use syslog::serve_datagrams;

/// The last headers of every record. A sender's own headers of these names are left out.
pub mod header {
    /// The IP address that it came from.
    pub const SENDER: &[u8] = b"weirlog.sender";
    /// On a listener that authenticates: the user's name, or the certificate's subject.
    pub const USER: &[u8] = b"weirlog.user";
}

/// Serves a client until either side closes.
pub async fn serve(broker: Rc<Broker>, tcp: std::net::TcpStream, entrance: Entrances) {
    // All are boxed, so that a connection's task has the size of its own protocol's.
    let Some((sender, stream)) = Box::pin(Sender::admit(broker, tcp, entrance)).await else {
        return;
    };
    sender.count(DoorCounter::Opened, 1);
    let ended = speak(sender.clone(), stream).await;
    sender.count(DoorCounter::Closed, 1);
    match ended {
        Err(error) if !door::is_farewell(&error) => {
            sender.report(format_args!("the connection is closed: {error}"))
        }
        _ => {}
    }
}

fn speak(sender: Rc<Sender>, stream: Stream) -> LocalBoxFuture<'static, io::Result<()>> {
    match sender.protocol {
        Protocol::Mqtt => Box::pin(mqtt::serve(sender, stream)),
        Protocol::Http | Protocol::Otlp => Box::pin(http::serve(sender, stream)),
        Protocol::Syslog => Box::pin(syslog::serve(sender, stream)),
        Protocol::Kafka => unreachable!("Kafka's protocol has a door of its own"),
    }
}
