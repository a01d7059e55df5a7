//! Listeners: accepts connections and deals them out to the shards.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use socket2::{Domain, SockRef, Socket, TcpKeepalive, Type};
use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use tokio::task::JoinSet;

use super::{Node, NodeError};
use crate::config::Listener;
use crate::kafka;
use crate::stats::EventKind;

const BACKLOG: i32 = 4096;
/// Finds devices that lost power, which never close their connections.
const KEEPALIVE: Duration = Duration::from_secs(120);
/// The pause after a failed accept, which usually means that descriptors have run out.
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

pub struct Bound {
    pub address: SocketAddr,
    socket: std::net::TcpListener,
    advertise: Option<(String, u16)>,
}

pub fn bind(listeners: &[Listener]) -> Result<Vec<Bound>, NodeError> {
    let mut bound = Vec::new();
    for listener in listeners {
        // `[::]` takes IPv4 too, unless another listener has that port there.
        let shares_port = |other: &Listener| {
            other.address.is_ipv4() && other.address.port() == listener.address.port()
        };
        match bind_one(listener, listeners.iter().any(shares_port)) {
            Ok(one) => bound.push(one),
            Err(error) if error.kind() == ErrorKind::AddrInUse => {
                return Err(NodeError::PortTaken(listener.address));
            }
            Err(_) if listener.optional => {}
            Err(error) => return Err(NodeError::Listen(listener.address, error)),
        }
    }
    Ok(bound)
}

fn bind_one(listener: &Listener, only_v6: bool) -> io::Result<Bound> {
    let socket = Socket::new(Domain::for_address(listener.address), Type::STREAM, None)?;
    if listener.address.is_ipv6() {
        socket.set_only_v6(only_v6)?;
    }
    socket.set_reuse_address(true)?;
    socket.set_nonblocking(true)?;
    // Accepted sockets inherit these two.
    socket.set_tcp_nodelay(true)?;
    SockRef::from(&socket).set_tcp_keepalive(&TcpKeepalive::new().with_time(KEEPALIVE))?;
    socket.bind(&listener.address.into())?;
    socket.listen(BACKLOG)?;
    let socket = std::net::TcpListener::from(socket);
    Ok(Bound { address: socket.local_addr()?, socket, advertise: listener.advertise.clone() })
}

pub fn accept_all(
    listeners: Vec<Bound>,
    node: &Rc<Node>,
    tasks: &mut JoinSet<()>,
) -> Result<(), NodeError> {
    let places = Arc::new(Semaphore::new(node.shared.config.load().limits.connections));
    for Bound { address, socket, advertise } in listeners {
        let socket =
            TcpListener::from_std(socket).map_err(|error| NodeError::Listen(address, error))?;
        tasks.spawn_local(accept(socket, advertise, node.clone(), places.clone()));
    }
    Ok(())
}

async fn accept(
    socket: TcpListener,
    advertise: Option<(String, u16)>,
    node: Rc<Node>,
    places: Arc<Semaphore>,
) {
    let (shared, stats) = (&node.shared, &node.shared.stats[0]);
    for shard in (0..shared.shard_count() as u16).cycle() {
        let accepted =
            socket.accept().await.and_then(|(stream, peer)| Ok((stream.into_std()?, peer)));
        let (stream, peer) = match accepted {
            Ok(accepted) => accepted,
            Err(error) => {
                stats.report(
                    EventKind::Refused,
                    format_args!("cannot accept a connection: {error}"),
                );
                tokio::time::sleep(ACCEPT_RETRY).await;
                continue;
            }
        };
        let Ok(place) = places.clone().try_acquire_owned() else {
            let limit = shared.config.load().limits.connections;
            let message =
                format!("client at {}: refused, as limits.connections is {limit}", peer.ip());
            stats.report(EventKind::Refused, message);
            continue;
        };
        let advertise = advertise.clone();
        let serve = async move |broker| {
            kafka::serve(broker, stream, advertise).await;
            drop(place);
        };
        drop(shared.send(shard, serve).await);
    }
}
