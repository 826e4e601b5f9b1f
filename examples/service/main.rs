//! An axum service that stays up under 128 MiB, where only the requests that overrun fail.
//!
//! It puts itself under load on a loopback port: first what fits, and then ten times that, with an
//! oversized body and a runaway handler. With a file name, it draws the heap at the worst of it.
//!
//! `cargo run --release --features tower --example service [heap.html]`

mod load;

use axum::Router;
use axum::body::{Bytes, HttpBody};
use axum::extract::{DefaultBodyLimit, Request};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use millpond::budget::{BudgetLayer, OverBudget, Reason};
use std::hint::black_box;
use std::io;
use std::net::SocketAddr;
use std::time::Duration;
use tokio::net::TcpListener;

#[global_allocator]
static HEAP: millpond::HostHeap = millpond::HostHeap;

const MIB: usize = 1 << 20;
const LIMIT: usize = 128 * MIB;
/// What a request may use besides its body.
const WORKING_MEMORY: usize = 8 * MIB;
/// How many such requests fit under the soft threshold, with some left for the server itself.
const FITTING: usize = 12;

/// Holds most of its budget while it waits, as if for a database.
async fn report(body: Bytes) -> String {
    let rows = black_box(vec![vec![1_u8; 64 << 10]; 96]);
    tokio::time::sleep(Duration::from_millis(200)).await;
    format!("{} rows for {} bytes", rows.len(), body.len())
}

/// Would take a gibibyte.
async fn runaway() -> String {
    let mut rows = Vec::new();
    while rows.len() < 4096 {
        rows.push(black_box(vec![1_u8; 256 << 10]));
        tokio::task::yield_now().await;
    }
    format!("{} rows", rows.len())
}

/// A body is held twice: as its frames, and joined. One of unknown length gets no allowance.
fn size(request: &Request) -> usize {
    let body = usize::try_from(request.body().size_hint().lower()).unwrap_or(usize::MAX);
    body.saturating_mul(2).saturating_add(WORKING_MEMORY)
}

fn respond(error: OverBudget) -> Response {
    let status = match error.reason() {
        Reason::NoRoom => StatusCode::SERVICE_UNAVAILABLE,
        Reason::NeverFits => StatusCode::PAYLOAD_TOO_LARGE,
        _ => StatusCode::INSUFFICIENT_STORAGE,
    };
    (status, error.to_string()).into_response()
}

fn app() -> Router {
    Router::new()
        .route("/report", post(report))
        .route("/runaway", post(runaway))
        .layer(BudgetLayer::new(size, respond).queue(32, Duration::from_secs(1)))
        // Without axum's own cap on bodies, only the budget stands in their way.
        .layer(DefaultBodyLimit::disable())
}

/// `None` where the system has no `/proc`.
fn peak_resident() -> Option<usize> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:"))?;
    Some(line.trim_end_matches("kB").trim().parse::<usize>().ok()? << 10)
}

/// Puts the service under the load that fits, and then under ten times that with the offenders.
/// Returns the share of the throughput that it keeps.
async fn overload(address: SocketAddr) -> io::Result<f64> {
    let calm = load::clients(address, FITTING).await?;
    println!("{FITTING:>3} clients: {calm}");

    let offend = async {
        let answers = load::offenders(address).await;
        let drawn = std::env::args_os().nth(1).map_or(Ok(()), millpond::write_picture);
        drawn.and(answers)
    };
    let (storm, answers) = tokio::try_join!(load::clients(address, 10 * FITTING), offend)?;
    println!("{:>3} clients: {storm}", 10 * FITTING);
    answers.iter().for_each(|(offence, status, text)| println!("{offence}: {status}, {text}"));
    assert_eq!(answers.map(|(_, status, _)| status), [413, 507, 507]);
    assert_eq!((calm.failed, storm.failed), (0, 0), "only the offenders may fail");

    if let Some(resident) = peak_resident() {
        println!("peak resident: {} MiB, under a limit of {}", resident / MIB, LIMIT / MIB);
        assert!(resident <= LIMIT + LIMIT / 10);
    }
    Ok(storm.served_per_second() / calm.served_per_second())
}

#[tokio::main(worker_threads = 4)]
async fn main() -> io::Result<()> {
    HEAP.set_limit(Some(LIMIT));
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let address = listener.local_addr()?;
    tokio::spawn(axum::serve(listener, app()).into_future());

    // Other programs can slow one half of a round and not the other. So the throughput, and nothing
    // else, gets another try.
    for round in 1..=3 {
        let kept = overload(address).await?;
        println!("throughput under overload, in round {round}: {:.0}%", 100.0 * kept);
        if kept >= 0.8 {
            return Ok(());
        }
    }
    Err(io::Error::other("overload costs more than a fifth of the throughput"))
}
