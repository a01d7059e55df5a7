//! One request that only looks at the node, behind the HTTP door's TLS and login.

use std::convert::Infallible;
use std::rc::Rc;
use std::time::Duration;

use hyper::body::Incoming;
use hyper::http::request::Parts;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Request, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::time::timeout;

use super::login::Logins;
use super::reply::{Failure, Reply};
use super::vigil::Vigil;
use super::{BUFFER_BYTES_MAX, Sender};
use crate::auth::{Operation, Resource};
use crate::broker::Broker;
use crate::door::{Duplex, Entrances};

/// After the handshake. A large reply may have a slow link to cross.
const EXCHANGE_TIME_MAX: Duration = Duration::from_secs(60);
const TEXT: &str = "text/plain; charset=utf-8";

/// `answer` hears only of a client that may describe the cluster. It is listed under `client_id`.
pub async fn serve_guest(
    broker: Rc<Broker>,
    tcp: std::net::TcpStream,
    entrance: Entrances,
    client_id: &str,
    answer: impl AsyncFn(Parts) -> Option<Reply>,
) {
    let Some((sender, stream)) = Sender::admit(broker.clone(), tcp, entrance).await else { return };
    sender.set_client_id(client_id.as_bytes());
    let (vigil, stream) = (Vigil::new(broker.clone()), Rc::new(stream));
    let service = service_fn(|request: Request<Incoming>| async {
        vigil.begin_request();
        let head = request.into_parts().0;
        let answered = async {
            check(&sender, &head).await?;
            let busy = || Failure::new(StatusCode::SERVICE_UNAVAILABLE, "too many are asking");
            answer(head).await.ok_or_else(busy)
        };
        let refusal = |failure: Failure| failure.reply(TEXT, format!("{}\n", failure.message));
        Ok::<_, Infallible>(answered.await.unwrap_or_else(refusal))
    });
    let converse = async {
        stream.readable().await.ok()?;
        let _buffers = vigil.admit(stream.backlog().ok()?).await;
        let mut server = http1::Builder::new();
        server.keep_alive(false).half_close(true).max_buf_size(BUFFER_BYTES_MAX).writev(true);
        let socket = TokioIo::new(Duplex::new(broker.clone(), stream.clone()));
        // hyper has told the client of any mistake.
        server.serve_connection(socket, service).await.ok()
    };
    tokio::select! {
        _ = timeout(EXCHANGE_TIME_MAX, Box::pin(converse)) => {}
        _ = vigil.expired() => {}
        cause = sender.unwelcome() => sender.report(format_args!("the connection is closed: {cause}")),
    }
}

async fn check(sender: &Sender, head: &Parts) -> Result<(), Failure> {
    Logins::default().authenticate(sender, &head.headers).await?;
    let denial = || Failure::new(StatusCode::FORBIDDEN, "no ACL allows Describe on the cluster");
    let may = sender.broker.authorize(&sender.caller, Operation::Describe, Resource::CLUSTER);
    may.then_some(()).ok_or_else(denial)
}
