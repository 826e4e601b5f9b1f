//! SQLite fills a database in memory until the heap's limit stops it, and the process lives.
//!
//! `cargo run --release -p millpond-malloc --features profile --example sqlite`
//!
//! It opens the system's `libsqlite3`, so that it builds without a C compiler. A linked or bundled
//! one, as `rusqlite` has, needs the same two lines below and nothing more.

use libloading::{Library, Symbol};
use std::error::Error;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr;

use millpond_malloc as _;
#[global_allocator]
static HEAP: millpond::HostHeap = millpond::HostHeap;

const MIB: usize = 1 << 20;
const LIMIT: usize = 128 * MIB;
/// The program's code, its stacks and the profiler are outside the limit.
const MOST_RESIDENT: usize = 140 * MIB;
const INSERT: &CStr = c"WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n LIMIT 2000)
    INSERT INTO notes SELECT randomblob(1000) FROM n";

fn main() -> Result<(), Box<dyn Error>> {
    HEAP.set_limit(Some(LIMIT));
    millpond::profile::start();

    let database = Database::in_memory()?;
    database.run(c"CREATE TABLE notes(body)")?;
    // Without the limit, this would take 400 MB.
    let failure = (0..200).find_map(|batch| Some((batch, database.run(INSERT).err()?)));
    let (batches, error) = failure.ok_or("the limit did not reach SQLite")?;
    let full = millpond::profile::snapshot()?;

    // Any statement may need memory, even one that drops a table. Closing needs none.
    drop(database);
    println!("after {} rows SQLite says: {error}", batches * 2000);
    println!("with the database closed, {} KiB are in use", HEAP.stats().bytes_in_use >> 10);
    print_largest_stack(&full)?;

    let peak = peak_resident().ok_or("/proc/self/status has no peak")?;
    println!("peak resident: {} MiB, under a limit of {} MiB", peak / MIB, LIMIT / MIB);
    if peak > MOST_RESIDENT { Err("that is too much".into()) } else { Ok(()) }
}

/// A distribution's SQLite is stripped, so only the functions that it exports have names.
fn print_largest_stack(profile: &millpond::profile::Snapshot) -> Result<(), Box<dyn Error>> {
    let mut folded = Vec::new();
    profile.write_folded(&mut folded)?;
    let stacks = str::from_utf8(&folded)?.lines().filter_map(|line| {
        let (stack, bytes) = line.rsplit_once(' ')?;
        Some((bytes.parse::<usize>().ok()?, stack))
    });
    let (bytes, stack) = stacks.max().ok_or("the profile is empty")?;
    println!("when the heap was full, {} MiB came from:", bytes / MIB);
    let named = stack.rsplit(';').filter(|frame| !frame.contains("+0x")).take(6);
    named.for_each(|frame| println!("  {frame}"));
    Ok(())
}

fn peak_resident() -> Option<usize> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let kib = status.split_once("VmHWM:")?.1.split_whitespace().next()?;
    Some(kib.parse::<usize>().ok()? << 10)
}

type Pointer = *mut c_void;

struct Database {
    /// Never closed, so that its texts last.
    library: &'static Library,
    connection: Pointer,
}

impl Database {
    fn in_memory() -> Result<Self, Box<dyn Error>> {
        type Open = unsafe extern "C" fn(*const c_char, *mut Pointer) -> c_int;
        let mut connection = ptr::null_mut();
        // SAFETY: SQLite's constructors are harmless, and the function has this type.
        unsafe {
            let library = Box::leak(Box::new(Library::new("libsqlite3.so.0")?));
            match library.get::<Open>("sqlite3_open")?(c":memory:".as_ptr(), &mut connection) {
                0 => Ok(Self { library, connection }),
                code => Err(format!("sqlite3_open failed with code {code}").into()),
            }
        }
    }

    /// The error is one of SQLite's constant texts, since the heap may be full.
    fn run(&self, sql: &CStr) -> Result<(), &'static str> {
        type Run = unsafe extern "C" fn(Pointer, *const c_char, Pointer, Pointer, Pointer) -> c_int;
        type Describe = unsafe extern "C" fn(c_int) -> *const c_char;
        const LACKING: &str = "this SQLite lacks a function";
        let none = ptr::null_mut();
        // SAFETY: the functions have these types, and the connection is open.
        unsafe {
            let run: Symbol<Run> = self.library.get(c"sqlite3_exec").or(Err(LACKING))?;
            let describe: Symbol<Describe> =
                self.library.get(c"sqlite3_errstr").or(Err(LACKING))?;
            match run(self.connection, sql.as_ptr(), none, none, none) {
                0 => Ok(()),
                code => Err(CStr::from_ptr(describe(code)).to_str().unwrap_or("an unknown error")),
            }
        }
    }
}

impl Drop for Database {
    fn drop(&mut self) {
        type Close = unsafe extern "C" fn(Pointer) -> c_int;
        // SAFETY: the function has this type, and the connection is not used again.
        unsafe {
            if let Ok(close) = self.library.get::<Close>(c"sqlite3_close") {
                close(self.connection);
            }
        }
    }
}
