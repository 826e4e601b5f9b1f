//! A file read through a small cache, since what is touched of a mapped file stays resident.

use gimli::{Error, NativeEndian, Reader, ReaderOffsetId, Result};
use std::borrow::Cow;
use std::cell::RefCell;
use std::fmt;
use std::fs::File;
use std::os::unix::fs::FileExt;

const PAGE: usize = 4 << 10;
const PAGES_CACHED: usize = 64;

pub(super) struct Pages {
    /// Without one, all the bytes are in the cache.
    file: Option<File>,
    len: usize,
    cache: RefCell<Cache>,
}

struct Cache {
    /// Which page each slot has.
    numbers: [Option<usize>; PAGES_CACHED],
    bytes: Vec<u8>,
}

impl Pages {
    pub(super) fn of_file(file: File) -> Option<Self> {
        let len = file.metadata().ok()?.len().try_into().ok()?;
        Some(Self { file: Some(file), len, ..Self::in_memory(vec![0; PAGES_CACHED * PAGE]) })
    }

    pub(super) fn in_memory(bytes: Vec<u8>) -> Self {
        let len = bytes.len();
        Self { file: None, len, cache: RefCell::new(Cache { numbers: [None; _], bytes }) }
    }

    /// Empty if it is not all in the file.
    pub(super) fn part(&self, start: u64, len: u64) -> Part<'_> {
        match start.checked_add(len).filter(|&end| end <= self.len as u64) {
            Some(end) => Part { pages: self, start: start as usize, end: end as usize },
            None => Part { pages: self, start: 0, end: 0 },
        }
    }

    pub(super) fn whole(&self) -> Part<'_> {
        self.part(0, self.len as u64)
    }

    /// Shows `look` at least one byte from `start` on, which is in the file.
    #[inline]
    fn with<R>(&self, start: usize, look: impl FnOnce(&[u8]) -> R) -> Result<R> {
        let cache = &mut *self.cache.borrow_mut();
        let Some(file) = &self.file else { return Ok(look(&cache.bytes[start..])) };
        let (number, slot) = (start / PAGE, start / PAGE % PAGES_CACHED);
        let page = &mut cache.bytes[slot * PAGE..][..PAGE.min(self.len - number * PAGE)];
        if cache.numbers[slot] != Some(number) {
            cache.numbers[slot] = None;
            file.read_exact_at(page, (number * PAGE) as u64).map_err(|_| Error::Io)?;
            cache.numbers[slot] = Some(number);
        }
        Ok(look(&page[start % PAGE..]))
    }
}

/// A range of a file.
#[derive(Clone, Copy)]
pub(super) struct Part<'a> {
    pages: &'a Pages,
    start: usize,
    end: usize,
}

impl Part<'_> {
    /// The text at `offset`, up to its zero byte.
    pub(super) fn text_at(mut self, offset: usize) -> Option<Vec<u8>> {
        self.skip(offset).ok()?;
        Some(self.read_null_terminated_slice().ok()?.to_slice().ok()?.into_owned())
    }
}

impl fmt::Debug for Part<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (self.start..self.end).fmt(f)
    }
}

impl std::io::Read for Part<'_> {
    fn read(&mut self, to: &mut [u8]) -> std::io::Result<usize> {
        let len = to.len().min(self.len());
        self.read_slice(&mut to[..len]).map_err(|_| std::io::ErrorKind::UnexpectedEof)?;
        Ok(len)
    }
}

impl Reader for Part<'_> {
    type Endian = NativeEndian;
    type Offset = usize;

    fn endian(&self) -> NativeEndian {
        NativeEndian::default()
    }

    fn len(&self) -> usize {
        self.end - self.start
    }

    fn empty(&mut self) {
        self.start = self.end;
    }

    fn truncate(&mut self, len: usize) -> Result<()> {
        self.split(len).map(|front| *self = front)
    }

    fn offset_from(&self, base: &Self) -> usize {
        self.start - base.start
    }

    fn offset_id(&self) -> ReaderOffsetId {
        ReaderOffsetId(self.start as u64)
    }

    fn lookup_offset_id(&self, id: ReaderOffsetId) -> Option<usize> {
        (id.0 as usize).checked_sub(self.start).filter(|&offset| offset <= self.len())
    }

    fn find(&self, byte: u8) -> Result<usize> {
        let mut offset = 0;
        while offset < self.len() {
            let search = |bytes: &[u8]| (bytes.iter().position(|&it| it == byte), bytes.len());
            match self.pages.with(self.start + offset, search)? {
                (Some(place), _) if offset + place < self.len() => return Ok(offset + place),
                (_, searched) => offset += searched,
            }
        }
        Err(Error::UnexpectedEof(self.offset_id()))
    }

    #[inline]
    fn skip(&mut self, len: usize) -> Result<()> {
        if len > self.end - self.start {
            return Err(Error::UnexpectedEof(self.offset_id()));
        }
        self.start += len;
        Ok(())
    }

    fn split(&mut self, len: usize) -> Result<Self> {
        let start = self.start;
        self.skip(len).map(|()| Self { start, end: self.start, ..*self })
    }

    fn to_slice(&self) -> Result<Cow<'_, [u8]>> {
        let mut bytes = vec![0; self.len()];
        { *self }.read_slice(&mut bytes).map(|()| bytes.into())
    }

    fn to_string(&self) -> Result<Cow<'_, str>> {
        String::from_utf8(self.to_slice()?.into()).map(Cow::Owned).map_err(|_| Error::BadUtf8)
    }

    fn to_string_lossy(&self) -> Result<Cow<'_, str>> {
        Ok(String::from_utf8_lossy(&self.to_slice()?).into_owned().into())
    }

    #[inline]
    fn read_slice(&mut self, mut to: &mut [u8]) -> Result<()> {
        self.skip(to.len())?;
        while !to.is_empty() {
            let copied = self.pages.with(self.start - to.len(), |bytes| {
                let len = bytes.len().min(to.len());
                to[..len].copy_from_slice(&bytes[..len]);
                len
            })?;
            to = &mut to[copied..];
        }
        Ok(())
    }

    /// Most of debug information is read byte by byte.
    #[inline]
    fn read_u8(&mut self) -> Result<u8> {
        self.skip(1)?;
        self.pages.with(self.start - 1, |bytes| bytes[0])
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::io::Write;

    #[test]
    fn any_part_reads_as_the_file_does_and_a_cut_file_is_an_error() {
        let (mut rng, mut file) = (fastrand::Rng::with_seed(1), tempfile::tempfile().unwrap());
        let bytes: Vec<_> = (0..3 * PAGES_CACHED * PAGE + 77).map(|_| rng.u8(..)).collect();
        file.write_all(&bytes).unwrap();
        let pages = Pages::of_file(file.try_clone().unwrap()).unwrap();
        for _ in 0..2000 {
            let start = rng.usize(..bytes.len());
            let wanted = &bytes[start..bytes.len().min(start + (1 << rng.u32(..14)))];
            let part = pages.part(start as u64, wanted.len() as u64);
            assert_eq!(part.to_slice().unwrap(), wanted);
            assert_eq!(part.find(0).ok(), wanted.iter().position(|&byte| byte == 0));
        }
        assert!(pages.part(1, bytes.len() as u64).is_empty());
        file.set_len(PAGE as u64).unwrap();
        assert!(pages.whole().to_slice().is_err());
    }
}
