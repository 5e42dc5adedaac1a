//! A signal costs a traced thread several stops. One that comes faster than that, as from a fast timer,
//! would leave it no time to run. So such a signal is blocked between deliveries, and its repeats merge.
//!
//! The thread then stops at each system call and gets its own mask back, so it never sees ours.

use foldhash::HashMap;
use std::time::{Duration, Instant};

use crate::process::tracee::SignalInfo;

/// So many from one source, with no time to run between them, are a flood and not a queue.
const REPEATS: u32 = 4;
/// From one delivery to the next, in stops. A delivery takes about a third of them.
const SLICE_STOPS: u32 = 20;
const SHORTEST_SLICE: Duration = Duration::from_millis(1);
const LONGEST_SLICE: Duration = Duration::from_millis(50);
/// A fault while its signal is blocked takes the handler away, and the last two act when they are sent.
const NEVER_BLOCKED: [i32; 8] = [
    libc::SIGSEGV,
    libc::SIGBUS,
    libc::SIGILL,
    libc::SIGFPE,
    libc::SIGTRAP,
    libc::SIGSYS,
    libc::SIGSTOP,
    libc::SIGCONT,
];

/// The signals to block, as a mask, and until when.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mute {
    pub signals: u64,
    pub until: Instant,
}

/// Of one thread.
pub struct Flood {
    resumed: Instant,
    delivered: Instant,
    /// What it took to resume the thread and hear from it again, when it ran no instruction.
    stop_cost: Duration,
    /// By signal, and timer or sender, since the thread last had time to run.
    repeats: HashMap<(i32, u32), u32>,
}

/// Whether it comes at a pace of its own. A process may count on taking those that it sends itself, or has queued.
fn is_unbidden(info: &SignalInfo, pid: u32) -> bool {
    let merges = info.number < 32 && info.source() != pid;
    !NEVER_BLOCKED.contains(&info.number)
        && (info.code == libc::SI_TIMER
            || merges && matches!(info.code, libc::SI_KERNEL | libc::SI_USER | libc::SI_TKILL))
}

impl Flood {
    pub fn new(now: Instant) -> Self {
        Self { resumed: now, delivered: now, stop_cost: Duration::ZERO, repeats: HashMap::default() }
    }

    pub fn on_resume(&mut self, now: Instant) {
        self.resumed = now;
    }

    /// At the stop that follows a delivery at once.
    pub fn on_delivered(&mut self, now: Instant) {
        (self.stop_cost, self.delivered) = (now - self.resumed, now);
    }

    /// Gives a mute if this signal must wait.
    pub fn on_signal(&mut self, info: &SignalInfo, pid: u32, now: Instant) -> Option<Mute> {
        if now - self.resumed > 2 * self.stop_cost {
            self.repeats.clear();
        }
        let repeats = is_unbidden(info, pid).then(|| self.repeats.entry((info.number, info.source())))?;
        let floods = *repeats.and_modify(|count| *count = count.saturating_add(1)).or_default() >= REPEATS;
        let until = self.delivered + (SLICE_STOPS * self.stop_cost).clamp(SHORTEST_SLICE, LONGEST_SLICE);
        let flooding = self.repeats.iter().filter(|(_, count)| **count >= REPEATS);
        (floods && now < until).then(|| Mute {
            signals: flooding.fold(0, |mask, ((number, _), _)| mask | 1 << (number - 1)),
            until,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PID: u32 = 7;
    const STOP: Duration = Duration::from_micros(50);

    /// The masks of the mutes, where the thread runs for `gap` before each signal.
    fn mutes(gap: Duration, signals: impl Iterator<Item = (i32, i32, u32)>) -> Vec<u64> {
        let mut now = Instant::now();
        let mut flood = Flood::new(now);
        let take = |(number, code, source): (i32, i32, u32)| {
            let mut info = SignalInfo::default();
            (info.number, info.code, info.address) = (number, code, source.into());
            flood.on_resume(now);
            now += gap + STOP;
            let mute = flood.on_signal(&info, PID, now);
            flood.on_resume(now);
            now = mute.map_or(now + STOP, |mute| mute.until);
            mute.is_none().then(|| flood.on_delivered(now));
            mute.map(|mute| mute.signals)
        };
        signals.filter_map(take).collect()
    }

    #[test]
    fn a_flood_gets_one_delivery_a_slice() {
        let tick = (libc::SIGALRM, libc::SI_KERNEL, 0);
        assert_eq!(mutes(Duration::ZERO, std::iter::repeat_n(tick, 24)), [1 << 13; 10]);
        let both = mutes(Duration::ZERO, [tick, (34, libc::SI_TIMER, 1)].into_iter().cycle().take(24));
        assert_eq!(both.last(), Some(&(1 << 13 | 1 << 33)));
        assert_eq!(mutes(3 * STOP, std::iter::repeat_n(tick, 24)), [0; 0]);
    }

    #[test]
    fn queues_faults_and_own_signals_never_wait() {
        assert_eq!(mutes(Duration::ZERO, (0..24).map(|timer| (34, libc::SI_TIMER, timer))), [0; 0]);
        for signal in [
            (34, libc::SI_USER, 9),
            (libc::SIGUSR1, libc::SI_TKILL, PID),
            (libc::SIGTRAP, libc::SI_KERNEL, 0),
        ] {
            assert_eq!(mutes(Duration::ZERO, std::iter::repeat_n(signal, 24)), [0; 0]);
        }
    }
}
