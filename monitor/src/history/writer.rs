//! Writes history: one transaction for each interval, on the disk before the next begins.

use anyhow::{Context, Result, bail};
use rusqlite::{Connection, ErrorCode, OpenFlags, OptionalExtension, ToSql, params, params_from_iter};
use rustix::fs::{FlockOperation, OFlags, flock};
use std::{
    fmt,
    fs::{self, File},
    os::unix::fs::{DirBuilderExt, OpenOptionsExt},
    path::{Path, PathBuf},
    sync::LazyLock,
    time::Duration,
};

use super::{
    columns::{COMMON, Counts, milliseconds},
    files::{APPLICATION_ID, DAY_MS, DayFile, VERSION},
    record::{Entry, Record},
};
use crate::{
    model::Hot,
    process::{container_of, unit_of},
};

pub(super) const HOUR_MS: i64 = 3_600_000;

/// A file that this version must leave alone.
#[derive(Debug)]
pub struct Refusal(pub PathBuf, pub u32);

impl fmt::Display for Refusal {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(
            out,
            "{} is from a newer simdtop (history version {}, and this reads {VERSION}): upgrade simdtop",
            self.0.display(),
            self.1
        )
    }
}

impl std::error::Error for Refusal {}

fn insert(
    table: &str,
    keys: &[&str],
    counts: impl Iterator<Item = &'static str> + Clone,
    sums: bool,
) -> String {
    let names: Vec<_> = keys.iter().copied().chain(counts.clone().map(|name| name as &str)).collect();
    let add: Vec<_> = counts
        .map(|name| format!("{name} = coalesce({name} + excluded.{name}, {name}, excluded.{name})"))
        .collect();
    let on_conflict =
        if sums { format!(" ON CONFLICT DO UPDATE SET {}", add.join(", ")) } else { String::new() };
    format!(
        "INSERT INTO {table} ({}) VALUES ({}){on_conflict}",
        names.join(", "),
        vec!["?"; names.len()].join(", ")
    )
}

// A program that calls exec on itself has two rows in one interval, so these sum too.
static USAGE: LazyLock<String> =
    LazyLock::new(|| insert("usage", &["interval", "process", "site"], Counts::names().take(COMMON), true));
static RARE: LazyLock<String> = LazyLock::new(|| {
    insert("rare_usage", &["interval", "process", "inherited_from"], Counts::names().skip(COMMON), true)
});
static HOURLY: LazyLock<String> =
    LazyLock::new(|| insert("hourly", &["hour", "program"], Counts::names(), true));
static HOURLY_HOT: LazyLock<String> = LazyLock::new(|| {
    insert("hourly_hot", &["hour", "program", "site"], ["wide_ms", "samples"].into_iter(), true)
});

/// A table that gives each different row an ID.
struct Names {
    find: String,
    add: String,
}

impl Names {
    fn new(table: &str, columns: &[&str]) -> Self {
        let same: Vec<_> = columns.iter().map(|column| format!("{column} IS ?")).collect();
        Self {
            find: format!("SELECT id FROM {table} WHERE {}", same.join(" AND ")),
            add: insert(table, columns, [].into_iter(), false),
        }
    }

    fn id(&self, database: &Connection, values: &[&dyn ToSql]) -> rusqlite::Result<i64> {
        let known = database.prepare_cached(&self.find)?.query_row(values, |row| row.get(0)).optional()?;
        known.map_or_else(|| database.prepare_cached(&self.add)?.insert(values), Ok)
    }
}

static RUNS: LazyLock<Names> = LazyLock::new(|| {
    Names::new("runs", &["boot_id", "version", "cpu_model", "widest", "downclocking", "sampler", "rate_hz"])
});
static PROGRAMS: LazyLock<Names> = LazyLock::new(|| {
    Names::new("programs", &["program", "uid", "user", "cgroup", "unit", "container", "kernel_thread"])
});
static PROCESSES: LazyLock<Names> =
    LazyLock::new(|| Names::new("processes", &["program", "pid", "start_ns"]));
static SITES: LazyLock<Names> =
    LazyLock::new(|| Names::new("sites", &["object", "function", "width", "address", "mnemonic"]));

pub struct Writer {
    pub(super) folder: PathBuf,
    pub(super) host: String,
    boot_id: String,
    pub(super) open: Option<(DayFile, Connection)>,
    _lock: File,
}

/// For its owner and group only. SQLite gives its other files the same mode.
fn create(path: &Path, mode: u32) -> std::io::Result<File> {
    File::options()
        .write(true)
        .create(true)
        .truncate(false)
        .mode(mode)
        .custom_flags(OFlags::NOFOLLOW.bits() as i32)
        .open(path)
}

