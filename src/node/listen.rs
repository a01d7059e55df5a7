//! The listening sockets, which follow the config. Closing one leaves its connections open.

use std::cell::RefCell;
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use socket2::{Domain, Socket, TcpKeepalive, Type};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::{JoinHandle, spawn_local};

use super::{Node, NodeError, metrics};
use crate::config::Config;
use crate::kafka;
use crate::stats::EventKind;

const BACKLOG: i32 = 4096;
/// Finds devices that lost power, which never close their connections.
const KEEPALIVE: Duration = Duration::from_secs(120);
/// The pause after a failed accept, which usually means that descriptors have run out.
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, PartialEq)]
enum Protocol {
    Kafka,
    Metrics,
}

/// What a socket is opened with. A change to anything else keeps the socket.
#[derive(Clone, Copy, PartialEq)]
struct Plan {
    protocol: Protocol,
    address: SocketAddr,
    /// `[::]` takes IPv4 too, unless another listener has that port there.
    only_v6: bool,
    optional: bool,
}

fn plans(config: &Config) -> Vec<Plan> {
    let has_v4 = |port| {
        config.listeners.iter().any(|other| other.address.is_ipv4() && other.address.port() == port)
    };
    let plan = |protocol, address: SocketAddr, optional| {
        let only_v6 = address.is_ipv6() && address.ip().is_unspecified() && has_v4(address.port());
        Plan { protocol, address, only_v6, optional }
    };
    let kafka = config
        .listeners
        .iter()
        .map(|listener| plan(Protocol::Kafka, listener.address, listener.optional));
    kafka
        .chain(config.metrics_address.map(|address| plan(Protocol::Metrics, address, false)))
        .collect()
}

pub struct Bound {
    plan: Plan,
    address: SocketAddr,
    socket: TcpListener,
}

struct Door {
    plan: Plan,
    address: SocketAddr,
    accepting: JoinHandle<()>,
}

#[derive(Default)]
pub struct Doors {
    open: RefCell<Vec<Door>>,
    /// Each connection holds a reference.
    places: Arc<()>,
}

pub fn bind_all(config: &Config) -> Result<Vec<Bound>, NodeError> {
    bind(&plans(config))
}

fn bind(plans: &[Plan]) -> Result<Vec<Bound>, NodeError> {
    let mut bound = Vec::new();
    for &plan in plans {
        match bind_one(plan) {
            Ok(one) => bound.push(one),
            Err(error) if error.kind() == ErrorKind::AddrInUse => {
                return Err(NodeError::PortTaken(plan.address));
            }
            Err(_) if plan.optional => {}
            Err(error) => return Err(NodeError::Listen(plan.address, error)),
        }
    }
    Ok(bound)
}

fn bind_one(plan: Plan) -> io::Result<Bound> {
    let socket = Socket::new(Domain::for_address(plan.address), Type::STREAM, None)?;
    if plan.address.is_ipv6() {
        socket.set_only_v6(plan.only_v6)?;
    }
    socket.set_reuse_address(true)?;
    socket.set_nonblocking(true)?;
    // Accepted sockets inherit these two.
    socket.set_tcp_nodelay(true)?;
    socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(KEEPALIVE))?;
    socket.bind(&plan.address.into())?;
    socket.listen(BACKLOG)?;
    let socket = TcpListener::from_std(socket.into())?;
    Ok(Bound { plan, address: socket.local_addr()?, socket })
}

impl Doors {
    pub fn connections(&self) -> usize {
        Arc::strong_count(&self.places) - 1
    }

    /// Those that speak Kafka's protocol.
    pub fn addresses(&self) -> Vec<SocketAddr> {
        self.addresses_of(Protocol::Kafka)
    }

    pub fn metrics_address(&self) -> Option<SocketAddr> {
        self.addresses_of(Protocol::Metrics).pop()
    }

    fn addresses_of(&self, protocol: Protocol) -> Vec<SocketAddr> {
        self.open
            .borrow()
            .iter()
            .filter(|door| door.plan.protocol == protocol)
            .map(|door| door.address)
            .collect()
    }

    pub(super) fn accept_on(&self, node: &Rc<Node>, sockets: Vec<Bound>) {
        let door = |Bound { plan, address, socket }| Door {
            plan,
            address,
            accepting: spawn_local(accept(node.clone(), plan, socket)),
        };
        self.open.borrow_mut().extend(sockets.into_iter().map(door));
    }

    /// Opens and closes sockets to match `config`. After an error all are as they were.
    pub(super) async fn open(&self, node: &Rc<Node>, config: &Config) -> Result<(), NodeError> {
        let (mut added, mut removed) = (plans(config), Vec::new());
        for door in self.open.borrow().iter() {
            let same = |plan: &Plan| Plan { optional: door.plan.optional, ..*plan } == door.plan;
            match added.iter().position(same) {
                Some(kept) => drop(added.remove(kept)),
                None => removed.push(door.address),
            }
        }
        // A port can pass from one address to a wider one only by way of being closed.
        let in_the_way = |door: &Door| {
            removed.contains(&door.address)
                && added.iter().any(|plan| plan.address.port() == door.address.port())
        };
        let displaced = self.close(in_the_way).await;
        match bind(&added) {
            Ok(sockets) => {
                self.close(|door| removed.contains(&door.address)).await;
                self.accept_on(node, sockets);
                Ok(())
            }
            Err(error) => {
                self.accept_on(node, bind(&displaced)?);
                Err(error)
            }
        }
    }

    pub async fn close_all(&self) {
        self.close(|_| true).await;
    }

    async fn close(&self, unwanted: impl Fn(&Door) -> bool) -> Vec<Plan> {
        let doors: Vec<_> = self.open.borrow_mut().extract_if(.., |door| unwanted(door)).collect();
        let mut plans = Vec::new();
        for door in doors {
            door.accepting.abort();
            let _ = door.accepting.await;
            plans.push(door.plan);
        }
        plans
    }
}

async fn accept(node: Rc<Node>, plan: Plan, socket: TcpListener) {
    for shard in (0..node.shared.shard_count() as u16).cycle() {
        let handed = match socket.accept().await {
            Ok((stream, _)) if plan.protocol == Protocol::Metrics => {
                metrics::serve(&node, stream);
                Ok(())
            }
            Ok((stream, peer)) => hand_over(&node, plan, stream, peer, shard).await,
            Err(error) => Err(error),
        };
        if let Err(error) = handed {
            node.shared.stats[0]
                .report(EventKind::Refused, format_args!("cannot accept a connection: {error}"));
            tokio::time::sleep(ACCEPT_RETRY).await;
        }
    }
}

async fn hand_over(
    node: &Node,
    plan: Plan,
    stream: TcpStream,
    peer: SocketAddr,
    shard: u16,
) -> io::Result<()> {
    let limit = node.shared.config.load().limits.connections;
    if node.doors.connections() >= limit {
        let message = format!("client at {}: refused, as limits.connections is {limit}", peer.ip());
        node.shared.stats[0].report(EventKind::Refused, message);
        return Ok(());
    }
    let (stream, place) = (stream.into_std()?, node.doors.places.clone());
    let serve = async move |broker| {
        kafka::serve(broker, stream, plan.address).await;
        drop(place);
    };
    drop(node.shared.send(shard, serve).await);
    Ok(())
}
