//! A service with a leak, which serves its metrics, profile and picture on loopback.
//!
//! It takes a port, 6060 by default. With 0 the OS picks one.

use millpond::budget::Budget;
use std::collections::HashMap;
use std::error::Error;
use std::time::Duration;
use std::{env, io, thread};
use tiny_http::{Header, Response, Server};

#[global_allocator]
static HEAP: millpond::HostHeap = millpond::HostHeap;

/// The leak: sessions are opened, and never closed.
#[inline(never)]
fn open_session(sessions: &mut HashMap<u32, Vec<u8>>, id: u32) {
    sessions.insert(id, vec![1; 4096]);
}

#[inline(never)]
fn render_page(id: u32) -> String {
    format!("<p>Welcome, visitor {id}.</p>").repeat(100)
}

/// Leaks 64 MiB over a few seconds, among work that leaks nothing.
fn work() {
    let (mut sessions, mut recent) = (HashMap::new(), vec![String::new(); 2000]);
    let budget = Budget::root().child("sessions", 128 << 20);
    for id in 0..16_384 {
        budget.enter(|| open_session(&mut sessions, id));
        recent[id as usize % 2000] = render_page(id);
        if id % 64 == 0 {
            thread::sleep(Duration::from_millis(10));
        }
    }
    println!("64 MiB have leaked");
    loop {
        thread::park();
    }
}

/// The content type and the body for a path.
fn page(path: &str) -> io::Result<Option<(&'static str, Vec<u8>)>> {
    Ok(Some(match path {
        "/metrics" => ("text/plain; version=0.0.4", millpond::metrics().into()),
        "/" => ("text/html; charset=utf-8", millpond::picture().into()),
        "/debug/pprof/heap" => {
            let mut profile = Vec::new();
            millpond::profile::snapshot()?.write_pprof(&mut profile)?;
            ("application/octet-stream", profile)
        }
        _ => return Ok(None),
    }))
}

fn main() -> Result<(), Box<dyn Error + Send + Sync>> {
    let port = env::args().nth(1).map_or(Ok(6060), |port| port.parse::<u16>());
    let server = Server::http(("127.0.0.1", port.map_err(|_| "the argument is a port number")?))?;
    println!(
        "http://{} has /metrics, /debug/pprof/heap, and the picture at /",
        server.server_addr()
    );
    millpond::profile::start();
    thread::spawn(work);
    for request in server.incoming_requests() {
        let (status, (kind, body)) = match page(request.url().split('?').next().unwrap_or("")) {
            Ok(Some(page)) => (200, page),
            Ok(None) => (404, ("text/plain", "no such page\n".into())),
            Err(error) => (500, ("text/plain", error.to_string().into())),
        };
        let header = Header::from_bytes("Content-Type", kind).map_err(|()| "a bad header")?;
        let response = Response::from_data(body).with_status_code(status).with_header(header);
        if let Err(error) = request.respond(response) {
            eprintln!("a client went away: {error}");
        }
    }
    Ok(())
}
