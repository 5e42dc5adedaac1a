//! Prints on a thread of its own, so that a stopped reader cannot stall recording.

use std::{
    io::{self, Write},
    sync::{
        Arc, LazyLock,
        atomic::{AtomicU64, Ordering::Relaxed},
        mpsc,
    },
    time::{Duration, Instant},
};

use crate::output::warning;

const WAITING_LOG_LINES: usize = 1024;
const LAST_CHANCE: Duration = Duration::from_secs(2);

/// stderr, where the journal picks it up.
pub static LOG: LazyLock<Shipper> = LazyLock::new(|| Shipper::start(WAITING_LOG_LINES, io::stderr()));

pub fn log(message: impl std::fmt::Display) {
    LOG.send(warning(message).into());
}

pub struct Shipper {
    lines: mpsc::SyncSender<Vec<u8>>,
    waiting: Arc<AtomicU64>,
    dropped: AtomicU64,
}

impl Shipper {
    /// Once `room` lines wait, further ones are dropped. So are all, if the thread cannot start or write.
    pub fn start(room: usize, mut out: impl Write + Send + 'static) -> Self {
        let ((lines, queue), waiting) = (mpsc::sync_channel::<Vec<u8>>(room), Arc::new(AtomicU64::new(0)));
        let unwritten = waiting.clone();
        let print = move || {
            let written = queue
                .into_iter()
                .try_for_each(|line| out.write_all(&line).map(|()| _ = unwritten.fetch_sub(1, Relaxed)));
            unwritten.store(0, Relaxed);
            if let Err(error) = written {
                log(format_args!("cannot print, so only history is kept from now on: {error}"));
            }
        };
        drop(std::thread::Builder::new().name("simdtop-ship".into()).spawn(print));
        Self { lines, waiting, dropped: AtomicU64::new(0) }
    }

    pub fn send(&self, line: Vec<u8>) {
        self.waiting.fetch_add(1, Relaxed);
        if self.lines.try_send(line).is_err() {
            self.waiting.fetch_sub(1, Relaxed);
            self.dropped.fetch_add(1, Relaxed);
        }
    }

    pub fn dropped(&self) -> u64 {
        self.dropped.load(Relaxed)
    }

    /// Gives the reader a little time to take what waits.
    pub fn flush(&self) {
        let start = Instant::now();
        while self.waiting.load(Relaxed) > 0 && start.elapsed() < LAST_CHANCE {
            std::thread::sleep(Duration::from_millis(2));
        }
    }
}
