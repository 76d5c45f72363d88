//! Where a report's page goes.

use std::{fs::File, io::Write, path::Path};

use anyhow::{Context, Result};

/// The file of `--html`, opened before the work so that a wrong path shows at once.
pub(super) struct Page<'a> {
    path: &'a Path,
    file: File,
}

impl<'a> Page<'a> {
    /// An earlier page stays whole until there is a new one.
    pub(super) fn open(path: &'a Path) -> Result<Self> {
        let file = File::options().create(true).append(true).open(path);
        Ok(Self { path, file: file.with_context(|| format!("cannot write {}", path.display()))? })
    }

    pub(super) fn write(mut self, html: &str) -> Result<()> {
        let written = self.file.set_len(0).and_then(|()| self.file.write_all(html.as_bytes()));
        written.with_context(|| format!("cannot write {}", self.path.display()))
    }
}
