//! Syslog in datagrams, one message each. Nothing holds their senders back, so what cannot be
//! stored is counted, be it refused here or dropped by the kernel.

use std::collections::VecDeque;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsFd;
use std::pin::pin;
use std::rc::Rc;
use std::time::Duration;

use tokio::net::UdpSocket;
use tokio::time::{Instant, sleep_until};

use super::framing::{PART_BYTES_MAX, without_ending};
use super::{Message, failure, fields, key_of, weight};
use crate::broker::Broker;
use crate::door::Entrances;
use crate::ingest::{Receipt, Sender};
use crate::stats::DoorCounter;

/// Of messages that are not durable yet. Past it the socket is not read.
const WAITING_BYTES_MAX: usize = 16 << 20;
/// While memory is short.
const WAITING_BYTES_SHORT: usize = 256 << 10;
/// What a message takes besides its record, roughly.
const MESSAGE_BYTES: usize = 64;
/// The kernel is asked what it has dropped this long after a datagram, so never by an idle broker.
const LOOK_DELAY: Duration = Duration::from_secs(1);

struct Port {
    /// Stands for all who send to it.
    sender: Sender,
    waiting: VecDeque<(Receipt, IpAddr)>,
    waiting_bytes: usize,
    unheard_until: Option<Instant>,
    /// Its quota's debt may outlast that.
    owes_more: bool,
    next_look: Option<Instant>,
    kernel_drops: u32,
}

/// Serves until `stop` resolves, and then stores what the socket still holds.
pub async fn serve_datagrams(
    broker: Rc<Broker>,
    socket: std::net::UdpSocket,
    entrance: Entrances,
    stop: impl Future,
) -> io::Result<()> {
    let (socket, mut stop) = (UdpSocket::from_std(socket)?, pin!(stop));
    let mut port = Port {
        sender: Sender::new(broker, socket.local_addr()?, entrance),
        waiting: VecDeque::new(),
        waiting_bytes: 0,
        unheard_until: None,
        owes_more: false,
        next_look: None,
        kernel_drops: 0,
    };
    port.sender.caller.usage.borrow_mut().software = "all who send over UDP".into();
    let (mut buffer, mut alarm) = (vec![0; PART_BYTES_MAX], pin!(sleep_until(Instant::now())));
    loop {
        let due = port.next_look.into_iter().chain(port.unheard_until).min();
        if let Some(due) = due.filter(|&due| due != alarm.deadline()) {
            alarm.as_mut().reset(due);
        }
        let may_read = port.unheard_until.is_none() && port.has_room();
        tokio::select! {
            biased;
            _ = &mut stop => break,
            () = &mut alarm, if due.is_some() => port.review(&socket).await,
            () = port.settle_oldest(), if !port.waiting.is_empty() => {}
            received = socket.recv_from(&mut buffer), if may_read => match received {
                Ok((length, from)) => port.take(&buffer[..length], from).await,
                Err(error) => port.sender.report(format_args!("cannot receive: {error}")),
            },
        }
    }
    let socket = socket.into_std()?;
    while port.has_room()
        && let Ok((length, from)) = socket.recv_from(&mut buffer)
    {
        port.take(&buffer[..length], from).await;
    }
    drop(socket);
    while !port.waiting.is_empty() {
        port.settle_oldest().await;
    }
    Ok(())
}

impl Port {
    fn has_room(&self) -> bool {
        self.waiting_bytes < WAITING_BYTES_SHORT
            || (self.waiting_bytes < WAITING_BYTES_MAX
                && self.sender.broker.shared.memory.has_room())
    }

    async fn take(&mut self, datagram: &[u8], from: SocketAddr) {
        self.next_look.get_or_insert_with(|| Instant::now() + LOOK_DELAY);
        let (bytes, sender) = (without_ending(datagram), &self.sender);
        if bytes.is_empty() {
            return;
        }
        sender.set_host(from.ip());
        let fields = fields::parse(bytes);
        sender.count(DoorCounter::Unparsed, fields.is_none().into());
        let key = key_of(sender, fields);
        let submitted = Message { bytes, key: &key, fields, part: None }.submit(sender).await;
        let debt = sender.charge(weight(bytes.len(), &submitted));
        match submitted {
            Ok(receipt) => {
                self.waiting_bytes += MESSAGE_BYTES + receipt.bytes();
                self.waiting.push_back((receipt, from.ip()));
            }
            Err(cause) => sender.note_dropped(1, cause),
        }
        self.throttle(debt);
    }

    fn throttle(&mut self, debt: Duration) {
        self.unheard_until = (!debt.is_zero()).then(|| Instant::now() + debt);
        self.owes_more = debt == Broker::QUOTA_WAIT_MAX;
    }

    /// It is safe to cancel.
    async fn settle_oldest(&mut self) {
        let Some((receipt, from)) = self.waiting.front_mut() else { return };
        if let Some(cause) = failure((&mut *receipt).await) {
            self.sender.set_host(*from);
            self.sender.note_dropped(1, cause);
        }
        self.waiting_bytes -= MESSAGE_BYTES + receipt.bytes();
        self.waiting.pop_front();
    }

    async fn review(&mut self, socket: &UdpSocket) {
        let now = Instant::now();
        if self.unheard_until.take_if(|until| *until <= now).is_some() && self.owes_more {
            self.throttle(self.sender.debt());
            // The kernel drops what comes meanwhile.
            self.next_look = Some(now);
        }
        if self.next_look.take_if(|look| *look <= now).is_none() {
            return;
        }
        let Ok((address, stat)) = socket
            .local_addr()
            .and_then(|address| Ok((address, rustix::fs::fstat(socket.as_fd())?)))
        else {
            return;
        };
        let path = if address.is_ipv4() { "/proc/self/net/udp" } else { "/proc/self/net/udp6" };
        let table = self.sender.broker.shard.io.run(move || std::fs::read_to_string(path)).await;
        let drops = table.ok().and_then(|table| drops_of(&table, &stat.st_ino.to_string()));
        if let Some(drops) = drops.filter(|&drops| drops != self.kernel_drops) {
            let lost = drops.wrapping_sub(std::mem::replace(&mut self.kernel_drops, drops));
            let cause = "datagrams came faster than they were taken; use TCP, or raise \
                         net.core.rmem_max or the quota";
            self.sender.set_host(address.ip());
            self.sender.note_dropped(lost.into(), cause);
        }
    }
}

fn drops_of(table: &str, inode: &str) -> Option<u32> {
    const INODE_COLUMN: usize = 9;
    let is_ours = |line: &&str| line.split_whitespace().nth(INODE_COLUMN) == Some(inode);
    table.lines().find(is_ours)?.split_whitespace().last()?.parse().ok()
}