fn connect(file: &DayFile) -> Result<Connection> {
    if let Some(version) = file.version().filter(|&version| version > VERSION) {
        bail!(Refusal(file.path.clone(), version));
    }
    create(&file.path, 0o640)?;
    let database = Connection::open_with_flags(
        &file.path,
        OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX,
    )?;
    database.busy_timeout(Duration::from_secs(1))?;
    Ok(database)
}

/// Folds the log into the file, which can then be copied alone and read anywhere.
pub(super) fn seal(file: &DayFile) -> Result<()> {
    Ok(connect(file)?.execute_batch("PRAGMA busy_timeout = 0; PRAGMA journal_mode = DELETE")?)
}

/// Pages that were filled a row at a time are partly empty. The file is replaced only by a whole, synced copy.
fn compact(file: &DayFile) -> Result<()> {
    anyhow::ensure!(file.path.exists() && !file.beside("-wal").exists(), "it is in use");
    let copy = file.path.with_file_name("simdtop.compacting");
    let _ = fs::remove_file(&copy);
    let replace = || {
        let handle = create(&copy, 0o640)?;
        connect(file)?.execute_batch(&format!(
            "PRAGMA cache_size = -256; VACUUM INTO '{}'",
            std::path::absolute(&copy)?.to_str().context("its path is not text")?.replace('\'', "''")
        ))?;
        handle.sync_all()?;
        Ok(fs::rename(&copy, &file.path)?)
    };
    replace().inspect_err(|_| _ = fs::remove_file(&copy))
}

impl Writer {
    /// Takes the folder for this process alone.
    pub fn new(folder: &Path, host: &str) -> Result<Self> {
        let shown = folder.display();
        fs::DirBuilder::new()
            .recursive(true)
            .mode(0o750)
            .create(folder)
            .with_context(|| format!("cannot create {shown}"))?;
        let lock = create(&folder.join("simdtop.lock"), 0o600)
            .with_context(|| format!("cannot write in {shown}"))?;
        flock(&lock, FlockOperation::NonBlockingLockExclusive).ok().with_context(|| {
            format!("another recorder is writing to {shown}: stop it, or give another --dir")
        })?;
        let boot_id = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default().trim().into();
        Ok(Self { folder: folder.into(), host: host.into(), boot_id, open: None, _lock: lock })
    }

    /// Opens the file for a time. A damaged one is set aside, and its new name given.
    pub fn prepare(&mut self, time_ms: i64) -> Result<Option<PathBuf>> {
        let file = DayFile::new(&self.folder, &self.host, time_ms.div_euclid(DAY_MS));
        // Someone may have deleted it, and what is written to a deleted file is lost.
        if self.open.as_ref().is_some_and(|(open, _)| *open == file && file.path.exists()) {
            return Ok(None);
        }
        let finished = self.open.as_ref().map(|(open, _)| open.clone()).filter(|open| open.day < file.day);
        self.close();
        // Where this fails, such as on a full disk, the file only stays larger.
        finished.iter().for_each(|finished| drop(compact(finished)));
        let is_damage = |error: &anyhow::Error| {
            error.downcast_ref::<rusqlite::Error>().is_some_and(|error| {
                matches!(
                    error.sqlite_error_code(),
                    Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase)
                )
            })
        };
        let (database, aside) = match self.open_day(&file) {
            Err(error) if is_damage(&error) => {
                let aside = format!(".damaged-{time_ms}");
                ["-wal", "-shm"].iter().for_each(|ending| {
                    drop(fs::rename(file.beside(ending), file.beside(&(aside.clone() + ending))))
                });
                fs::rename(&file.path, file.beside(&aside))?;
                (self.open_day(&file), Some(file.beside(&aside)))
            }
            result => (result, None),
        };
        self.open =
            Some((file.clone(), database.with_context(|| format!("cannot open {}", file.path.display()))?));
        Ok(aside)
    }

    fn open_day(&self, file: &DayFile) -> Result<Connection> {
        let mut database = connect(file)?;
        database.execute_batch("PRAGMA synchronous = FULL; PRAGMA cache_size = -512; PRAGMA wal_autocheckpoint = 256; PRAGMA journal_size_limit = 2097152")?;
        let transaction = database.transaction()?;
        if transaction.query_row("SELECT count(*) = 0 FROM sqlite_schema", [], |row| row.get(0))? {
            transaction.execute_batch(include_str!("schema.sql"))?;
            transaction.execute_batch(&format!(
                "PRAGMA application_id = {APPLICATION_ID}; PRAGMA user_version = {VERSION}"
            ))?;
            transaction.execute("INSERT INTO host VALUES (?)", [&self.host])?;
        }
        transaction.commit()?;
        let is_sound = "SELECT application_id = ? AND quick_check = 'ok' FROM pragma_application_id, pragma_quick_check(1)";
        if !database.query_row(is_sound, [APPLICATION_ID], |row| row.get(0))? {
            bail!(rusqlite::Error::SqliteFailure(
                rusqlite::ffi::Error::new(rusqlite::ffi::SQLITE_CORRUPT),
                None
            ));
        }
        // With a write-ahead log, a slow reader never holds us up.
        database.execute_batch("PRAGMA journal_mode = WAL")?;
        Ok(database)
    }

    /// Call [`prepare`](Self::prepare) first. After an error nothing of the record is stored.
    pub fn write(&mut self, record: &Record) -> Result<()> {
        let (file, database) = self.open.as_mut().context("no history file is open")?;
        let result = write(database, &self.boot_id, record)
            .with_context(|| format!("cannot write {}", file.path.display()));
        // The next try checks the file afresh.
        result.inspect_err(|_| self.open = None)
    }

    pub fn close(&mut self) {
        if let Some((file, database)) = self.open.take() {
            drop(database);
            // It fails while a reader has the file, and retention tries again.
            drop(file.path.exists().then(|| seal(&file)));
        }
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        self.close();
    }
}

