//! The UDP port beside a syslog listener's TCP port. One shard reads it.

use std::io;
use std::net::{SocketAddr, UdpSocket};
use std::rc::Rc;
use std::time::Duration;

use socket2::{Domain, Socket, Type};
use tokio::sync::oneshot;
use tokio::task::{JoinHandle, spawn_local};

use super::Node;
use crate::door::Entrances;
use crate::ingest;

/// For a burst that comes while the shard is busy. The kernel caps it at `net.core.rmem_max`.
const RECEIVE_BYTES: usize = 4 << 20;
/// How long closing waits for the disk to take the last messages.
const CLOSE_TIME_MAX: Duration = Duration::from_secs(2);

pub fn bind(address: SocketAddr, only_v6: bool) -> io::Result<UdpSocket> {
    let socket = Socket::new(Domain::for_address(address), Type::DGRAM, None)?;
    if address.is_ipv6() {
        socket.set_only_v6(only_v6)?;
    }
    socket.set_nonblocking(true)?;
    socket.set_recv_buffer_size(RECEIVE_BYTES)?;
    socket.bind(&address.into())?;
    Ok(socket.into())
}

pub struct Datagrams {
    stop: oneshot::Sender<()>,
    serving: JoinHandle<()>,
}

impl Datagrams {
    pub fn serve(node: Rc<Node>, socket: UdpSocket, entrance: Entrances) -> Datagrams {
        let (stop, stopped) = oneshot::channel();
        let serving = spawn_local(async move {
            // The first shard has the catalog's work besides.
            let shard = node.shared.shard_count() as u16 - 1;
            let serve = move |broker| ingest::serve_datagrams(broker, socket, entrance, stopped);
            if let Ok(Err(error)) = node.shared.send(shard, serve).await.await {
                node.report(format_args!("syslog over UDP has stopped: {error}"));
            }
        });
        Datagrams { stop, serving }
    }

    /// The port is free when this returns.
    pub async fn close(self) {
        drop(self.stop);
        let _ = tokio::time::timeout(CLOSE_TIME_MAX, self.serving).await;
    }
}
