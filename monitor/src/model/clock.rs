//! The measured clock, and whether it is lower than that of scalar work.

use foldhash::HashMap;
use std::{collections::VecDeque, ops::AddAssign};

use crate::host::cpu::Domain;

/// With fewer readings, one that was disturbed cannot be told from the others.
const LEAST_READINGS: u64 = 3;
/// A comparison takes this many on each side.
const READINGS_TO_COMPARE: u64 = 20;
/// The method is good to 2%, so a smaller difference is never claimed.
const LEAST_SLOWDOWN: f64 = 0.03;
/// Clocks drift with heat and with other tenants, so a baseline ages.
const BASELINE_INTERVALS: u64 = 60;
const BASELINE_ENTRIES: usize = 256;
const LOAD_STEPS: f64 = 4.0;

/// Sums of clock readings in GHz, after outliers have been dealt with.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Clock {
    pub readings: u64,
    pub sum: f64,
    /// The readings' summed squared deviations.
    pub scatter: f32,
}

impl Clock {
    /// The interquartile mean: an interrupt or a busy sibling spoils some readings.
    pub fn of(sorted_khz: &[u32]) -> Self {
        let count = sorted_khz.len();
        let cut = (count + 1) / 4;
        let middle = &sorted_khz[cut..count - cut];
        let (Some(&low), Some(&high)) = (middle.first(), middle.last()) else { return Self::default() };
        let mean = middle.iter().map(|&khz| f64::from(khz)).sum::<f64>() / middle.len() as f64 / 1e6;
        // For normal noise the quartiles are 1.35 standard deviations apart.
        let deviation = f64::from(high - low) / 1e6 / 1.35;
        Self {
            readings: count as u64,
            sum: mean * count as f64,
            scatter: (deviation * deviation * count as f64) as f32,
        }
    }

    pub fn ghz(self) -> Option<f64> {
        (self.readings >= LEAST_READINGS).then(|| self.sum / self.readings as f64)
    }

    fn standard_error(self) -> f64 {
        f64::from(self.scatter).sqrt() / self.readings as f64
    }
}

impl AddAssign for Clock {
    fn add_assign(&mut self, other: Self) {
        self.readings = self.readings.saturating_add(other.readings);
        self.sum += other.sum;
        self.scatter += other.scatter;
    }
}

/// A clock beside that of scalar work.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Comparison {
    pub scalar_ghz: f64,
    /// The fraction by which it is lower, where that is beyond the noise.
    pub slowdown: Option<f64>,
}

/// Clocks compare only within one package and kind of core, at a similar load.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Conditions {
    domain: Domain,
    load_step: u32,
}

impl Conditions {
    /// `load` is the busy fraction of the domain's CPUs.
    pub fn new(domain: Domain, load: f64) -> Self {
        Self { domain, load_step: (load * LOAD_STEPS).round() as u32 }
    }
}

/// The recent clocks of CPUs that ran only narrow code.
#[derive(Default)]
pub struct Baselines {
    interval: u64,
    /// An entry for each CPU and interval, so their spread is the host's real noise.
    seen: HashMap<Conditions, VecDeque<(u64, f64)>>,
}

impl Baselines {
    pub fn next_interval(&mut self) {
        self.interval += 1;
        self.seen
            .values_mut()
            .for_each(|entries| entries.retain(|(at, _)| self.interval - at <= BASELINE_INTERVALS));
    }

    pub fn add(&mut self, conditions: Conditions, scalar: Clock) {
        if let Some(ghz) = scalar.ghz().filter(|_| scalar.readings >= READINGS_TO_COMPARE) {
            let entries = self.seen.entry(conditions).or_default();
            entries.push_back((self.interval, ghz));
            entries.drain(..entries.len().saturating_sub(BASELINE_ENTRIES));
        }
    }

    pub fn compare(&self, conditions: Conditions, clock: Clock) -> Option<Comparison> {
        let (ghz, entries) =
            (clock.ghz()?, self.seen.get(&conditions).filter(|entries| !entries.is_empty())?);
        let count = entries.len() as f64;
        let scalar_ghz = entries.iter().map(|(_, ghz)| ghz).sum::<f64>() / count;
        // One entry has no spread to judge by, and a few have an unreliable one.
        let spread =
            (entries.iter().map(|(_, ghz)| (ghz - scalar_ghz).powi(2)).sum::<f64>() / (count - 1.0)).sqrt();
        let noise = spread * (4.0 + 12.0 / count) + 4.0 * clock.standard_error();
        let gap = scalar_ghz - ghz;
        let is_real = entries.len() >= 3
            && clock.readings >= READINGS_TO_COMPARE
            && gap > noise.max(LEAST_SLOWDOWN * scalar_ghz);
        Some(Comparison { scalar_ghz, slowdown: is_real.then_some(gap / scalar_ghz) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn noisy(random: &mut fastrand::Rng, ghz: f64) -> Clock {
        let reading =
            |_| (ghz * 1e6 * if random.u8(..10) == 0 { 0.3 } else { 0.98 + 0.04 * random.f64() }) as u32;
        let mut readings: Vec<_> = (0..120).map(reading).collect();
        readings.sort_unstable();
        Clock::of(&readings)
    }

    #[test]
    fn disturbed_readings_do_not_move_the_mean() {
        assert!((noisy(&mut fastrand::Rng::with_seed(1), 3.0).ghz().unwrap() / 3.0 - 1.0).abs() < 0.01);
        assert_eq!(Clock::of(&[1_000_000, 3_000_000, 3_000_000]).ghz(), Some(3.0));
        assert_eq!(Clock::of(&[3_000_000; 2]).ghz(), None);
    }

    #[test]
    fn a_slowdown_is_claimed_only_beyond_the_noise() {
        let mut random = fastrand::Rng::with_seed(2);
        let (here, busier) = (Conditions::new((0, false, 0), 0.5), Conditions::new((0, false, 0), 1.0));
        for (drift, claimed) in [(0.01, true), (0.3, false)] {
            let mut baselines = Baselines::default();
            for _ in 0..30 {
                let ghz = 3.0 + drift * (random.f64() - 0.5) * 2.0;
                baselines.add(here, noisy(&mut random, ghz));
            }
            assert_eq!(
                baselines.compare(here, noisy(&mut random, 2.67)).unwrap().slowdown.is_some(),
                claimed
            );
            assert_eq!(baselines.compare(here, noisy(&mut random, 2.95)).unwrap().slowdown, None);
            assert_eq!(baselines.compare(busier, noisy(&mut random, 2.0)), None);
        }
    }
}
