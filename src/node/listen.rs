//! The listening sockets, which follow the config. Closing one leaves its connections open.

use std::cell::RefCell;
use std::io::{self, ErrorKind};
use std::net::{SocketAddr, UdpSocket};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwap;
use socket2::{Domain, Socket, TcpKeepalive, Type};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::{JoinHandle, spawn_blocking, spawn_local};

use super::datagrams::{self, Datagrams};
use super::places::Places;
use super::{Node, NodeError, metrics};
use crate::config::{Config, Listener, Protocol};
use crate::door::{Credentials, Entrance, Entrances};
use crate::stats::EventKind;
use crate::{ingest, kafka};

const BACKLOG: i32 = 4096;
/// Finds devices that lost power, which never close their connections.
const KEEPALIVE: Duration = Duration::from_secs(120);
/// The pause after a failed accept, which usually means that descriptors have run out.
const ACCEPT_RETRY: Duration = Duration::from_millis(100);
/// How often port 0 is tried for a number that is free for UDP too.
const FREE_PORT_TRIES: usize = 16;

/// What a socket is opened with. A change to anything else keeps the socket.
#[derive(Clone, Copy, PartialEq)]
struct Plan {
    /// `None` is the metrics endpoint.
    protocol: Option<Protocol>,
    address: SocketAddr,
    takes_udp: bool,
    /// `[::]` takes IPv4 too, unless another listener has that port there.
    only_v6: bool,
    optional: bool,
    /// Its place in the config.
    index: usize,
}

fn plans(config: &Config) -> Vec<Plan> {
    let has_v4 = |port| {
        config.listeners.iter().any(|other| other.address.is_ipv4() && other.address.port() == port)
    };
    let plan = |address: SocketAddr| {
        let only_v6 = address.is_ipv6() && address.ip().is_unspecified() && has_v4(address.port());
        Plan { protocol: None, address, takes_udp: false, only_v6, optional: false, index: 0 }
    };
    let listeners = config.listeners.iter().enumerate().map(|(index, listener)| Plan {
        protocol: Some(listener.protocol),
        takes_udp: listener.takes_udp(),
        optional: listener.optional,
        index,
        ..plan(listener.address)
    });
    let index = config.listeners.len();
    listeners.chain(config.metrics.iter().map(|one| Plan { index, ..plan(one.address) })).collect()
}

pub struct Bound {
    plan: Plan,
    address: SocketAddr,
    socket: TcpListener,
    udp: Option<UdpSocket>,
    entrance: Entrances,
}

struct Door {
    plan: Plan,
    entrance: Entrances,
    address: SocketAddr,
    accepting: JoinHandle<()>,
    datagrams: Option<Datagrams>,
}

#[derive(Default)]
pub struct Doors {
    open: RefCell<Vec<Door>>,
    pub(super) places: Places,
}

pub fn bind_all(config: &Config) -> Result<Vec<Bound>, NodeError> {
    let entrances = entrances(config)?;
    bind(plans(config).into_iter().map(|plan| (plan, swappable(&entrances[plan.index]))))
}

fn swappable(entrance: &Arc<Entrance>) -> Entrances {
    Arc::new(ArcSwap::new(entrance.clone()))
}

/// It reads the listeners' certificates, and blocks.
fn entrances(config: &Config) -> Result<Vec<Arc<Entrance>>, NodeError> {
    let entrance = |listener: &Listener| {
        Ok(Arc::new(Entrance {
            listener: listener.clone(),
            credentials: Credentials::load(listener, None)?,
        }))
    };
    config.listeners.iter().chain(&config.metrics).map(entrance).collect()
}

