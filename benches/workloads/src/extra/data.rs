//! Caches, columns, joins and buffers.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::hint::black_box;
use std::mem;
use std::rc::Rc;

use crate::{Rng, on_threads, touched};

/// A cache of 32 MiB drops its least recently used quarter whenever it is full.
pub fn lru() -> u64 {
    const CAPACITY: usize = 32 << 20;
    let mut entries: HashMap<Rc<str>, (u32, Vec<u8>)> = HashMap::new();
    let mut by_last_use: BTreeMap<u32, Rc<str>> = BTreeMap::new();
    let (mut rng, mut held, mut served) = (Rng::new(20), 0, 0);
    for now in 0..300_000 {
        let key = rng.word(200_000);
        if let Some((last_use, value)) = entries.get_mut(&*key) {
            let key = by_last_use.remove(&mem::replace(last_use, now)).unwrap();
            by_last_use.insert(now, key);
            served += value.len() as u64;
            continue;
        }
        let (key, value) = (Rc::<str>::from(key), vec![1; rng.size(5, 13)]);
        held += value.len();
        by_last_use.insert(now, key.clone());
        entries.insert(key, (now, value));
        if held > CAPACITY {
            while held > CAPACITY / 4 * 3 {
                let (_, oldest) = by_last_use.pop_first().unwrap();
                held -= entries.remove(&oldest).unwrap().1.len();
            }
        }
    }
    served
}

/// Record batches, the last three of them kept. Numeric columns are all reserved and then filled a
/// row at a time. Text columns and the results of a filter grow as they go.
pub fn columns() -> u64 {
    let (mut rng, mut recent, mut sum) = (Rng::new(21), VecDeque::new(), 0);
    for _ in 0..20 {
        let rows = rng.size(12, 17);
        let mut numbers: Vec<Vec<u64>> = (0..40).map(|_| Vec::with_capacity(rows)).collect();
        let mut texts: [(Vec<u32>, Vec<u8>); 6] = Default::default();
        for _ in 0..rows {
            let value = rng.below(1000) as u64;
            numbers.iter_mut().zip(0..).for_each(|(column, n)| column.push(value + n));
            for (ends, bytes) in &mut texts {
                bytes.extend_from_slice(&[b'x'; 48][..rng.below(48)]);
                ends.push(bytes.len() as u32);
            }
        }
        for column in numbers.iter().step_by(4) {
            let chosen: Vec<_> = column.iter().copied().filter(|value| *value >= 50).collect();
            sum += black_box(chosen).iter().sum::<u64>();
        }
        sum += texts.iter().map(|(_, bytes)| bytes.len() as u64).sum::<u64>();
        recent.push_front(black_box((numbers, texts)));
        recent.truncate(3);
    }
    sum
}

/// Builds a table far larger than the CPU's caches, then probes it at random.
pub fn hash_join() -> u64 {
    const KEYS: usize = 400_000;
    let mut rng = Rng::new(22);
    let mut table: HashMap<usize, Vec<Box<[u32]>>> = HashMap::new();
    for row in 0..KEYS as u32 {
        table.entry(rng.below(KEYS)).or_default().push(vec![row; 2 + rng.below(20)].into());
    }
    let mut sum = 0;
    for _ in 0..150 {
        let matches = (0..4096).filter_map(|_| table.get(&rng.below(KEYS))).flatten();
        let joined: Vec<u64> = matches.map(|row| u64::from(row[0])).collect();
        sum += black_box(joined).iter().sum::<u64>();
    }
    sum
}

/// Four threads replace buffers of 16 KiB to 1 MiB, and write to every page.
pub fn mid_buffers() -> u64 {
    on_threads(4, |index| {
        let (mut rng, mut slots) = (Rng::new(23 + index as u64), vec![Vec::new(); 48]);
        let mut replace_one = || {
            let buffer = touched(rng.size(14, 20));
            mem::replace(&mut slots[rng.below(48)], buffer).capacity() as u64
        };
        (0..60_000).map(|_| replace_one()).sum()
    })
}

/// Four threads serve requests. Each takes three I/O buffers of fixed sizes, and uses a little.
pub fn io_buffers() -> u64 {
    on_threads(4, |index| {
        let mut rng = Rng::new(27 + index as u64);
        let mut serve = || {
            let mut buffers = [32 << 10, 64 << 10, 128 << 10].map(Vec::<u8>::with_capacity);
            buffers.iter_mut().for_each(|buffer| buffer.resize(rng.size(7, 12), 1));
            black_box(buffers).iter().map(|buffer| buffer.len() as u64).sum::<u64>()
        };
        (0..300_000).map(|_| serve()).sum()
    })
}
