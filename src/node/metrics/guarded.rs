//! The endpoint with TLS or a login. A shard takes the client through those, as at any door, and
//! the main thread then answers it.

use std::rc::Rc;

use futures_util::future::{FutureExt, select_all};
use hyper::Request;
use tokio::net::TcpStream;
use tokio::sync::{mpsc, oneshot};
use tokio::time::timeout;

use super::{PLACES, SHARD_PATIENCE, answer};
use crate::door::Entrances;
use crate::ingest::http::serve_guest;
use crate::node::Node;
use crate::stats::EventKind;

/// Until it has logged in, it counts only against the limits of every connection, so that
/// strangers cannot take the few places of those who are answered.
pub(super) async fn serve(node: Rc<Node>, stream: TcpStream, entrance: Entrances) -> Option<()> {
    let (peer, bytes) = (stream.peer_addr().ok()?.ip(), entrance.load().connection_bytes());
    let refuse = |limit: &String| {
        let message = format!("metrics client at {peer}: refused, as {limit}");
        node.report_as(EventKind::Refused, message);
    };
    let place = node.doors.places.take(peer, bytes, &node.shared.config.load().limits);
    let (_place, stream) = (place.inspect_err(refuse).ok()?, stream.into_std().ok()?);
    let (asking, mut asked) = mpsc::channel(1);
    let ask = async move |head| {
        let (replying, reply) = oneshot::channel();
        asking.send((head, replying)).await.ok()?;
        reply.await.ok()
    };
    let serve = move |broker| serve_guest(broker, stream, entrance, "metrics", ask);
    let ended = node.shared.send(quickest_shard(&node).await?, serve).await;
    let (head, replying) = asked.recv().await?;
    let answering = PLACES.try_acquire().ok();
    match answering {
        Some(_) => drop(replying.send(answer(&node, Request::from_parts(head, ())).await)),
        None => drop(replying),
    }
    ended.await.ok()
}

/// One that hangs must not keep a health check from naming it.
async fn quickest_shard(node: &Node) -> Option<u16> {
    let ping =
        |shard| async move { node.shared.send(shard, async |_| ()).await.await }.boxed_local();
    let first = select_all((0..node.shared.shard_count() as u16).map(ping));
    timeout(SHARD_PATIENCE, first).await.ok().map(|(_, shard, _)| shard as u16)
}
