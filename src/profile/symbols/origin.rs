//! Whose code a frame is.
//!
//! The file says it best. Without debug information there is only the name, and with line tables
//! alone an inlined function has only the last word of its name.

use crate::accounts::samples::walk;
use crate::profile::name;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Origin {
    /// Where a program enters its allocator. All that is further in is the allocator's.
    Entry,
    Allocator,
    /// The standard libraries of Rust, C and C++.
    Standard,
    /// Executors, servers and middleware, which stand between a thread's start and the program.
    Runtime,
    Dependency,
    /// The program's own crates.
    Own,
    /// One of the last two.
    Unknown,
}

const RUST_ENTRIES: [&str; 3] = ["__rust_alloc", "__rust_alloc_zeroed", "__rust_realloc"];
#[rustfmt::skip]
const C_ENTRIES: [&str; 9] = [
    "malloc", "calloc", "realloc", "reallocarray", "aligned_alloc", "posix_memalign", "memalign",
    "valloc", "pvalloc",
];
/// `backtrace` walks the stacks.
const ALLOCATOR_CRATES: [&str; 3] = ["millpond", "millpond_malloc", "backtrace"];
const STANDARD_CRATES: [&str; 6] = ["alloc", "core", "std", "hashbrown", "__rustc", "__gnu_cxx"];
const STANDARD_FOLDERS: [&str; 6] = [
    "library/alloc/src/",
    "library/core/src/",
    "library/std/src/",
    "/rust/deps/",
    "/rustc/",
    "/include/c++/",
];
const SYSTEM_LIBRARIES: [&str; 9] = [
    "libc.so",
    "libc-2.",
    "ld-",
    "libpthread",
    "libdl.",
    "libgcc_s",
    "libstdc++",
    "libc++",
    "libstd-",
];
/// How the names start of functions that have no library to be known by, as in a static program.
#[rustfmt::skip]
const SYSTEM_FUNCTIONS: [&str; 7] = [
    "operator new", "__libc_start", "__clone", "__rust_try", "_pthread_start",
    "BaseThreadInitThunk", "RtlUserThreadStart",
];
/// More of them, whose names a Rust program may have too.
const THREAD_STARTS: [&str; 2] = ["start_thread", "thread_start"];
/// Each stands for its family too, such as `tokio_util`.
#[rustfmt::skip]
const RUNTIME_CRATES: [&str; 21] = [
    "actix", "async_executor", "async_io", "async_std", "async_task", "axum", "blocking", "crossbeam",
    "futures", "h2", "http_body", "hyper", "poem", "rayon", "rocket", "smol", "tokio", "tonic",
    "tower", "tracing", "warp",
];

/// The published package that a file is in, as a crate's name.
pub(super) fn package_of(file: &str) -> Option<String> {
    let folder_after = |marker| file.rsplit_once(marker)?.1.split('/').next();
    let is_version = |text: &str| {
        let mut numbers = text.splitn(3, '.');
        numbers.by_ref().take(2).all(|it| it.parse::<u64>().is_ok()) && numbers.next().is_some()
    };
    let in_registry = || {
        let folder = file.rsplit_once("/registry/src/")?.1.split('/').nth(1)?;
        let (at, _) = folder.match_indices('-').find(|&(at, _)| is_version(&folder[at + 1..]))?;
        Some(&folder[..at])
    };
    let in_git = || Some(folder_after("/git/checkouts/")?.rsplit_once('-')?.0);
    in_registry()
        .or_else(in_git)
        .or_else(|| folder_after("/vendor/"))
        .map(|it| it.replace('-', "_"))
}

/// Of a method, it prefers the one that is not the standard library's.
pub(super) fn crate_of(function: &str) -> Option<String> {
    name::crates_of(function).into_iter().min_by_key(|it| STANDARD_CRATES.contains(&it.as_str()))
}

/// What is known of the program, to tell frames by.
#[derive(Default)]
pub(super) struct Program {
    /// The folder that has the allocator's `src`.
    allocator_folder: Option<String>,
    /// Those that are surely its own.
    crates: Vec<String>,
}

impl Program {
    pub(super) fn named(file_stem: &str) -> Self {
        Self { allocator_folder: None, crates: vec![file_stem.replace('-', "_")] }
    }

    /// Every frame has to be shown here before one is judged.
    pub(super) fn learn_from(&mut self, function: &str, file: &str) {
        if let Some(folder) = file.strip_suffix(walk::FILE) {
            self.allocator_folder = Some(folder.into());
        }
        let of_main = function.strip_suffix("::main").filter(|it| !it.contains("::"));
        if let Some(name) = of_main.filter(|name| !self.crates.iter().any(|it| it == name)) {
            self.crates.push(name.into());
        }
    }

