//! Two services, each of which can give every request a budget.

use millpond::budget::Budget;
use serde_json::{Value, json};
use std::hint::black_box;
use std::thread;
use workloads::Rng;

/// So large that nothing overruns, and so small that every request is admitted at once.
const REQUEST_LIMIT: usize = 64 << 20;

/// Makes a request's budget. `None` leaves budgets out altogether.
pub type Opener = Option<fn() -> Budget>;

pub fn child() -> Budget {
    Budget::root().child("request", REQUEST_LIMIT)
}

pub fn admitted() -> Budget {
    Budget::root().try_admit("request", REQUEST_LIMIT).expect("the heap has no limit")
}

pub fn cores() -> u64 {
    thread::available_parallelism().map_or(1, |count| count.get() as u64)
}

/// A request takes a few microseconds: it makes headers and a body, and a task of its own copies
/// them. Both tasks run in its budget.
pub fn server(opener: Opener) -> u64 {
    async fn request(rng: &mut Rng, budget: Option<Budget>) -> u64 {
        let headers = Vec::from_iter((0..6).map(|_| (rng.word(40), rng.word(4000))));
        let body = vec![1_u8; rng.size(6, 17)];
        let handler = async move { (headers.clone(), body.repeat(2)) };
        let (_, reply) = match budget {
            Some(budget) => tokio::spawn(budget.run(handler)).await.unwrap().unwrap(),
            None => tokio::spawn(handler).await.unwrap(),
        };
        reply.len() as u64
    }
    let client = move |seed| async move {
        let (mut rng, mut bytes) = (Rng::new(seed), 0);
        for _ in 0..700 {
            bytes += match opener.map(|open| open()) {
                Some(budget) => budget.run(request(&mut rng, Some(budget.clone()))).await.unwrap(),
                None => request(&mut rng, None).await,
            };
        }
        bytes
    };
    let runtime = tokio::runtime::Builder::new_multi_thread().build().unwrap();
    let clients = Vec::from_iter((0..48 * cores()).map(|seed| runtime.spawn(client(seed))));
    clients.into_iter().map(|client| runtime.block_on(client).unwrap()).sum()
}

/// A request parses, copies and prints a document of 3,000 records. There is a thread for each core.
pub fn json(opener: Opener) -> u64 {
    let mut rng = Rng::new(1);
    let document = Value::from_iter((0..3000).map(|id| {
        let tags = Vec::from_iter((0..rng.below(8)).map(|_| rng.word(500)));
        json!({"id": id, "user": {"name": rng.word(9000)}, "tags": tags})
    }));
    let text = { document }.to_string();
    let request = || {
        let value: Value = serde_json::from_str(&text).unwrap();
        black_box(value.clone()).to_string().len() as u64
    };
    let serve = |_| opener.map_or_else(request, |open| open().enter(request));
    thread::scope(|scope| {
        let work = || (0..20).map(serve).sum::<u64>();
        let workers = Vec::from_iter((0..cores()).map(|_| scope.spawn(work)));
        workers.into_iter().map(|worker| worker.join().unwrap()).sum()
    })
}
