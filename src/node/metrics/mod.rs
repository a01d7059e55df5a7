//! The HTTP endpoint for Prometheus, and for health and readiness checks.

mod doors;
mod exposition;
mod figures;
mod guarded;
mod uplinks;

use std::convert::Infallible;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::{join, join_all};
use http_body_util::Full;
use hyper::header::{ALLOW, CONTENT_TYPE, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::{TokioIo, TokioTimer};
use prometheus_client::encoding::prometheus_text;
use tokio::net::TcpStream;
use tokio::sync::Semaphore;
use tokio::time::timeout;

use super::Node;
use super::status::{Layout, Scope};
use crate::broker::{Broker, DiskState, all_logs};
use crate::door::Entrances;
use crate::log::{DiskId, DiskSet};
use crate::stats::{EventKind, Times};
use crate::wire::api::SERVED;

const CONNECTIONS_MAX: usize = 16;
/// The least that hyper allows.
const REQUEST_BYTES_MAX: usize = 8 << 10;
const REQUEST_TIME_MAX: Duration = Duration::from_secs(5);
const EXCHANGE_TIME_MAX: Duration = Duration::from_secs(15);
/// A shard that takes longer to answer counts as hung.
const SHARD_PATIENCE: Duration = Duration::from_secs(2);

static PLACES: Semaphore = Semaphore::const_new(CONNECTIONS_MAX);

/// Takes over a connection to the metrics address, for one request.
pub(super) fn serve(node: &Rc<Node>, stream: TcpStream, entrance: &Entrances) {
    if entrance.load().credentials.is_some() || entrance.load().listener.authenticates() {
        tokio::task::spawn_local(guarded::serve(node.clone(), stream, entrance.clone()));
        return;
    }
    let Ok(place) = PLACES.try_acquire() else {
        let message = format!("a metrics client was refused, as {CONNECTIONS_MAX} are connected");
        return node.report_as(EventKind::Refused, message);
    };
    let node = node.clone();
    tokio::task::spawn_local(async move {
        let service = service_fn(|request| {
            let node = node.clone();
            async move { Ok::<_, Infallible>(answer(&node, request).await) }
        });
        let exchange = http1::Builder::new()
            .keep_alive(false)
            .half_close(true)
            .max_buf_size(REQUEST_BYTES_MAX)
            .timer(TokioTimer::new())
            .header_read_timeout(REQUEST_TIME_MAX)
            .serve_connection(TokioIo::new(stream), service);
        // hyper has told the client of any mistake.
        let _ = timeout(EXCHANGE_TIME_MAX, exchange).await;
        drop(place);
    });
}

async fn answer<B>(node: &Rc<Node>, request: Request<B>) -> Response<Full<Bytes>> {
    if !matches!(*request.method(), Method::GET | Method::HEAD) {
        let mut response = plain(StatusCode::METHOD_NOT_ALLOWED, "only GET and HEAD are served");
        response.headers_mut().insert(ALLOW, HeaderValue::from_static("GET, HEAD"));
        return response;
    }
    match request.uri().path() {
        "/metrics" => text(StatusCode::OK, prometheus_text::CONTENT_TYPE, scrape(node).await),
        "/health" => verdict(hung_shards(&ask_shards(node).await).collect()),
        "/ready" => {
            let answers = ask_shards(node).await;
            verdict(hung_shards(&answers).chain(unusable_disks(node, &answers)).collect())
        }
        _ => plain(StatusCode::NOT_FOUND, "the paths are /metrics, /health and /ready"),
    }
}

async fn scrape(node: &Rc<Node>) -> String {
    let scope = Scope { topics: true, groups: true, ..Scope::default() };
    let (mut status, answers) = join(node.status(&scope), ask_shards(node)).await;
    // The status may rest on an older survey.
    for disk in &mut status.disks {
        disk.full = disk.number.is_some_and(|number| is_full(&answers, number));
    }
    let shards = || node.shared.stats.iter();
    let times = |key: i16| Times::read(shards().map(|stats| stats.requests(key)));
    let scrape = figures::Scrape {
        status,
        answering: answers.iter().map(Option::is_some).collect(),
        requests: SERVED.iter().map(|api| (api.name, times(api.key as i16))).collect(),
        syncs: Times::read(shards().map(|stats| &stats.sync_latency)),
        devices: procfs::diskstats().unwrap_or_default(),
    };
    scrape.page().encode()
}

/// Which disks a shard finds full, or `None` if it does not answer.
type Answer = Option<DiskSet>;

async fn ask_shards(node: &Node) -> Vec<Answer> {
    let ask = async |shard: u16| {
        let full_disks = async |broker: Rc<Broker>| broker.shard.full_disks();
        let answer = async { node.shared.send(shard, full_disks).await.await };
        timeout(SHARD_PATIENCE, answer).await.ok()?.ok()
    };
    join_all((0..node.shared.shard_count() as u16).map(ask)).await
}

fn hung_shards(answers: &[Answer]) -> impl Iterator<Item = String> {
    let hung = answers.iter().enumerate().filter(|(_, answer)| answer.is_none());
    hung.map(|(shard, _)| format!("shard {shard} does not answer"))
}

fn is_full(answers: &[Answer], disk: usize) -> bool {
    answers.iter().flatten().any(|full| full.contains(DiskId(disk)))
}

/// Those that are full, and those that are down and have the only whole copy of some log.
fn unusable_disks(node: &Node, answers: &[Answer]) -> impl Iterator<Item = String> {
    let (layout, roster) = (Layout::of(&node.shared), node.shared.roster.load_full());
    let (all, mut needed) = (roster.disks_that(|_| true), DiskSet::default());
    if !layout.up.covers(all) {
        let catalog = node.shared.catalog.load();
        let holders = all_logs(&catalog, 1).map(|(log, ..)| layout.seats(log).in_sync);
        needed = holders
            .filter(|&holders| (holders & layout.up).is_empty())
            .flat_map(DiskSet::iter)
            .collect();
    }
    let fault = |disk: DiskId| {
        let state = match node.shared.disk_state(disk) {
            _ if !needed.contains(disk) => is_full(answers, disk.0).then_some("is full")?,
            _ if !roster.disks().contains(disk) => "has been forgotten, and partitions are offline",
            DiskState::Failed => "has failed",
            DiskState::Stalled => "has stalled, and partitions are offline",
            _ => "is missing, and partitions are offline",
        };
        Some(format!("the disk of {:?} {state}", roster.path(disk)))
    };
    Vec::from_iter(all.iter().filter_map(fault)).into_iter()
}

fn verdict(faults: Vec<String>) -> Response<Full<Bytes>> {
    match faults.is_empty() {
        true => plain(StatusCode::OK, "ok"),
        false => plain(StatusCode::SERVICE_UNAVAILABLE, &faults.join("\n")),
    }
}

fn plain(status: StatusCode, lines: &str) -> Response<Full<Bytes>> {
    text(status, "text/plain; charset=utf-8", format!("{lines}\n"))
}

fn text(status: StatusCode, content_type: &'static str, body: String) -> Response<Full<Bytes>> {
    let mut response = Response::new(Full::from(body));
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}