fn bind(plans: impl IntoIterator<Item = (Plan, Entrances)>) -> Result<Vec<Bound>, NodeError> {
    let mut bound = Vec::new();
    for (plan, entrance) in plans {
        let tries = if plan.takes_udp && plan.address.port() == 0 { FREE_PORT_TRIES } else { 1 };
        let earlier = (1..tries).find_map(|_| bind_one(plan, entrance.clone()).ok());
        match earlier.map_or_else(|| bind_one(plan, entrance), Ok) {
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

fn bind_one(plan: Plan, entrance: Entrances) -> io::Result<Bound> {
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
    let address = socket.local_addr()?;
    let udp = plan.takes_udp.then(|| datagrams::bind(address, plan.only_v6)).transpose()?;
    Ok(Bound { plan, address, socket, udp, entrance })
}

impl Doors {
    pub fn connections(&self) -> usize {
        self.places.count()
    }

    /// Those that speak Kafka's protocol.
    pub fn addresses(&self) -> Vec<SocketAddr> {
        self.addresses_of(Protocol::Kafka)
    }

    /// The settings in effect at each listener, of any protocol.
    pub(super) fn listeners(&self) -> Vec<(SocketAddr, Listener)> {
        let doors = self.open.borrow();
        let listeners = doors.iter().filter(|door| door.plan.protocol.is_some());
        listeners.map(|door| (door.address, door.entrance.load().listener.clone())).collect()
    }

    /// Those of the listeners that have TLS.
    pub(super) fn secured(&self) -> Vec<Entrances> {
        let doors = self.open.borrow();
        let is_secured = |door: &&Door| door.entrance.load().credentials.is_some();
        doors.iter().filter(is_secured).map(|door| door.entrance.clone()).collect()
    }

    pub fn metrics_address(&self) -> Option<SocketAddr> {
        self.addresses_of(None).pop()
    }

    /// Such as `mqtt on 127.0.0.1:1883`, for each protocol but Kafka's that has a listener.
    pub fn describe_others(&self) -> Vec<String> {
        let describe = |&(name, protocol): &(&str, Protocol)| {
            let all = Vec::from_iter(self.addresses_of(protocol).iter().map(ToString::to_string));
            (protocol != Protocol::Kafka && !all.is_empty())
                .then(|| format!("{name} on {}", all.join(", ")))
        };
        Protocol::ALL.iter().filter_map(describe).collect()
    }

    pub fn addresses_of(&self, protocol: impl Into<Option<Protocol>>) -> Vec<SocketAddr> {
        let protocol = protocol.into();
        self.open
            .borrow()
            .iter()
            .filter(|door| door.plan.protocol == protocol)
            .map(|door| door.address)
            .collect()
    }

    pub(super) fn accept_on(&self, node: &Rc<Node>, sockets: Vec<Bound>) {
        let door = |Bound { plan, address, socket, udp, entrance }| Door {
            plan,
            address,
            accepting: spawn_local(accept(node.clone(), plan, socket, entrance.clone())),
            datagrams: udp.map(|udp| Datagrams::serve(node.clone(), udp, entrance.clone())),
            entrance,
        };
        self.open.borrow_mut().extend(sockets.into_iter().map(door));
    }

    /// Opens and closes sockets to match `config`. After an error all are as they were.
    pub(super) async fn open(&self, node: &Rc<Node>, config: &Config) -> Result<(), NodeError> {
        let wanted = config.clone();
        let entrances = spawn_blocking(move || entrances(&wanted))
            .await
            .map_err(|error| NodeError::Host(error.into()))??;
        let (mut added, mut removed, mut kept) = (plans(config), Vec::new(), Vec::new());
        for door in self.open.borrow().iter() {
            let same = |plan: &Plan| {
                Plan { optional: door.plan.optional, index: door.plan.index, ..*plan } == door.plan
            };
            match added.iter().position(same) {
                Some(place) => kept.push((door.entrance.clone(), added.remove(place).index)),
                None => removed.push(door.address),
            }
        }
        // A port can pass from one address to a wider one only by way of being closed.
        let in_the_way = |door: &Door| {
            removed.contains(&door.address)
                && added.iter().any(|plan| plan.address.port() == door.address.port())
        };
        let displaced = self.close(in_the_way).await;
        // Connections that came before their listener's socket was replaced follow its settings too.
        let with_entrance = |plan: Plan| {
            let is_same = |old: &Plan| (old.address, old.protocol) == (plan.address, plan.protocol);
            match displaced.iter().find(|(old, _)| is_same(old)) {
                Some((_, entrance)) => {
                    kept.push((entrance.clone(), plan.index));
                    (plan, entrance.clone())
                }
                None => (plan, swappable(&entrances[plan.index])),
            }
        };
        match bind(added.into_iter().map(with_entrance)) {
            Ok(sockets) => {
                kept.into_iter()
                    .for_each(|(entrance, index)| entrance.store(entrances[index].clone()));
                self.close(|door| removed.contains(&door.address)).await;
                self.accept_on(node, sockets);
                Ok(())
            }
            Err(error) => {
                self.accept_on(node, bind(displaced)?);
                Err(error)
            }
        }
    }

    pub async fn close_all(&self) {
        self.close(|_| true).await;
    }

    async fn close(&self, unwanted: impl Fn(&Door) -> bool) -> Vec<(Plan, Entrances)> {
        let doors: Vec<_> = self.open.borrow_mut().extract_if(.., |door| unwanted(door)).collect();
        let mut plans = Vec::new();
        for door in doors {
            door.accepting.abort();
            let _ = door.accepting.await;
            if let Some(datagrams) = door.datagrams {
                datagrams.close().await;
            }
            plans.push((door.plan, door.entrance));
        }
        plans
    }
}

async fn accept(node: Rc<Node>, plan: Plan, socket: TcpListener, entrance: Entrances) {
    for shard in (0..node.shared.shard_count() as u16).cycle() {
        let handed = match socket.accept().await {
            Ok((stream, _)) if plan.protocol.is_none() => {
                metrics::serve(&node, stream, &entrance);
                Ok(())
            }
            Ok((stream, peer)) => hand_over(&node, entrance.clone(), stream, peer, shard).await,
            Err(error) => Err(error),
        };
        if let Err(error) = handed {
            node.report_as(EventKind::Refused, format_args!("cannot accept a connection: {error}"));
            tokio::time::sleep(ACCEPT_RETRY).await;
        }
    }
}

async fn hand_over(
    node: &Node,
    entrance: Entrances,
    stream: TcpStream,
    peer: SocketAddr,
    shard: u16,
) -> io::Result<()> {
    let (bytes, config) = (entrance.load().connection_bytes(), node.shared.config.load_full());
    let place = match node.doors.places.take(peer.ip(), bytes, &config.limits) {
        Ok(place) => place,
        Err(limit) => {
            let message = format!("client at {}: refused, as {limit}", peer.ip());
            node.report_as(EventKind::Refused, message);
            return Ok(());
        }
    };
    if let Some((receive, send)) = place.buffers {
        rustix::net::sockopt::set_socket_recv_buffer_size(&stream, receive)?;
        rustix::net::sockopt::set_socket_send_buffer_size(&stream, send)?;
    }
    let stream = stream.into_std()?;
    let serve = async move |broker| {
        // Boxed, or the task would hold room for it twice.
        if entrance.load().listener.is_kafka() {
            return Box::pin(kafka::serve(broker, stream, entrance, Box::new(place))).await;
        }
        Box::pin(ingest::serve(broker, stream, entrance)).await;
        drop(place);
    };
    drop(node.shared.send(shard, serve).await);
    Ok(())
}
