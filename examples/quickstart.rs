//! Builds a search index on several threads, queries it, and prints what the heap did.

use std::collections::{BTreeSet, HashMap};
use std::thread;

#[global_allocator]
static HEAP: millpond::HostHeap = millpond::HostHeap;

const WORKERS: usize = 4;
const DOCUMENTS: usize = 40_000;
const WORDS_IN_DOCUMENT: usize = 50;

/// From each word to the documents that have it.
type Index = HashMap<String, BTreeSet<usize>>;

fn main() {
    let workers: Vec<_> =
        (0..WORKERS).map(|worker| thread::spawn(move || index_share(worker))).collect();
    let mut index = Index::new();
    for worker in workers {
        for (word, documents) in worker.join().expect("a worker panicked") {
            index.entry(word).or_default().extend(documents);
        }
    }

    let matches = index["mill"].intersection(&index["pond"]).count();
    println!("Indexed {} distinct words of {DOCUMENTS} documents.", index.len());
    println!("{matches} documents have both \"mill\" and \"pond\".\n");
    println!("{}\n", HEAP.stats());

    drop(index);
    let mebibytes = HEAP.trim() >> 20;
    println!("Without the index, trim() gave {mebibytes} MiB back to the OS.");
}

fn index_share(worker: usize) -> Index {
    let mut index = Index::new();
    for number in (worker..DOCUMENTS).step_by(WORKERS) {
        for word in document(number).split(' ') {
            index.entry(word.to_owned()).or_default().insert(number);
        }
    }
    index
}

/// Made-up text, in which short words are common and long ones rare.
fn document(number: usize) -> String {
    const PARTS: [&str; 12] = [
        "mill", "pond", "weir", "race", "reed", "ford", "lea", "brook", "mere", "ash", "ey", "ton",
    ];
    let mut state = number as u64;
    let mut below = |bound: usize| {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (state >> 33) as usize % bound
    };
    let word = |_| (0..=below(4)).map(|_| PARTS[below(PARTS.len())]).collect();
    (0..WORDS_IN_DOCUMENT).map(word).collect::<Vec<String>>().join(" ")
}
