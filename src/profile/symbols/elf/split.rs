//! The files of `split-debuginfo`, which have each unit's functions. Its lines stay in the program.

use super::file::Elf;
use super::pages::Part;
use gimli::{Dwarf, DwarfPackage, Error, Reader, SectionId, UnitRef};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

pub(super) struct SplitFiles {
    /// All of them in one, as `packed` leaves them.
    package: Option<Elf>,
}

fn sections_of<'a>(file: &'a Elf) -> impl Fn(SectionId) -> Result<Part<'a>, Error> {
    |id| Ok(id.dwo_name().map_or(file.nothing(), |name| file.section(name)))
}

impl SplitFiles {
    pub(super) fn beside(image: &Path) -> Self {
        Self { package: Elf::open(&image.with_added_extension("dwp"), None) }
    }

    /// Shows `read` the rest of a unit that was split. `None` unless a file of this build has it.
    pub(super) fn with_other_half<R>(
        &self,
        unit: UnitRef<'_, Part<'_>>,
        read: impl FnOnce(UnitRef<'_, Part<'_>>) -> R,
    ) -> Option<R> {
        let (id, own_file) = (unit.dwo_id?, path_of(unit).and_then(|it| Elf::open(&it, None)));
        let packed = self.package.as_ref().and_then(|file| {
            let package = DwarfPackage::load(sections_of(file), file.nothing()).ok()?;
            package.find_cu(id, unit.dwarf).ok()?
        });
        let dwarf = packed.or_else(|| {
            let mut dwarf = Dwarf::load(sections_of(own_file.as_ref()?)).ok()?;
            dwarf.make_dwo(unit.dwarf);
            Some(dwarf)
        })?;
        let mut headers = dwarf.units();
        let mut half = std::iter::from_fn(|| dwarf.unit(headers.next().ok()??).ok())
            .find(|half| half.dwo_id == Some(id))?;
        half.copy_relocated_attributes(&unit);
        Some(read(half.unit_ref(&dwarf)))
    }
}

/// Where `unpacked` has left the unit's own file.
fn path_of(unit: UnitRef<'_, Part<'_>>) -> Option<PathBuf> {
    let name = unit.attr_string(unit.dwo_name().ok()??).ok()?;
    let parts = unit.comp_dir.into_iter().chain([name]);
    parts.map(|part| Some(OsStr::from_bytes(&part.to_slice().ok()?).to_owned())).collect()
}