    /// Each of the three is empty if it is not known. `library` is a file's name.
    pub(super) fn origin_of(&self, function: &str, file: &str, library: &str) -> Origin {
        let starts_with_any = |text: &str, all: &[&str]| all.iter().any(|it| text.starts_with(it));
        if RUST_ENTRIES.contains(&function.trim_start_matches("__rustc::"))
            || C_ENTRIES.contains(&function) && !file.ends_with(".rs")
        {
            return Origin::Entry;
        }
        let in_allocator = self.allocator_folder.as_ref().and_then(|it| file.strip_prefix(it));
        if in_allocator.is_some_and(|it| starts_with_any(it, &["src/", "millpond-malloc/src/"]))
            || library.starts_with("libmillpond_malloc")
        {
            return Origin::Allocator;
        }
        if starts_with_any(library, &SYSTEM_LIBRARIES)
            || starts_with_any(function, &SYSTEM_FUNCTIONS)
            || THREAD_STARTS.contains(&function) && !file.ends_with(".rs")
            || ["_start", "clone", "clone3"].contains(&function) && file.is_empty()
        {
            return Origin::Standard;
        }
        let by_name = crate_of(function).map(|name| self.origin_of_crate(&name));
        if STANDARD_FOLDERS.iter().any(|folder| file.contains(folder)) {
            // A macro of the standard library can give its file to a line of any function.
            // Outside its macros, a method of the program's type is a trait's default.
            let is_default = function.starts_with('<') && !file.contains("/macros");
            let is_its_own = is_default || file.contains("/rust/deps/");
            return by_name.filter(|_| !is_its_own).unwrap_or(Origin::Standard);
        }
        match (package_of(file).map(|name| self.origin_of_crate(&name)), by_name) {
            (Some(Origin::Unknown), _) => Origin::Dependency,
            (Some(origin), _) | (None, Some(origin @ Origin::Allocator)) => origin,
            (None, _) if !file.is_empty() => Origin::Own,
            (None, by_name) => by_name.unwrap_or(Origin::Unknown),
        }
    }

    fn origin_of_crate(&self, name: &str) -> Origin {
        let is_of = |family: &&str| {
            name.strip_prefix(family).is_some_and(|rest| rest.is_empty() || rest.starts_with('_'))
        };
        match name {
            _ if STANDARD_CRATES.contains(&name) => Origin::Standard,
            _ if ALLOCATOR_CRATES.contains(&name) => Origin::Allocator,
            _ if self.crates.iter().any(|it| it == name) => Origin::Own,
            // The harness of Rust's tests. It has no family: `test_data` is anybody's.
            "test" => Origin::Runtime,
            _ if RUNTIME_CRATES.iter().any(is_of) => Origin::Runtime,
            _ => Origin::Unknown,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Origin::*;
    use super::*;

    #[test]
    fn a_frame_is_judged_by_its_file_or_else_its_name() {
        let mut program = Program::named("server");
        program.learn_from("with_stack", &format!("/deps/pond/{}", walk::FILE));
        program.learn_from("shop::main", "");
        let registry = |path| format!("/home/me/.cargo/registry/src/index-1a2b/{path}");
        for (function, file, origin) in [
            ("__rust_realloc", "/shop/src/main.rs", Entry),
            ("calloc", "", Entry),
            ("realloc", "/shop/src/arena.rs", Own),
            ("alloc", "/deps/pond/src/global/fast_path.rs", Allocator),
            ("leak", "/deps/pond/examples/leak.rs", Own),
            ("<millpond::global::HostHeap as core::alloc::GlobalAlloc>::alloc", "", Allocator),
            ("push<u8>", "/rustc/5980/library/alloc/src/vec/mod.rs", Standard),
            (
                "push<u8>",
                "/home/me/.rustup/x/lib/rustlib/src/rust/library/alloc/src/a.rs",
                Standard,
            ),
            ("<u8 as alloc::vec::spec_from_elem::SpecFromElem>::from_elem", "", Standard),
            ("<&mut std::fs::File as std::io::Read>::read_to_end", "", Standard),
            ("operator new(unsigned long)", "", Standard),
            ("shop::greet", "/rustc/5980/library/alloc/src/macros.rs", Own),
            ("<shop::Cart as core::clone::Clone>::clone", "", Own),
            ("<alloc::vec::Vec<u8> as shop::Load>::load", "", Own),
            ("<alloc::string::String as core::convert::From<X>>::from", "/shop/src/x.rs", Own),
            ("tower_defence::spawn", "/game/src/lib.rs", Own),
            ("poll<T>", &registry("tokio-util-0.7.1/src/lib.rs"), Runtime),
            ("hyper::proto::poll_read", "", Runtime),
            ("hyperloglog::insert", "", Unknown),
            ("test::__rust_begin_short_backtrace", "", Runtime),
            ("test_data::load", "", Unknown),
            ("parse", &registry("serde_json-1.0.1-rc.1/src/de.rs"), Dependency),
            ("parse", "/home/me/.cargo/git/checkouts/toml-0f3a/1b2c/src/de.rs", Dependency),
            ("parse", "/shop/vendor/toml/src/de.rs", Dependency),
            ("sqlite3MemMalloc", "", Unknown),
            ("start_thread", "", Standard),
            ("start_thread", "/shop/src/main.rs", Own),
            ("start_thread_pool", "", Unknown),
            ("<shop::Items as core::iter::Iterator>::collect", "/rustc/5980/iterator.rs", Standard),
            ("<shop::Cart>::greet", "/rustc/5980/library/alloc/src/macros.rs", Own),
        ] {
            assert_eq!(program.origin_of(function, file, ""), origin, "{function} in {file}");
        }
        assert_eq!(program.origin_of("strdup", "", "libc.so.6"), Standard);
    }
}
