//! A Redis server on a socket in the working directory, and its one client.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use workloads::Rng;

const SOCKET: &str = "redis.socket";
const REQUESTS: &str = "redis.requests";

/// Debian's `redis-tools` has the server under this name, and installs no service.
#[rustfmt::skip]
pub const SERVER: &[&str] = &[
    "redis-check-rdb", "--port", "0", "--unixsocket", SOCKET, "--save", "", "--logfile", "/dev/null",
    // Otherwise it turns huge pages off for the process, whatever the allocator asks for.
    "--disable-thp", "no",
];

/// Three times over: fill the store, overwrite and read it, and have another thread free it.
pub fn write_requests() -> io::Result<()> {
    let (mut out, mut rng) = (BufWriter::new(File::create(REQUESTS)?), Rng::new(2));
    for _ in 0..3 {
        for _ in 0..120_000 {
            let (key, value) = (rng.below(100_000), "v".repeat(rng.size(3, 10)));
            match rng.below(8) {
                0..4 => writeln!(out, "SET text:{key} {value}"),
                4 => writeln!(out, "HSET user:{} {} {value}", key % 5000, rng.word(20)),
                5 => writeln!(out, "RPUSH feed:{} {value}", key % 1000),
                6 => writeln!(out, "ZADD rank:{} {key} {}", key % 20, rng.word(50_000)),
                _ => writeln!(out, "GET text:{key}"),
            }?;
        }
        writeln!(out, "DBSIZE\nFLUSHALL ASYNC")?;
    }
    writeln!(out, "QUIT")?;
    out.flush()
}

pub fn drive(command: &mut Command, answers: File) -> Result<Child> {
    let _ = fs::remove_file(SOCKET);
    let mut server = command.arg0("redis-server").spawn().context("cannot start redis-tools")?;
    let result = talk_to(&mut server, answers);
    if result.is_err() {
        let _ = server.kill();
    }
    result.map(|()| server)
}

fn talk_to(server: &mut Child, mut answers: File) -> Result<()> {
    let socket = loop {
        match UnixStream::connect(SOCKET) {
            Ok(socket) => break socket,
            Err(_) => ensure!(server.try_wait()?.is_none(), "the server ended as it started"),
        }
        thread::sleep(Duration::from_millis(1));
    };
    thread::scope(|scope| {
        let reader = scope.spawn(|| io::copy(&mut &socket, &mut answers));
        io::copy(&mut File::open(REQUESTS)?, &mut &socket)?;
        reader.join().expect("copying does not panic")
    })?;
    Ok(UnixStream::connect(SOCKET)?.write_all(b"SHUTDOWN NOSAVE\n")?)
}
