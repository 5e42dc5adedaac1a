//! The names of history files, and finding them.

use anyhow::{Context, Result, bail, ensure};
use jiff::{Timestamp, civil::Date, tz::TimeZone};
use std::{
    collections::BTreeMap,
    fs,
    io::Read,
    path::{Path, PathBuf},
};

pub(super) const VERSION: u32 = 1;
/// "SIMD", in SQLite's header.
pub(super) const APPLICATION_ID: u32 = 0x5349_4d44;
pub(super) const DAY_MS: i64 = 86_400_000;
const MAX_DEPTH: u32 = 8;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct DayFile {
    /// As in the file's name.
    pub host: String,
    /// Days since 1970, in UTC.
    pub day: i64,
    pub path: PathBuf,
}

/// A host's name as part of a file's.
pub(super) fn plain(host: &str) -> String {
    host.replace(|letter: char| !letter.is_ascii_alphanumeric() && !"._-".contains(letter), "_")
}

impl DayFile {
    pub fn new(folder: &Path, host: &str, day: i64) -> Self {
        let mut file = Self { host: plain(host), day, path: PathBuf::new() };
        file.path = folder.join(format!("simdtop-{}-{}.sqlite", file.host, file.date()));
        file
    }

    pub fn date(&self) -> Date {
        Timestamp::from_millisecond(self.day.saturating_mul(DAY_MS))
            .map_or(Date::MAX, |time| TimeZone::UTC.to_datetime(time).date())
    }

    fn from_path(path: PathBuf) -> Option<Self> {
        let name = path.file_name()?.to_str()?.strip_prefix("simdtop-")?.strip_suffix(".sqlite")?;
        let (host, date) = name.split_at_checked(name.len().checked_sub("-2027-01-01".len())?)?;
        let start = TimeZone::UTC.to_timestamp(date.strip_prefix('-')?.parse::<Date>().ok()?.into()).ok()?;
        Some(Self { host: host.into(), day: start.as_millisecond().div_euclid(DAY_MS), path })
    }

    /// Those directly in a folder, oldest first. Links are not ours.
    pub(super) fn list(folder: &Path, host: &str) -> Vec<Self> {
        let entries = fs::read_dir(folder)
            .into_iter()
            .flatten()
            .flatten()
            .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_file()));
        let mut files: Vec<_> = entries
            .filter_map(|entry| Self::from_path(entry.path()))
            .filter(|file| file.host == plain(host))
            .collect();
        files.sort();
        files
    }

    /// One of the files that SQLite keeps beside it.
    pub(super) fn beside(&self, ending: &str) -> PathBuf {
        let mut path = self.path.clone().into_os_string();
        path.push(ending);
        path.into()
    }

    pub(super) fn bytes(&self) -> u64 {
        ["", "-wal", "-shm"]
            .iter()
            .filter_map(|ending| fs::metadata(self.beside(ending)).ok())
            .map(|status| status.len())
            .sum()
    }

    /// The schema's version, from the header alone, so that the file stays untouched. `None` if it is not simdtop's.
    /// Closing a file drops this process's locks on it, so never call it on one that is open.
    pub(super) fn version(&self) -> Option<u32> {
        let mut header = [0; 72];
        fs::File::open(&self.path).ok()?.read_exact(&mut header).ok()?;
        let word = |at: usize| header[at..].first_chunk().map(|bytes| u32::from_be_bytes(*bytes));
        word(60).filter(|_| word(68) == Some(APPLICATION_ID))
    }
}

/// The history files under some folders, by host and day.
pub struct Shelf {
    pub files: Vec<DayFile>,
    /// Folders that could not be read.
    pub problems: Vec<String>,
}

impl Shelf {
    pub fn find(roots: &[PathBuf], hosts: &[String]) -> Result<Self> {
        let (mut found, mut problems) = (BTreeMap::<_, DayFile>::new(), Vec::new());
        let mut pending = Vec::new();
        for root in roots {
            fs::metadata(root).with_context(|| format!("cannot read {}", root.display()))?;
            pending.push((root.clone(), 0));
        }
        while let Some((path, depth)) = pending.pop() {
            if path.is_dir() {
                match fs::read_dir(&path) {
                    Ok(entries) => pending.extend(
                        entries
                            .flatten()
                            .filter(|_| depth < MAX_DEPTH)
                            .map(|entry| (entry.path(), depth + 1)),
                    ),
                    Err(error) if depth == 0 => bail!(
                        "cannot read {}: {error}. History is readable by its owner and group only",
                        path.display()
                    ),
                    Err(error) => problems.push(format!("cannot read {}: {error}", path.display())),
                }
            } else if let Some(file) = DayFile::from_path(path).filter(|file| file.path.is_file()) {
                // Of two copies of one day, the larger is the later.
                let kept = found.entry((file.host.clone(), file.day)).or_insert_with(|| file.clone());
                if file.bytes() > kept.bytes() {
                    *kept = file;
                }
            }
        }
        let shown = || roots.iter().map(|root| root.display().to_string()).collect::<Vec<_>>().join(", ");
        ensure!(
            !found.is_empty(),
            "there is no history in {}: `simdtop record --dir DIR` writes it",
            shown()
        );
        let mut shelf = Self { files: found.into_values().collect(), problems };
        for host in hosts {
            ensure!(
                shelf.hosts().contains(&plain(host).as_str()),
                "there is no history of host {host}, only of {}",
                shelf.hosts().join(", ")
            );
        }
        shelf.files.retain(|file| hosts.is_empty() || hosts.iter().any(|host| plain(host) == file.host));
        Ok(shelf)
    }

    pub fn hosts(&self) -> Vec<&str> {
        self.files.chunk_by(|a, b| a.host == b.host).map(|files| files[0].host.as_str()).collect()
    }
}
