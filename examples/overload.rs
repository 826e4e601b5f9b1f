//! A tokio service with a cache, overloaded under a 64 MiB limit. It sheds its cache, holds new
//! requests back, and finishes them all.

use millpond::Pressure;
use std::collections::VecDeque;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

#[global_allocator]
static HEAP: millpond::HostHeap = millpond::HostHeap;

const MIB: usize = 1 << 20;
const LIMIT: usize = 64 * MIB;
const WORKSPACE: usize = 2 * MIB;
const REPLY: usize = 128 << 10;
const CACHED_REPLIES: usize = 320;

#[derive(Default)]
struct Service {
    /// Oldest first. Its room is reserved, so nothing allocates under the lock.
    cache: Mutex<VecDeque<Vec<u8>>>,
    shed: AtomicUsize,
    delayed: AtomicUsize,
}

impl Service {
    fn cache(&self) -> MutexGuard<'_, VecDeque<Vec<u8>>> {
        self.cache.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn shed(&self, wanted: usize) {
        let mut cache = self.cache();
        let count = wanted.div_ceil(REPLY).min(cache.len());
        cache.drain(..count);
        self.shed.fetch_add(count, Relaxed);
    }

    /// Waits in the runtime rather than in the allocator, where a worker thread would be blocked.
    async fn admit(&self) -> Vec<u8> {
        let (mut workspace, mut was_delayed) = (Vec::new(), false);
        while HEAP.pressure() != Pressure::Normal || workspace.try_reserve(WORKSPACE).is_err() {
            was_delayed = true;
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
        self.delayed.fetch_add(was_delayed.into(), Relaxed);
        workspace
    }

    async fn serve(self: Arc<Self>, request: usize) {
        let mut workspace = self.admit().await;
        workspace.resize(WORKSPACE, request as u8);
        // A call to a slow backend, with the workspace held.
        tokio::time::sleep(Duration::from_millis(20)).await;
        let reply = workspace[..REPLY].to_vec();
        let mut cache = self.cache();
        if HEAP.pressure() == Pressure::Normal && cache.len() < CACHED_REPLIES {
            cache.push_back(reply);
        }
    }
}

/// Sends `waves` of `at_once` requests, and prints how that went.
async fn load(name: &str, service: &Arc<Service>, waves: usize, at_once: usize) {
    let mut slowest = Duration::ZERO;
    for _ in 0..waves {
        let start = Instant::now();
        let requests = (0..at_once).map(|request| Arc::clone(service).serve(request));
        requests.collect::<tokio::task::JoinSet<()>>().join_all().await;
        slowest = slowest.max(start.elapsed());
    }
    println!(
        "{name:<9}{:>4} served, the slowest in {:>3} ms; {:>3} delayed, {:>3} replies shed, {:>3} cached",
        waves * at_once,
        slowest.as_millis(),
        service.delayed.swap(0, Relaxed),
        service.shed.swap(0, Relaxed),
        service.cache().len(),
    );
}

#[tokio::main(worker_threads = 2)]
async fn main() {
    HEAP.set_limit(Some(LIMIT));
    let service = Arc::new(Service::default());
    service.cache().reserve(CACHED_REPLIES);
    let listener = Arc::clone(&service);
    let _guard = HEAP.on_pressure(move |wanted| listener.shed(wanted));

    load("calm", &service, 64, 5).await;
    // Together these want 1 GiB.
    load("overload", &service, 1, 512).await;
    load("calm", &service, 16, 5).await;
    println!("\n{}", HEAP.stats());
    assert!(HEAP.stats().max_bytes_held <= LIMIT);
}
