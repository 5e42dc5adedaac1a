//! Counts and times. They add up, so threads, processes, groups and periods all share this type.

use std::ops::AddAssign;

use crate::isa::{Width, Work};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Usage {
    /// The kernel's own account.
    pub cpu_ns: u64,
    pub samples: u64,
    /// The time that the samples of each width stand for.
    pub width_ns: [u64; Width::ALL.len()],
    /// The heavy part of that, for each of [`Width::WIDE`].
    pub heavy_ns: [u64; Width::WIDE.len()],
}

impl Usage {
    pub fn add_sample(&mut self, work: Work, weight_ns: u64) {
        self.samples += 1;
        self.width_ns[work.width as usize] += weight_ns;
        if let Some(index) = Width::WIDE.iter().position(|&wide| work.heavy && wide == work.width) {
            self.heavy_ns[index] += weight_ns;
        }
    }

    pub fn cpu_s(&self) -> f64 {
        self.cpu_ns as f64 / 1e9
    }

    pub fn sampled_ns(&self) -> u64 {
        self.width_ns.iter().sum()
    }

    pub fn wide_ns(&self) -> u64 {
        Width::WIDE.iter().map(|&width| self.width_ns[width as usize]).sum()
    }

    /// `part_ns` as a fraction of the sampled time. Without samples that is unknown, not zero.
    pub fn fraction(&self, part_ns: u64) -> Option<f64> {
        Some(self.sampled_ns()).filter(|&all| all > 0).map(|all| part_ns as f64 / all as f64)
    }

    pub fn share(&self, width: Width) -> Option<f64> {
        self.fraction(self.width_ns[width as usize])
    }

    pub fn wide_share(&self) -> Option<f64> {
        self.fraction(self.wide_ns())
    }

    /// The widest code seen.
    pub fn widest(&self) -> Option<Width> {
        Width::ALL[..=Width::Amx as usize].iter().copied().rfind(|&width| self.width_ns[width as usize] > 0)
    }

    /// Wide time, with each step up in width counted double. It puts the widest and busiest first.
    pub fn wideness(&self) -> u64 {
        Width::WIDE.iter().zip([1, 2, 4]).map(|(&width, factor)| self.width_ns[width as usize] * factor).sum()
    }
}

fn add_each(sums: &mut [u64], more: &[u64]) {
    sums.iter_mut().zip(more).for_each(|(sum, more)| *sum += more);
}

impl AddAssign<&Usage> for Usage {
    fn add_assign(&mut self, other: &Usage) {
        self.cpu_ns += other.cpu_ns;
        self.samples += other.samples;
        add_each(&mut self.width_ns, &other.width_ns);
        add_each(&mut self.heavy_ns, &other.heavy_ns);
    }
}

impl<'a> std::iter::Sum<&'a Usage> for Usage {
    fn sum<I: Iterator<Item = &'a Usage>>(parts: I) -> Self {
        let mut sum = Self::default();
        parts.for_each(|part| sum += part);
        sum
    }
}