fn write(database: &mut Connection, boot_id: &str, record: &Record) -> rusqlite::Result<()> {
    let transaction = database.transaction()?;
    let (database, machine) = (&*transaction, &record.machine);
    let (version, downclocking) = (env!("CARGO_PKG_VERSION"), machine.downclocking.name());
    let run = RUNS.id(
        database,
        params![
            boot_id,
            version,
            machine.cpu_model,
            machine.widest.name(),
            downclocking,
            machine.sampler,
            machine.rate_hz
        ],
    )?;
    let interval =
        database.prepare_cached("INSERT INTO intervals VALUES (NULL, ?, ?, ?, ?, ?, ?)")?.insert(params![
            run,
            record.time_ms,
            record.length_ms,
            record.cpus,
            record.lost as i64,
            record.throttled as i64
        ])?;
    for entry in &record.entries {
        write_entry(database, interval, record.time_ms.div_euclid(HOUR_MS) * HOUR_MS / 1000, entry)?;
    }
    for finding in &record.findings {
        let values =
            params![record.time_ms, finding.kind, finding.program, finding.width.name(), finding.text];
        database.prepare_cached("INSERT INTO findings VALUES (?, ?, ?, ?, ?)")?.execute(values)?;
    }
    transaction.commit()
}

fn write_entry(database: &Connection, interval: i64, hour: i64, entry: &Entry) -> rusqlite::Result<()> {
    let add = |sql: &str, keys: &[Option<i64>], counts: &[Option<i64>]| {
        database.prepare_cached(sql)?.execute(params_from_iter(keys.iter().chain(counts)))
    };
    let (who, cgroup) = (&entry.program, entry.program.cgroup.as_deref());
    let program = params![
        who.name,
        who.uid,
        who.user,
        cgroup,
        cgroup.and_then(unit_of),
        cgroup.and_then(container_of),
        who.is_kernel_thread
    ];
    let program = PROGRAMS.id(database, program)?;
    let process = PROCESSES.id(
        database,
        params![
            program,
            entry.process.map(|(pid, _)| pid),
            entry.process.map(|(_, start_ns)| start_ns as i64)
        ],
    )?;
    let mut hottest = None;
    for Hot { object, function, width, weight_ns, instructions } in &entry.hot {
        let named = instructions
            .iter()
            .map(|at| (Some(format!("{:x}", at.address)), Some(&*at.mnemonic), at.weight_ns));
        let rest = weight_ns.saturating_sub(instructions.iter().map(|at| at.weight_ns).sum());
        for (address, mnemonic, weight_ns) in named.chain((rest > 0).then_some((None, None, rest))) {
            let site = SITES.id(database, params![object, function, width.name(), address, mnemonic])?;
            hottest.get_or_insert(site);
            let samples = (weight_ns as f64 / entry.ns_per_sample.max(1) as f64).round() as i64;
            add(
                &HOURLY_HOT,
                &[hour, program, site].map(Some),
                &[milliseconds(weight_ns) as i64, samples].map(Some),
            )?;
        }
    }
    let (common, rare) = entry.counts.0.split_at(COMMON);
    add(&USAGE, &[Some(interval), Some(process), hottest], common)?;
    if entry.counts.has_rare() {
        add(&RARE, &[Some(interval), Some(process), entry.inherited_from.map(Into::into)], rare)?;
    }
    add(&HOURLY, &[hour, program].map(Some), &entry.counts.0).map(drop)
}
