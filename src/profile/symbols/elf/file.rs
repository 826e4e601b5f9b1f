//! An ELF file's sections and symbols.

use super::pages::{Pages, Part};
use flate2::read::ZlibDecoder;
use gimli::Reader;
use object::read::elf::{CompressionHeader, FileHeader, NoteIterator, SectionHeader, Sym};
use object::{NativeEndian, Pod, elf, pod};
use std::fs::File;
use std::io::Read;
use std::path::Path;

#[cfg(target_pointer_width = "64")]
type Header = elf::FileHeader64<NativeEndian>;
#[cfg(not(target_pointer_width = "64"))]
type Header = elf::FileHeader32<NativeEndian>;
type Section = <Header as FileHeader>::SectionHeader;
type Symbol = <Header as FileHeader>::Sym;
type Compression = <Header as FileHeader>::CompressionHeader;

const ENDIAN: NativeEndian = NativeEndian {};

/// Reads one of the file's structures, none of which has over 64 bytes.
fn read<T: Pod>(from: &mut Part<'_>) -> Option<T> {
    let mut words = [0_u64; 8];
    let bytes = &mut pod::bytes_of_slice_mut(&mut words)[..size_of::<T>()];
    from.read_slice(bytes).ok()?;
    Some(*pod::from_bytes(bytes).ok()?.0)
}

/// Words of the file have 32 or 64 bits.
fn wide(word: impl Into<u64>) -> u64 {
    word.into()
}

pub(super) fn build_id_in(notes: &[u8], align: usize) -> Option<Vec<u8>> {
    let mut notes = NoteIterator::<Header>::new(ENDIAN, align as _, notes).ok()?;
    std::iter::from_fn(|| notes.next().ok()?)
        .find(|it| it.name() == elf::ELF_NOTE_GNU && it.n_type(ENDIAN) == elf::NT_GNU_BUILD_ID)
        .map(|note| note.desc().to_vec())
}

pub(super) struct Elf {
    pages: Pages,
    sections: Vec<Section>,
    /// Which section has the names of all.
    names: usize,
}

impl Elf {
    /// `None` unless it has this build id, where there is one: the file may have been replaced.
    pub(super) fn open(path: &Path, build_id: Option<&[u8]>) -> Option<Self> {
        let pages = Pages::of_file(File::open(path).ok()?)?;
        let header = read::<Header>(&mut pages.whole()).filter(Header::is_supported)?;
        let size = u64::from(header.e_shnum(ENDIAN)) * size_of::<Section>() as u64;
        let mut table = pages.part(wide(header.e_shoff(ENDIAN)), size);
        let sections = std::iter::from_fn(|| read(&mut table)).collect();
        let file = Self { pages, sections, names: header.e_shstrndx(ENDIAN).0.into() };
        (build_id.is_none() || file.build_id().as_deref() == build_id).then_some(file)
    }

    fn build_id(&self) -> Option<Vec<u8>> {
        self.sections.iter().filter(|it| it.sh_type(ENDIAN) == elf::SHT_NOTE).find_map(|notes| {
            let align = wide(notes.sh_addralign(ENDIAN)) as usize;
            build_id_in(&self.contents(notes).to_slice().ok()?, align)
        })
    }

    fn contents(&self, section: &Section) -> Part<'_> {
        let (start, len) = section.file_range(ENDIAN).unwrap_or_default();
        self.pages.part(start, len)
    }

    fn named(&self, name: &str) -> Option<&Section> {
        let names = self.contents(self.sections.get(self.names)?);
        let name_of = |section: &Section| names.text_at(section.sh_name(ENDIAN) as usize);
        self.sections.iter().find(|it| name_of(it).is_some_and(|it| it == name.as_bytes()))
    }

    /// As it is in the file. Empty if there is no such section.
    pub(super) fn section(&self, name: &str) -> Part<'_> {
        self.named(name).map_or(self.nothing(), |section| self.contents(section))
    }

    pub(super) fn nothing(&self) -> Part<'_> {
        self.pages.part(0, 0)
    }

    /// `None` unless the section is compressed.
    pub(super) fn compressed(&self, name: &str) -> Option<Compressed<'_>> {
        let is_compressed = |it: &&Section| it.sh_flags(ENDIAN).0 & elf::SHF_COMPRESSED.0 != 0;
        let mut stream = self.contents(self.named(name).filter(is_compressed)?);
        let header = read::<Compression>(&mut stream)?;
        Some(Compressed { size: wide(header.ch_size(ENDIAN)), stream })
    }

    /// Calls `visit` with each function's addresses, and a way to read its symbol.
    pub(super) fn for_each_function(
        &self,
        mut visit: impl FnMut(std::ops::Range<u64>, &dyn Fn() -> Option<Vec<u8>>),
    ) {
        let Some(table) = self.named(".symtab").or_else(|| self.named(".dynsym")) else { return };
        let Some(names) = self.sections.get(table.sh_link(ENDIAN) as usize) else { return };
        let (mut symbols, names) = (self.contents(table), self.contents(names));
        while let Some(symbol) = read::<Symbol>(&mut symbols) {
            if symbol.st_type() == elf::STT_FUNC && !symbol.is_undefined(ENDIAN) {
                let start = wide(symbol.st_value(ENDIAN));
                let end = start.saturating_add(wide(symbol.st_size(ENDIAN)));
                visit(start..end, &|| names.text_at(symbol.st_name(ENDIAN) as usize));
            }
        }
    }
}

pub(super) struct Compressed<'a> {
    /// Once it is inflated.
    pub(super) size: u64,
    stream: Part<'a>,
}

impl Compressed<'_> {
    /// `None` unless it is whole and in zlib's format.
    pub(super) fn inflate(&self) -> Option<Pages> {
        let (mut bytes, size) = (Vec::new(), self.size.try_into().ok()?);
        bytes.try_reserve_exact(size).ok()?;
        let len = ZlibDecoder::new(self.stream).take(self.size).read_to_end(&mut bytes).ok()?;
        (len == size).then(|| Pages::in_memory(bytes))
    }
}
