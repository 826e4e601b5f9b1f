//! The tightest memory limit among this process's cgroup and its ancestors.
//!
//! `/proc/self/cgroup` names the process's group within each hierarchy. `/proc/self/mountinfo`
//! says where a hierarchy is mounted and which group is at the top of that mount: in a container
//! it is often the container's own. Both give paths relative to the cgroup namespace.

use super::text::FixedPath;
use crate::sys::for_each_line;

/// Kubernetes' deepest paths are about 300 bytes. These buffers are on an unknown thread's stack.
type Path = FixedPath<1024>;
/// Has room for two paths. Longer lines, such as an overlay's list of layers, are of no interest.
const LINE: usize = 2560;
/// Version 1 spells "no limit" as `i64::MAX`, rounded down to a page.
const NO_LIMIT: u64 = 1 << 62;

#[derive(Clone, Copy, PartialEq)]
enum Version {
    V1,
    V2,
}

/// The limit in bytes, if there is one. `root` is put before every path, and is empty but in tests.
pub(super) fn memory_limit(root: &[u8]) -> Option<usize> {
    let (version, group) = own_group(root)?;
    let group = group.as_bytes();
    let (mut mounted, mut tightest, mut elsewhere) = (false, None, None);
    for_each_line::<LINE>(join(root, b"/proc/self/mountinfo")?.as_c_str(), |line| {
        let Some(mount) = Mount::parse(line, version) else { return };
        match mount.path_to(group) {
            Some(below) => {
                mounted = true;
                tightest = tighter(tightest, mount.tightest_down_to(root, below));
            }
            None => elsewhere = tighter(elsewhere, mount.tightest_down_to(root, b"")),
        }
    });
    // A mount made before the namespace was entered names its top in terms that do not match
    // ours, yet it is what the container was given. That holds unless we have left the namespace.
    let limit = if mounted || climbs(group) { tightest } else { elsewhere };
    limit.map(|bytes| usize::try_from(bytes).unwrap_or(usize::MAX))
}

/// The process's group in the hierarchy that has the memory controller.
fn own_group(root: &[u8]) -> Option<(Version, Path)> {
    let mut found = None;
    for_each_line::<LINE>(join(root, b"/proc/self/cgroup")?.as_c_str(), |line| {
        let mut fields = line.splitn(3, |&byte| byte == b':').skip(1);
        let (Some(controllers), Some(group)) = (fields.next(), fields.next()) else { return };
        // Where both versions are mounted, a controller that version 1 lists is not in version 2.
        if lists_memory(controllers) {
            found = Path::new(group).map(|group| (Version::V1, group));
        } else if controllers.is_empty() && found.is_none() {
            found = Path::new(group).map(|group| (Version::V2, group));
        }
    });
    found
}

/// A mount of the hierarchy. Its paths are as `mountinfo` has them, escapes included.
struct Mount<'a> {
    version: Version,
    top_group: &'a [u8],
    directory: &'a [u8],
}

impl<'a> Mount<'a> {
    /// Reads `id parent device top directory options [tag ...] - type source options`.
    fn parse(line: &'a [u8], version: Version) -> Option<Self> {
        let mut fields = line.split(|&byte| byte == b' ').skip(3);
        let (top_group, directory) = (fields.next()?, fields.next()?);
        fields.find(|field| *field == b"-")?;
        let (kind, options) = (fields.next()?, fields.nth(1)?);
        let wanted = match version {
            Version::V1 => kind == b"cgroup" && lists_memory(options),
            Version::V2 => kind == b"cgroup2",
        };
        wanted.then_some(Self { version, top_group, directory })
    }

    /// The way from the mount's top down to `group`, empty or with a leading slash.
    fn path_to<'g>(&self, group: &'g [u8]) -> Option<&'g [u8]> {
        let mut below = without_last_slash(group);
        for byte in unescape(without_last_slash(self.top_group)) {
            below = below.strip_prefix(&[byte])?;
        }
        (matches!(below, [] | [b'/', ..]) && !climbs(below)).then_some(below)
    }

    /// The tightest limit from the top down to `below`. Groups that cannot be read are passed over.
    fn tightest_down_to(&self, root: &[u8], below: &[u8]) -> Option<u64> {
        let mut path = Path::new(root)?;
        unescape(self.directory).try_for_each(|byte| path.push(&[byte]))?;
        let mut tightest = self.limit_of(&mut path);
        for name in below.split(|&byte| byte == b'/').skip(1) {
            if path.push(b"/").and_then(|()| path.push(name)).is_none() {
                break;
            }
            tightest = tighter(tightest, self.limit_of(&mut path));
        }
        tightest
    }

    fn limit_of(&self, group: &mut Path) -> Option<u64> {
        match self.version {
            // Only the second counts ancestors that lie above the mount.
            Version::V1 => tighter(
                read_limit(group, b"/memory.limit_in_bytes", b""),
                read_limit(group, b"/memory.stat", b"hierarchical_memory_limit "),
            ),
            Version::V2 => read_limit(group, b"/memory.max", b""),
        }
    }
}

/// The number after `key` in one of the group's files. `max` is no number, and so no limit.
fn read_limit(group: &mut Path, file: &[u8], key: &[u8]) -> Option<u64> {
    let len = group.as_bytes().len();
    group.push(file)?;
    let mut limit = None;
    for_each_line::<128>(group.as_c_str(), |line| {
        let number = || str::from_utf8(line.strip_prefix(key)?).ok()?.trim().parse::<u64>().ok();
        limit = limit.or_else(number);
    });
    group.truncate(len);
    limit.filter(|&bytes| bytes < NO_LIMIT)
}

/// `mountinfo` writes a blank, a newline or a backslash as a backslash and three octal digits.
fn unescape(mut text: &[u8]) -> impl Iterator<Item = u8> {
    core::iter::from_fn(move || {
        let (byte, len) = match *text {
            [b'\\', a @ b'0'..=b'3', b @ b'0'..=b'7', c @ b'0'..=b'7', ..] => {
                (((a - b'0') << 6) | ((b - b'0') << 3) | (c - b'0'), 4)
            }
            _ => (*text.first()?, 1),
        };
        text = &text[len..];
        Some(byte)
    })
}

fn join(root: &[u8], rest: &[u8]) -> Option<Path> {
    let mut path = Path::new(root)?;
    path.push(rest)?;
    Some(path)
}

fn lists_memory(list: &[u8]) -> bool {
    list.split(|&byte| byte == b',').any(|item| item == b"memory")
}

fn climbs(path: &[u8]) -> bool {
    path.split(|&byte| byte == b'/').any(|name| name == b"..")
}

fn without_last_slash(path: &[u8]) -> &[u8] {
    path.strip_suffix(b"/").unwrap_or(path)
}

fn tighter(a: Option<u64>, b: Option<u64>) -> Option<u64> {
    a.into_iter().chain(b).min()
}
