//! Gives names to the addresses and users in what the model made.

use foldhash::HashMap;
use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use super::worker::{Watch, Worker, lock};
use crate::{
    image::{Change, MappingEvent, Moment, Places},
    model::Snapshot,
    process::Users,
};

/// An interval goes out without names rather than later than this. They are ready for the next.
const PATIENCE: Duration = Duration::from_millis(400);
const MAX_WAITING_EVENTS: usize = 200_000;

/// Mapping events on their way to the naming thread.
#[derive(Clone, Default)]
pub struct Mailbox(Arc<Mutex<Vec<MappingEvent>>>);

impl Mailbox {
    /// Gives the number of events that had to be dropped.
    pub fn post(&self, event: MappingEvent) -> u64 {
        let mut events = lock(&self.0);
        let mut dropped = 0;
        if events.len() >= MAX_WAITING_EVENTS {
            dropped = events.len() as u64;
            *events = vec![MappingEvent { change: Change::Lost, ..event }];
        }
        events.push(event);
        dropped
    }

    fn deliver(&self, places: &mut Places) {
        let events = std::mem::take(&mut *lock(&self.0));
        events.into_iter().for_each(|event| places.apply(event));
    }
}

pub struct Namer {
    mailbox: Mailbox,
    worker: Worker<(Places, Users)>,
}

impl Namer {
    pub fn new(mailbox: Mailbox) -> Self {
        Self { mailbox, worker: Worker::new() }
    }

    /// Reads what these addresses need, while their processes live.
    pub async fn prepare(&mut self, moments: Vec<Moment>) {
        let mailbox = self.mailbox.clone();
        let job = move |(places, _): &mut (Places, Users), watch: &Watch| {
            mailbox.deliver(places);
            places.find(&moments, &|subject| watch.may_read(subject));
        };
        self.worker.run(PATIENCE, job).await;
    }

    pub async fn snapshot(&mut self, snapshot: &mut Snapshot) {
        let (moments, mailbox) = (snapshot.wide_moments(), self.mailbox.clone());
        let mut users: HashMap<_, _> = snapshot.processes.iter().map(|process| (process.uid, None)).collect();
        let names = self.worker.run(PATIENCE, move |(places, known_users), watch| {
            mailbox.deliver(places);
            let found = places.find(&moments, &|subject| watch.may_read(subject));
            places.end_interval();
            if watch.may_read("the user database") {
                users.iter_mut().for_each(|(&uid, name)| *name = known_users.name(uid));
            }
            (found, users)
        });
        let (places, users) = names.await.unwrap_or_default();
        snapshot.name_hot(places);
        for process in &mut snapshot.processes {
            process.user = users.get(&process.uid).cloned().flatten();
        }
    }
}
