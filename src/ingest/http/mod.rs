//! HTTP/1.1, for the door that takes records and for [OTLP](super::otlp).
//!
//! hyper reads the requests, one at a time on each connection. All that a head can show to be wrong
//! is refused before its body is read.

pub(super) mod body;
mod guest;
pub(crate) mod gzip;
pub(crate) mod head;
pub(crate) mod lines;
mod login;
mod post;
pub(super) mod reply;
mod vigil;

use std::convert::Infallible;
use std::error::Error;
use std::io;
use std::rc::Rc;
use std::time::Duration;

use hyper::body::{Body as _, Incoming};
use hyper::header::{CONNECTION, HeaderValue};
use hyper::http::request::Parts;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Request, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::time::{Instant, sleep, timeout};

use super::{Sender, otlp};
use crate::config::Protocol;
use crate::door::{Duplex, Stream};
use body::Unread;
use login::Logins;
use reply::{Failure, Reply};
use vigil::Vigil;

pub use guest::serve_guest;

/// For a request's line and headers, and what is read of a body at once.
const BUFFER_BYTES_MAX: usize = 16 << 10;
/// Clients give up on a request after ten seconds or so.
const THROTTLE_MAX: Duration = Duration::from_secs(3);
/// How long the rest of a refused request is thrown away, and how long it may pause.
const LINGER: Duration = Duration::from_secs(30);
const LINGER_PAUSE: Duration = Duration::from_secs(2);

struct Connection {
    sender: Rc<Sender>,
    logins: Logins,
    vigil: Vigil,
}

pub(super) async fn serve(sender: Rc<Sender>, stream: Stream) -> io::Result<()> {
    let (vigil, stream) = (Vigil::new(sender.broker.clone()), Rc::new(stream));
    let connection = Connection { sender: sender.clone(), logins: Logins::default(), vigil };
    tokio::select! {
        biased;
        // Boxed, so that a client that has sent nothing costs little.
        ended = async {
            stream.readable().await?;
            Box::pin(connection.converse(&stream)).await
        } => ended?,
        ended = connection.vigil.expired() => return ended,
        cause = sender.unwelcome() => return Err(io::Error::other(cause)),
    }
    let _ = timeout(LINGER, linger(&stream)).await;
    Ok(())
}

/// To close a socket with unread bytes resets it, and a client that is still sending would then
/// never see why it was refused.
async fn linger(stream: &Stream) {
    while let Ok(Ok(())) = timeout(LINGER_PAUSE, stream.tcp.readable()).await {
        // Read apart from the match, so that the buffer adds nothing to the size of the task.
        let read = stream.tcp.try_read(&mut [0; BUFFER_BYTES_MAX]);
        match read {
            Ok(1..) => tokio::task::consume_budget().await,
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            _ => return,
        }
    }
}

impl Connection {
    async fn converse(&self, stream: &Rc<Stream>) -> io::Result<()> {
        let _buffers = self.vigil.admit(stream.backlog()?).await;
        let service =
            service_fn(|request| async { Ok::<_, Infallible>(self.answer(request).await) });
        let socket = TokioIo::new(Duplex::new(self.sender.broker.clone(), stream.clone()));
        let ended = http1::Builder::new()
            // Or a request would be abandoned when its client has only finished sending.
            .half_close(true)
            .max_buf_size(BUFFER_BYTES_MAX)
            .max_header_size(BUFFER_BYTES_MAX)
            // So that a reply is not copied, and is counted until it has gone.
            .writev(true)
            .serve_connection(socket, service)
            .await;
        match ended {
            Err(error) if error.is_parse() => {
                self.sender.note_refused(format_args!("it is not sound HTTP/1.1: {error}"));
                Ok(())
            }
            Err(error) if !error.is_incomplete_message() => Err(io_error(&error)),
            _ => Ok(()),
        }
    }

    async fn answer(&self, request: Request<Incoming>) -> Reply {
        self.vigil.begin_request();
        let (head, incoming) = request.into_parts();
        let is_read = incoming.is_end_stream();
        let mut body = Unread { incoming, vigil: &self.vigil, is_read };
        let mut reply = self.handle(&head, &mut body).await.unwrap_or_else(|failure| {
            // Many clients give their password only when asked, and a wrong one is already told of.
            if failure.status != StatusCode::UNAUTHORIZED {
                self.sender.note_refused(&failure.message);
            }
            match self.sender.protocol {
                Protocol::Otlp => otlp::refusal(&head, &failure),
                _ => post::refusal(&failure),
            }
        });
        let may_stay = self.vigil.end_request();
        if !may_stay || !body.is_read || reply.status() == StatusCode::UNAUTHORIZED {
            reply.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
        }
        reply
    }

    async fn handle(&self, head: &Parts, body: &mut Unread<'_>) -> Result<Reply, Failure> {
        head::check(head)?;
        self.logins.authenticate(&self.sender, &head.headers).await?;
        self.await_quota().await?;
        match self.sender.protocol {
            Protocol::Otlp => otlp::export(&self.sender, head, body).await,
            _ => post::post(&self.sender, head, body).await,
        }
    }

    /// Before each request, since a client may open a connection for every one.
    async fn await_quota(&self) -> Result<(), Failure> {
        let mut deadline = None;
        loop {
            let wait = self.sender.debt();
            if wait.is_zero() {
                return Ok(());
            }
            let now = Instant::now();
            if now + wait > *deadline.get_or_insert(now + THROTTLE_MAX) {
                let failure = Failure::new(StatusCode::TOO_MANY_REQUESTS, "its quota is used up");
                return Err(Failure { retry_after: Some(wait), ..failure });
            }
            sleep(wait).await;
        }
    }
}

/// hyper's own words only say what it was doing.
fn io_error(error: &hyper::Error) -> io::Error {
    match error.source().and_then(|cause| cause.downcast_ref::<io::Error>()) {
        Some(cause) => io::Error::new(cause.kind(), cause.to_string()),
        None => io::Error::other(error.to_string()),
    }
}
