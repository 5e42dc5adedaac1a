//! One process in depth: its functions and their instructions.

use foldhash::HashMap;
use simdtop_ebpf::Sample;
use std::cmp::Reverse;

use super::{
    classifier::Classifier,
    monitor::width_without_code,
    shapes::{Shapes, window},
    usage::Usage,
};
use crate::{
    image::{Moment, Place},
    isa::{Instruction, Shape},
};

const MAX_SPOTS: usize = 200_000;

/// The samples blamed on one instruction.
#[derive(Clone)]
struct Spot {
    moment: Moment,
    instruction: Instruction,
    usage: Usage,
}

/// A profile that has no names yet.
#[derive(Clone, Default)]
pub struct Spots {
    spots: Vec<Spot>,
    usage: Usage,
}

#[derive(Default)]
pub(super) struct Profiler {
    classifier: Classifier<(Option<usize>, u64)>,
    index: HashMap<(u64, u64), usize>,
    found: Spots,
}

impl Profiler {
    pub fn sample(&mut self, sample: &Sample, shapes: &mut Shapes) {
        let Some(window) = window(sample) else {
            return self.found.usage.add_sample(width_without_code(sample).into(), sample.weight_ns);
        };
        let key = (sample.ip, shapes.key(&window));
        let spot = self.index.get(&key).copied().or_else(|| {
            let instruction = window.culprit(sample.ip).filter(|_| self.index.len() < MAX_SPOTS)?;
            let moment =
                Moment { pid: sample.task.pid, time_ns: sample.task.time_ns, address: instruction.ip() };
            self.index.insert(key, self.found.spots.len());
            self.found.spots.push(Spot { moment, instruction, usage: Usage::default() });
            Some(self.found.spots.len() - 1)
        });
        let shape: std::rc::Rc<Shape> = shapes.get(&window);
        if self.classifier.push(sample.ip, shape, (spot, sample.weight_ns)) {
            self.settle();
        }
    }

    fn settle(&mut self) {
        self.classifier.settle(2048, |_, (spot, weight_ns), work| {
            self.found.usage.add_sample(work, weight_ns);
            if let Some(spot) = spot {
                self.found.spots[spot].usage.add_sample(work, weight_ns);
            }
        });
    }

    pub fn spots(&mut self) -> Spots {
        self.settle();
        self.found.clone()
    }
}

#[derive(Clone, Debug, Default)]
pub struct Profile {
    pub usage: Usage,
    /// Hottest first.
    pub functions: Vec<ProfiledFunction>,
}

#[derive(Clone, Debug)]
pub struct ProfiledFunction {
    pub place: Place,
    pub usage: Usage,
    /// With their addresses in the file, hottest first.
    pub instructions: Vec<(u64, Instruction, Usage)>,
}

impl Spots {
    pub fn moments(&self) -> Vec<Moment> {
        self.spots.iter().map(|spot| spot.moment).collect()
    }

    pub fn name(self, places: Vec<Place>) -> Profile {
        let mut by_function = HashMap::default();
        for (Spot { instruction, usage, .. }, place) in self.spots.into_iter().zip(places) {
            let address = place.address;
            let key = (place.object.clone(), place.function.clone());
            let new = || ProfiledFunction { place, usage: Usage::default(), instructions: Vec::new() };
            let function = by_function.entry(key).or_insert_with(new);
            function.usage += &usage;
            function.instructions.push((address, instruction, usage));
        }
        let mut functions: Vec<_> = by_function.into_values().collect();
        for function in &mut functions {
            function.instructions.sort_by_key(|(address, _, usage)| (Reverse(usage.sampled_ns()), *address));
        }
        functions.sort_by_key(|function| (Reverse(function.usage.sampled_ns()), function.place.address));
        Profile { usage: self.usage, functions }
    }
}
