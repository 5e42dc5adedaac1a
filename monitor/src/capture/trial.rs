//! Tries the PMU on this thread. Opening an event is no proof: a hypervisor may never count it, and
//! one that does not fit fails only when it is read.
//!
//! Events that follow a thread give way to those of whole CPUs, so a trial takes no counter from another tool.

use perf_event::{Counter, events::Software};
use std::{
    io,
    time::{Duration, Instant},
};

use super::event::Event;
use crate::host::{known_code::KnownCode, pmu::CorePmu};

const MOST_COUNTERS: usize = 16;
const EXACT_IP: u16 = 1 << 14;

fn count(event: Event) -> io::Result<Counter> {
    event.builder().pinned(true).enabled(true).build()
}

/// The general counters that no other tool has pinned.
pub fn free_counters(pmu: &CorePmu) -> u32 {
    let fits = |_| count(Event::branches(pmu)).and_then(|mut counter| counter.read().map(|_| counter)).ok();
    (0..MOST_COUNTERS).map_while(fits).collect::<Vec<_>>().len() as u32
}

pub fn precise_samples(pmu: &CorePmu) -> Result<(), String> {
    let fires = || {
        let mut event = Event::cycles(pmu).precise_sampler(100_000).build()?.sampled(4096)?;
        event.enable()?;
        (0..10).for_each(|_| KnownCode::Scalar.burst());
        event.disable()?;
        let mut kinds = std::iter::from_fn(|| event.next_record().map(|record| record.misc()));
        io::Result::Ok(kinds.any(|kind| kind & EXACT_IP != 0))
    };
    match fires() {
        Ok(true) => Ok(()),
        Ok(false) => Err("the PMU accepts precise events but gives no exact samples".into()),
        Err(error) => Err(format!("the PMU refuses precise events ({error})")),
    }
}

/// What each counts in a burst of 256-bit arithmetic, with all of them open at once. `None` is one that did not fit.
pub fn counts(events: impl Iterator<Item = Event>) -> Vec<Option<u64>> {
    let counters: Vec<_> = events.map(count).collect();
    KnownCode::Heavy256.burst();
    counters.into_iter().map(|counter| counter.and_then(|mut counter| counter.read()).ok()).collect()
}

/// Beyond that of a software event.
pub fn read_cost(event: Event) -> io::Result<Duration> {
    let fastest = |mut counter: Counter| {
        (0..16).try_fold(Duration::MAX, |best, _| {
            let start = Instant::now();
            counter.read().map(|_| best.min(start.elapsed()))
        })
    };
    let software = perf_event::Builder::new(Software::PAGE_FAULTS).enabled(true).build()?;
    Ok(fastest(count(event)?)?.saturating_sub(fastest(software)?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_event_that_counts_is_told_from_one_that_does_not_and_one_that_is_refused() {
        if crate::host::access::check().is_err() {
            return println!("skipped: it needs CAP_PERFMON");
        }
        let found =
            counts([Event::CPU_CLOCK, Event::NOTHING, Event { pmu: u32::MAX >> 1, config: 0 }].into_iter());
        assert!(found[0] > Some(0) && found[1..] == [Some(0), None], "{found:?}");
        assert!(read_cost(Event::CPU_CLOCK).is_ok());
    }
}
