//! What a listener asks of its clients, as it stands now, and a client's way in through it.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use tokio::net::TcpStream;

use super::stream::Stream;
use super::tls::{self, Credentials};
use super::tls_session::Session;
use crate::broker::{Memory, Principal};
use crate::config::Listener;

/// What an idle connection costs, as measured: its task, and then TLS's keys and buffer.
const CONNECTION_BYTES: usize = 5 << 10;
const SESSION_BYTES: usize = 10 << 10;

/// A reload, or a new certificate, swaps in another.
pub struct Entrance {
    pub listener: Listener,
    pub credentials: Option<Arc<Credentials>>,
}

pub(super) struct Entered {
    pub stream: Stream,
    pub principal: Principal,
    /// What the client is told, unless the listener says what to advertise.
    pub host: String,
}

impl Entrance {
    pub fn connection_bytes(&self) -> usize {
        CONNECTION_BYTES + if self.credentials.is_some() { SESSION_BYTES } else { 0 }
    }

    pub(super) async fn enter(
        &self,
        tcp: TcpStream,
        local: SocketAddr,
        memory: &Arc<Memory>,
    ) -> io::Result<Entered> {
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
                tls::subject(certificate)
                    .ok_or(io::Error::other(
                        "its certificate's subject is empty, too long or unreadable",
                    ))?
                    .into(),
            ),
            _ => Principal::Stranger,
        };
        Ok(Entered { stream, principal, host: host.unwrap_or(local.to_string()) })
    }
}
