//! The load: well-behaved clients, and three offenders. It speaks just enough HTTP/1.1.

use std::net::SocketAddr;
use std::time::{Duration, Instant};
use std::{fmt, io};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

/// For how long clients make new requests.
const PHASE: Duration = Duration::from_secs(3);
/// The offenders come once the queue is full.
const OFFENDERS_DELAY: Duration = Duration::from_millis(300);
const BACK_OFF: Duration = Duration::from_millis(100);
const LONGEST_EXCHANGE: Duration = Duration::from_secs(30);
const GIBIBYTE: usize = 1 << 30;
const CHUNK: usize = 64 << 10;

#[derive(Clone, Copy)]
enum Body {
    Small,
    /// It says that a gibibyte is coming.
    Declared,
    /// It sends a gibibyte without saying so.
    Chunked,
}

async fn send(stream: &mut (impl AsyncWriteExt + Unpin), path: &str, body: Body) -> io::Result<()> {
    let rest = match body {
        Body::Small => "content-length: 5\r\n\r\nhello".to_owned(),
        Body::Declared => format!("content-length: {GIBIBYTE}\r\n\r\n"),
        Body::Chunked => "transfer-encoding: chunked\r\n\r\n".to_owned(),
    };
    let head = format!("POST {path} HTTP/1.1\r\nhost: localhost\r\nconnection: close\r\n{rest}");
    stream.write_all(head.as_bytes()).await?;
    if let Body::Chunked = body {
        let chunk = format!("{CHUNK:x}\r\n{}\r\n", "x".repeat(CHUNK));
        for _ in 0..GIBIBYTE / CHUNK {
            stream.write_all(chunk.as_bytes()).await?;
        }
        stream.write_all(b"0\r\n\r\n").await?;
    }
    Ok(())
}

/// Returns the status and the text of the answer.
async fn exchange(address: SocketAddr, path: &str, body: Body) -> io::Result<(u16, String)> {
    let mut stream = TcpStream::connect(address).await?;
    let ((mut reader, mut writer), mut answer) = (stream.split(), Vec::new());
    // A server that answers early also hangs up on the rest, so errors count only with no answer.
    let both =
        async { tokio::join!(send(&mut writer, path, body), reader.read_to_end(&mut answer)) };
    let (sent, read) = timeout(LONGEST_EXCHANGE, both).await?;
    let answer = String::from_utf8_lossy(&answer);
    let status = answer.split(' ').nth(1).and_then(|status| status.parse().ok());
    let text = answer.split_once("\r\n\r\n").map(|(_, text)| text.to_owned());
    status.zip(text).ok_or_else(|| io::Error::other(format!("no answer: {sent:?}, {read:?}")))
}

#[derive(Default)]
pub struct Tally {
    served: usize,
    /// With a 503, before the handler started.
    turned_away: usize,
    pub failed: usize,
    /// From the first request to the last that was served.
    time: Duration,
}

impl Tally {
    pub fn served_per_second(&self) -> f64 {
        self.served as f64 / self.time.as_secs_f64()
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (rate, Self { turned_away, failed, .. }) = (self.served_per_second(), self);
        write!(f, "{rate:.0} served a second, {turned_away} turned away, {failed} failed")
    }
}

/// Each client makes one request after another.
pub async fn clients(address: SocketAddr, count: usize) -> io::Result<Tally> {
    let start = Instant::now();
    let client = async move || {
        let mut answers = Vec::new();
        while start.elapsed() < PHASE {
            let (status, _) = exchange(address, "/report", Body::Small).await?;
            answers.push((status, start.elapsed()));
            if status != 200 {
                sleep(BACK_OFF).await;
            }
        }
        io::Result::Ok(answers)
    };
    let clients: JoinSet<_> = (0..count).map(|_| async move { client().await }).collect();
    let mut tally = Tally::default();
    for answers in clients.join_all().await {
        for (status, time) in answers? {
            match status {
                200 => (tally.served, tally.time) = (tally.served + 1, tally.time.max(time)),
                503 => tally.turned_away += 1,
                _ => tally.failed += 1,
            }
        }
    }
    Ok(tally)
}

/// Each offender tries until it gets past the queue. Returns what it did, and the answer.
pub async fn offenders(address: SocketAddr) -> io::Result<[(&'static str, u16, String); 3]> {
    let offend = async |offence, path, body| {
        sleep(OFFENDERS_DELAY).await;
        for _ in 0..1000 {
            match exchange(address, path, body).await? {
                (503, _) => sleep(BACK_OFF / 10).await,
                (status, text) => return Ok((offence, status, text)),
            }
        }
        Err(io::Error::other(format!("{offence} was never let in")))
    };
    let answers = tokio::try_join!(
        offend("a declared gibibyte", "/report", Body::Declared),
        offend("an undeclared gibibyte", "/report", Body::Chunked),
        offend("a runaway handler", "/runaway", Body::Small),
    );
    answers.map(Into::into)
}
