//! MQTT 3.1.1 and 5, for publishing. `docs/mqtt.md` describes what a client meets.

mod connection;
mod ending;
mod fields;
mod greeting;
mod in_flight;
pub(crate) mod packet;
mod publish;
mod reason;
pub(crate) mod reply;
mod route;
mod will;

use std::io;
use std::rc::Rc;
use std::time::Duration;

use bytes::BytesMut;
use tokio::io::AsyncWriteExt;
use tokio::time::timeout;

use super::Sender;
use crate::door::{Frames, Framing, Stream, send};
use packet::kind;
use reason::{Reason, Refusal};

/// Of any packet but PUBLISH. A will's payload alone may have half of it.
const CONTROL_BYTES_MAX: usize = 128 << 10;
/// How long a client is given to take its last packets.
const LINGER: Duration = Duration::from_secs(1);

pub(crate) struct Packets {
    /// `None` until the client has connected.
    pub publish_bytes_max: Option<usize>,
}

/// Why a connection ends.
enum End {
    /// The client has said so, or closed its side.
    Left,
    Refused(Refusal),
    /// As `Refused`, and the operator knows already.
    Reported(Refusal),
    Io(io::Error),
}

impl Framing for Packets {
    type Error = Refusal;

    fn size(&self, bytes: &[u8]) -> Result<Option<usize>, Refusal> {
        let stranger = |cause| Err(Refusal::of(Reason::Malformed, cause));
        let (limit, whose) = match (bytes.first(), self.publish_bytes_max) {
            (None, _) => return Ok(None),
            (Some(first), Some(limit)) if first & 0xf0 == kind::PUBLISH => {
                (limit, "limits.request_size")
            }
            (_, Some(_)) | (Some(&kind::CONNECT), _) => (CONTROL_BYTES_MAX, "for all but PUBLISH"),
            (Some(0x16), None) => return stranger("it speaks TLS, and the listener does not"),
            (Some(b'G'), None) => return stranger("it speaks HTTP, and WebSocket is not served"),
            (_, None) => return Err(packet::NOT_MQTT),
        };
        match packet::size(bytes)? {
            Some(size) if size > limit => {
                let cause =
                    format!("a packet has {size} bytes, over the limit of {limit} ({whose})");
                Err(Refusal::new(Reason::TooLarge, cause))
            }
            size => Ok(size),
        }
    }
}

impl From<Refusal> for End {
    fn from(refusal: Refusal) -> End {
        End::Refused(refusal)
    }
}

impl From<io::Error> for End {
    fn from(error: io::Error) -> End {
        End::Io(error)
    }
}

impl End {
    /// What the client is to be told.
    fn refusal(&self) -> Option<&Refusal> {
        match self {
            End::Refused(refusal) | End::Reported(refusal) => Some(refusal),
            End::Left | End::Io(_) => None,
        }
    }

    /// What the operator is.
    fn into_result(self) -> io::Result<()> {
        match self {
            End::Left | End::Reported(_) => Ok(()),
            End::Refused(refusal) => Err(io::Error::other(refusal)),
            End::Io(error) => Err(error),
        }
    }
}

pub(super) async fn serve(sender: Rc<Sender>, mut stream: Stream) -> io::Result<()> {
    let mut frames = Frames::new(&sender.broker.shared.memory, Packets { publish_bytes_max: None });
    // Boxed, so that it adds nothing to the size of every connection's task.
    let end = match Box::pin(greeting::greet(&sender, &mut stream, &mut frames)).await {
        Ok((connection, takeover)) => connection.run_to_end(stream, frames, takeover).await,
        Err((end, last_words)) => {
            Box::pin(hang_up(&sender, stream, last_words)).await;
            end
        }
    };
    end.into_result()
}

async fn hang_up(sender: &Sender, mut stream: Stream, last_words: BytesMut) {
    let part = async {
        send::bytes(&sender.broker, &stream, &last_words).await?;
        stream.say_farewell();
        // To close with bytes unread would reset the connection, and the client might miss them.
        if !last_words.is_empty() {
            stream.tcp.shutdown().await?;
            tokio::io::copy(&mut stream.tcp, &mut tokio::io::sink()).await?;
        }
        io::Result::Ok(())
    };
    let _ = timeout(LINGER, part).await;
}
