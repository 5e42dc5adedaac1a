//! Which instructions to report, and in which libraries.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::{
    image::{Backing, Libraries},
    isa::{Class, Instruction},
};

#[derive(Clone)]
pub enum Kind {
    Class(Class),
    DirtyUpper,
}

impl Kind {
    pub fn name(&self) -> &str {
        if let Self::Class(class) = self { class.name() } else { "dirty-upper" }
    }

    /// Only code that needs more than x86-64 can hold it.
    pub fn needs_a_feature(&self) -> bool {
        if let Self::Class(class) = self { class.needs_a_feature() } else { true }
    }

    /// The CPU of `beyond:CPU`.
    pub fn cpu(&self) -> Option<&crate::isa::Cpu> {
        if let Self::Class(class) = self { class.cpu() } else { None }
    }

    pub fn holds(&self, instruction: &Instruction) -> bool {
        matches!(self, Self::Class(class) if class.holds(instruction))
    }
}

pub struct Wanted {
    pub kind: Kind,
    only: Vec<Libraries>,
    exclude: Vec<Libraries>,
    has_covered: AtomicBool,
}

impl Wanted {
    pub fn new(kind: Kind, only: Vec<Libraries>, exclude: Vec<Libraries>) -> Self {
        Self { kind, has_covered: only.is_empty().into(), only, exclude }
    }

    /// False until `--only` has matched a library.
    pub fn has_covered(&self) -> bool {
        self.has_covered.load(Relaxed)
    }

    /// Notes code that a process has, so that a misspelt `--only` can be told from a clean run.
    pub fn meet(&self, backing: &Backing) {
        if !self.has_covered() && self.covers(backing) {
            self.has_covered.store(true, Relaxed);
        }
    }

    pub fn covers(&self, backing: &Backing) -> bool {
        let path = backing
            .file()
            .filter(|_| !backing.is_generated())
            .map_or("generated".into(), |file| file.path.to_string_lossy());
        let any = |globs: &[Libraries]| globs.iter().any(|glob| glob.holds(&path));
        (self.only.is_empty() || any(&self.only)) && !any(&self.exclude)
    }
}
