//! Small files, and writes that a crash cannot tear.

use std::{
    collections::HashMap,
    fs::{self, File, OpenOptions, TryLockError},
    io::{self, BufWriter, Write},
    os::unix::fs::{MetadataExt, OpenOptionsExt},
    path::Path,
};

use serde::de::DeserializeOwned;

use crate::{Error, error::Result};

/// The mode of a file that the umask alone restricts.
pub(crate) const ORDINARY: u32 = 0o666;
/// Ends the name of a file that is being written.
pub(crate) const DRAFT_EXTENSION: &str = "partial";

pub(crate) fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let text = fs::read_to_string(path).map_err(|error| Error::read(path, error))?;
    serde_json::from_str(text.trim_start_matches('\u{feff}')).map_err(|error| Error::read(path, error))
}

/// Puts what `fill` writes in the place of `path`, so that a failure leaves the old file. The caller holds the
/// folder's [`lock`], which lets the draft have a fixed name: one that a crash left behind is written over.
pub(crate) fn replace(
    path: &Path,
    mode: u32,
    fill: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> Result<()> {
    let draft = path.with_added_extension(DRAFT_EXTENSION);
    let outcome = write_synced(&draft, mode, fill).and_then(|()| fs::rename(&draft, path));
    if outcome.is_err() {
        _ = fs::remove_file(&draft);
    }
    outcome.map_err(Error::writing(path))
}

fn write_synced(
    path: &Path,
    mode: u32,
    fill: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> io::Result<()> {
    let file = OpenOptions::new().write(true).create(true).truncate(true).mode(mode).open(path)?;
    let mut writer = BufWriter::new(file);
    fill(&mut writer)?;
    writer.into_inner()?.sync_all()
}

/// Creates a folder if need be, and keeps other jobs from writing there while the result lives.
pub(crate) fn lock(folder: &Path) -> Result<File> {
    fs::create_dir_all(folder).map_err(Error::writing(folder))?;
    // NFS locks only what is open for writing, which a folder cannot be.
    let file = File::create(folder.join(".lock")).map_err(Error::writing(folder))?;
    match file.try_lock() {
        Ok(()) => Ok(file),
        Err(TryLockError::WouldBlock) => {
            Err(Error::Refused(format!("another job is writing to {}; let it finish", folder.display())))
        }
        Err(TryLockError::Error(cause)) => Err(Error::writing(folder)(cause)),
    }
}

/// Fails unless each folder's disk has room for that many bytes more. Folders may share a disk.
pub(crate) fn check_room(needs: &[(&Path, u64)], advice: &str) -> Result<()> {
    let mut bytes_by_disk = HashMap::<u64, u64>::new();
    for &(folder, bytes) in needs {
        let device = fs::metadata(folder).map_err(|error| Error::read(folder, error))?.dev();
        let needed = bytes_by_disk.entry(device).or_default();
        *needed += bytes;
        let disk = rustix::fs::statvfs(folder).map_err(|error| Error::read(folder, error))?;
        let free = disk.f_bavail.saturating_mul(disk.f_frsize);
        if *needed > free {
            return Err(Error::Refused(format!(
                "{:.2} GB are needed on the disk of {}, which has {:.2} GB free; {advice}",
                *needed as f64 / 1e9,
                folder.display(),
                free as f64 / 1e9
            )));
        }
    }
    Ok(())
}
