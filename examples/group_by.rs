//! A group-by over ten times its budget, which spills to disk whenever its table may not grow.
//!
//! `cargo run --release --example group_by`

use millpond::budget::{Budget, WhenOver};
use std::collections::HashMap;
use std::error::Error;
use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Read, Seek, Write};

#[global_allocator]
static HEAP: millpond::HostHeap = millpond::HostHeap;

const BUDGET: usize = 4 << 20;
/// A key and its sum.
const GROUP_BYTES: usize = 16;
const GROUPS: u64 = (10 * BUDGET / GROUP_BYTES) as u64;
/// Enough for the groups of one partition to fit.
const PARTITIONS: u64 = 64;

type Table = HashMap<u64, u64>;

/// Each key has two rows, far apart, whose values add up to `3 * key + 1`.
fn rows() -> impl Iterator<Item = (u64, u64)> {
    (0..GROUPS).map(|key| (key, key)).chain((0..GROUPS).rev().map(|key| (key, 2 * key + 1)))
}

/// Whether the table can take one more key. Only this `try_reserve` may be refused.
fn has_room(table: &mut Table) -> bool {
    table.len() < table.capacity()
        || Budget::current().enter_with(WhenOver::Refuse, || table.try_reserve(1)).is_ok()
}

fn spill(table: &mut Table, partitions: &mut [BufWriter<File>]) -> io::Result<()> {
    table.drain().try_for_each(|(key, sum)| {
        let partition = &mut partitions[(key % PARTITIONS) as usize];
        partition.write_all([key, sum].map(u64::to_le_bytes).as_flattened())
    })
}

fn merge(partition: BufWriter<File>, table: &mut Table) -> io::Result<()> {
    let mut reader = BufReader::new(partition.into_inner()?);
    reader.rewind()?;
    while !reader.fill_buf()?.is_empty() {
        let mut group = [[0; 8]; 2];
        reader.read_exact(group.as_flattened_mut())?;
        let [key, sum] = group.map(u64::from_le_bytes);
        *table.entry(key).or_default() += sum;
    }
    Ok(())
}

/// Sums the rows by key within the current budget, and returns how often it spilled.
fn group_by(
    rows: impl Iterator<Item = (u64, u64)>,
    mut emit: impl FnMut(u64, u64),
) -> io::Result<usize> {
    let partitions = (0..PARTITIONS).map(|_| tempfile::tempfile().map(BufWriter::new));
    let mut partitions = partitions.collect::<io::Result<Vec<_>>>()?;
    let (mut table, mut spills) = (Table::new(), 0);
    for (key, value) in rows {
        if !has_room(&mut table) {
            spill(&mut table, &mut partitions)?;
            spills += 1;
        }
        *table.entry(key).or_default() += value;
    }
    spill(&mut table, &mut partitions)?;
    for partition in partitions {
        merge(partition, &mut table)?;
        table.drain().for_each(|(key, sum)| emit(key, sum));
    }
    Ok(spills)
}

fn main() -> Result<(), Box<dyn Error>> {
    let mut is_seen = vec![false; GROUPS as usize];
    let check = |key, sum| {
        assert_eq!(sum, 3 * key + 1, "the sum of {key}");
        assert!(!std::mem::replace(&mut is_seen[key as usize], true), "{key} came twice");
    };
    let query = Budget::root().child("group by", BUDGET);
    let spills = query.enter(|| group_by(rows(), check))?;
    assert!(is_seen.iter().all(|&is_seen| is_seen), "a group is missing");
    println!("{GROUPS} groups, all right, after {spills} spills");
    println!("peak: {} of {} KiB", query.peak() >> 10, BUDGET >> 10);
    assert!(query.peak() <= BUDGET);
    Ok(())
}
