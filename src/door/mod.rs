//! What all doors share: the way in through a listener, TLS, and reading and writing within the
//! limits on memory and time.

mod collect;
mod duplex;
mod entrance;
mod frames;
mod pace;
mod patience;
pub mod send;
mod send_tls;
mod stream;
pub(crate) mod subject;
mod tls;
mod tls_session;

use std::io::{self, ErrorKind};

pub use collect::collect;
pub use duplex::Duplex;
pub use entrance::{Entered, Entrance, Entrances, LOGIN_TOO_SLOW};
pub use frames::{Frames, Framing};
pub use patience::Patience;
pub use stream::{Detached, Stream};
pub use tls::{Credentials, TlsError};

/// A client may go at any time without it being a fault.
pub fn is_farewell(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::ConnectionReset | ErrorKind::BrokenPipe)
}
