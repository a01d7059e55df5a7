//! The Prometheus endpoint.

use std::rc::Rc;

use tokio::net::TcpStream;

use super::Node;

/// Takes over a connection to the metrics address.
pub(super) fn serve(_node: &Rc<Node>, _stream: TcpStream) {}
