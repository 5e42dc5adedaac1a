//! The recorder: runs unattended, and keeps going whatever happens to its disk, its log or its clients.

mod findings;
mod http;
mod metrics;
mod store;

use crate::output::warn;
use anyhow::Result;
use sd_notify::NotifyState;
use std::{
    io::{self, Write},
    net::TcpListener,
    sync::{Arc, mpsc},
    time::Duration,
};
use tokio::time::{Instant, sleep};

use crate::{
    history::Record,
    model::Snapshot,
    output::{self, View},
    pipeline::Pipeline,
};
pub use findings::Novelty;
pub use metrics::Metrics;
pub use store::Store;

/// Lines that wait for a slow log shipper before further ones are dropped.
const WAITING_LINES: usize = 16;

/// To stderr, where the journal picks it up.
/// Prints JSON lines on a thread of its own, so that a stopped reader cannot stall recording.
struct Shipper {
    lines: mpsc::SyncSender<Vec<u8>>,
    done: mpsc::Receiver<()>,
}

impl Shipper {
    fn start() -> io::Result<Self> {
        let ((lines, waiting), (running, done)) =
            (mpsc::sync_channel::<Vec<u8>>(WAITING_LINES), mpsc::channel());
        let print = move || {
            if let Err(error) = waiting.iter().try_for_each(|line| io::stdout().write_all(&line)) {
                warn(format_args!("cannot write to stdout, so only history is kept from now on: {error}"));
            }
            drop(running);
        };
        std::thread::Builder::new().name("simdtop-ship".into()).spawn(print)?;
        Ok(Self { lines, done })
    }

    /// False if the line was dropped.
    fn send(&self, snapshot: &Snapshot) -> bool {
        let mut line = Vec::new();
        output::json::write(&mut line, snapshot, View::default()).is_ok() && self.lines.try_send(line).is_ok()
    }

    fn finish(self) {
        drop(self.lines);
        let _ = self.done.recv_timeout(Duration::from_secs(2));
    }
}

pub struct Recorder {
    pub store: Store,
    pub listener: Option<TcpListener>,
    pub json: bool,
    pub interval: Duration,
}

impl Recorder {
    pub async fn run(mut self, mut pipeline: Pipeline) -> Result<()> {
        let mut novelty = Novelty::new(self.store.earlier_findings());
        let mut metrics = None;
        if let Some(listener) = self.listener.take() {
            warn(format_args!("serving metrics at http://{}/metrics", listener.local_addr()?));
            http::serve(listener, metrics.insert(Metrics::new()?).registry())?;
        }
        let shipper = self.json.then(Shipper::start).transpose()?;
        let notify = |state| drop(sd_notify::notify(&[state]));
        notify(NotifyState::Ready);
        let (watchdog, mut last_snapshot) = (sd_notify::watchdog_enabled(), Instant::now());
        loop {
            let snapshot: Option<Arc<Snapshot>> = tokio::select! {
                snapshot = pipeline.next() => match snapshot? {
                    None => break,
                    snapshot => snapshot,
                },
                () = sleep(watchdog.unwrap_or_default() / 3), if watchdog.is_some() => None,
            };
            if let Some(snapshot) = snapshot {
                last_snapshot = Instant::now();
                let findings = novelty.find(&snapshot);
                findings.iter().for_each(|finding| warn(&finding.text));
                self.store.save(Record::new(&snapshot, findings));
                let is_dropped = shipper.as_ref().is_some_and(|shipper| !shipper.send(&snapshot));
                if let Some(metrics) = &mut metrics {
                    metrics.add(&snapshot, &self.store, is_dropped);
                }
            }
            // Alive means that snapshots still come.
            if watchdog.is_some() && last_snapshot.elapsed() < self.interval * 3 {
                notify(NotifyState::Watchdog);
            }
        }
        notify(NotifyState::Stopping);
        shipper.into_iter().for_each(Shipper::finish);
        self.store.finish()
    }
}
