//! What a listener asks of its clients, as it stands now, and a client's way in through it.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use arc_swap::ArcSwap;
use tokio::net::TcpStream;
use tokio::time::{Instant, timeout_at};

use super::stream::Stream;
use super::subject::subject;
use super::tls::Credentials;
use super::tls_session::Session;
use crate::broker::{Broker, Caller, Memory, Principal, Reservation};
use crate::config::Listener;

pub const LOGIN_TOO_SLOW: &str = "it has not shaken hands and logged in within limits.login_time";

/// What an idle connection costs, as measured: its task, and then TLS's keys and buffer.
const CONNECTION_BYTES: usize = 5 << 10;
const SESSION_BYTES: usize = 10 << 10;

pub type Entrances = Arc<ArcSwap<Entrance>>;

/// A reload, or a new certificate, swaps in another.
pub struct Entrance {
    pub listener: Listener,
    pub credentials: Option<Arc<Credentials>>,
}

pub struct Entered {
    pub stream: Stream,
    /// What the client is told, unless the listener says what to advertise.
    pub arrival: (String, u16),
    pub login_deadline: Instant,
    /// What the connection costs while idle.
    pub held: Reservation,
}

impl Entrance {
    pub fn connection_bytes(&self) -> usize {
        CONNECTION_BYTES + if self.credentials.is_some() { SESSION_BYTES } else { 0 }
    }

    /// Takes a client through TLS's handshake, and gives `caller` its principal.
    pub async fn enter(
        &self,
        broker: &Broker,
        caller: &Caller,
        tcp: std::net::TcpStream,
    ) -> io::Result<Entered> {
        let (local, memory) = (tcp.local_addr()?, &broker.shared.memory);
        let mut held = memory.reservation();
        held.grow(self.connection_bytes());
        let login_deadline = Instant::now() + broker.config().limits.login_time;
        let greeting = self.greet(TcpStream::from_std(tcp)?, local, memory);
        let (stream, principal, host) = timeout_at(login_deadline, greeting)
            .await
            .map_err(|_| io::Error::other(LOGIN_TOO_SLOW))??;
        caller.set_principal(principal);
        Ok(Entered { stream, arrival: (host, local.port()), login_deadline, held })
    }

    async fn greet(
        &self,
        tcp: TcpStream,
        local: SocketAddr,
        memory: &Arc<Memory>,
    ) -> io::Result<(Stream, Principal, String)> {
        let mut stream = Stream { tcp, tls: None };
        if let Some(credentials) = &self.credentials {
            stream.tls =
                Some(Session::accept(&stream.tcp, credentials, memory.reservation()).await?);
        }
        let (session, local) = (
            stream.tls.as_mut().map(|session| &session.get_mut().connection),
            local.ip().to_canonical(),
        );
        let asked = session.and_then(|session| session.server_name()).map(str::to_owned);
        let host =
            asked.or(self.credentials.as_ref().map(|credentials| credentials.host_for(local)));
        let principal = match session.and_then(|session| session.peer_certificates()?.first()) {
            _ if !self.listener.authenticates() => Principal::Anonymous,
            Some(certificate) if self.listener.sasl.is_empty() => Principal::Subject(
                subject(certificate)
                    .ok_or(io::Error::other(
                        "its certificate's subject is empty, too long or unreadable",
                    ))?
                    .into(),
            ),
            _ => Principal::Stranger,
        };
        Ok((stream, principal, host.unwrap_or(local.to_string())))
    }
}
