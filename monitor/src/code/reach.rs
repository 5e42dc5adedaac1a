//! Finds the most direct way to each function.

use foldhash::HashSet;
use rayon::prelude::*;
use std::collections::BinaryHeap;

use super::{
    binary::{Binary, Root},
    checks::{self, Calls, Check},
    function::{Function, Use},
    functions::Functions,
    names::is_for_an_isa,
};
use crate::isa::Features;

/// No larger, and with no condition, a `main` only hands on to another function.
const HANDING_ON: u64 = 64;
const LONGEST_TABLE: usize = 1024;

/// The most guarded first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Way {
    None,
    /// Through a check of the CPU, a resolver, or an export that is named for an instruction set.
    Checked,
    /// Through a pointer in data, or a condition in code that was compiled for an older CPU.
    Chosen,
    /// Through a check that seems to have nothing older to fall back on.
    Doubted,
    /// Through conditions, none of them known to be about the CPU.
    FromExport,
    AlwaysFromExport,
    FromStart,
    AlwaysFromStart,
}

pub struct Reach<'a> {
    binary: &'a Binary<'a>,
    all: &'a [Function],
    calls: Calls,
    pub checks: Vec<Check>,
    pub can_check: bool,
    pub ways: Vec<Way>,
}

/// In a program, whoever refers to a table of functions, such as a vtable, takes all their addresses.
fn add_tables(binary: &Binary, functions: &Functions, calls: &mut Calls) {
    let referred: HashSet<_> =
        functions.list.iter().flat_map(|function| &function.uses).map(|(address, _)| *address).collect();
    let entries = |table: u64| {
        let pointers = binary.pointers[binary.pointers.partition_point(|(place, _)| *place < table)..]
            .iter()
            .zip((table..u64::MAX).step_by(8));
        let referred = &referred;
        pointers
            .take(LONGEST_TABLE)
            .take_while(move |((place, _), next)| {
                place == next && (*place == table || !referred.contains(place))
            })
            .map(|((_, target), _)| *target)
    };
    functions.list.par_iter().zip(calls).for_each(|(function, calls)| {
        for &(table, _) in function.uses.iter().filter(|(_, kind)| *kind == Use::TakesAddress) {
            // A static object starts with the address of its vtable.
            let targets = entries(table).chain(entries(table).take(1).flat_map(entries));
            calls.extend(
                targets.filter_map(|target| Some((functions.holding(target)? as u32, Use::TakesAddress))),
            );
        }
    });
}

impl<'a> Reach<'a> {
    pub fn find(binary: &'a Binary<'a>, functions: &'a Functions) -> Self {
        let all = &functions.list;
        let callee = |&(address, kind): &(u64, Use)| {
            Some((functions.holding(address).filter(|_| kind <= Use::TakesAddress)? as u32, kind))
        };
        let mut calls: Calls =
            all.par_iter().map(|function| function.uses.iter().filter_map(callee).collect()).collect();
        let mut checks = checks::find(binary, all, &calls);
        let roots: Vec<_> = binary
            .roots
            .par_iter()
            .filter_map(|&(address, root)| Some((functions.holding(address)?, binary.refine(address, root))))
            .collect();
        let with_root =
            |wanted| roots.iter().filter(move |(_, root)| *root == wanted).map(|(index, _)| *index);
        with_root(Root::Resolver).for_each(|index| checks[index] = Check::Itself);
        if binary.is_program {
            add_tables(binary, functions, &mut calls);
        }
        let mut reach = Self {
            binary,
            all,
            calls,
            can_check: checks.iter().any(|&check| check != Check::None),
            checks,
            ways: vec![Way::None; all.len()],
        };
        let way_of = |root| match root {
            Root::Start | Root::Main => Way::AlwaysFromStart,
            Root::Export => Way::AlwaysFromExport,
            Root::Pointer => Way::Chosen,
            Root::Variant | Root::Resolver => Way::Checked,
        };
        reach.spread(
            roots.iter().map(|&(index, root)| (way_of(root), index)).collect(),
            with_root(Root::Main).collect(),
        );
        if binary.is_program {
            let is_plain_check = |index: &usize| {
                reach.checks[*index] != Check::None
                    && reach.ways[*index] >= Way::FromStart
                    && !all[*index].has_legacy_sse
            };
            let of_resolvers =
                with_root(Root::Resolver).filter_map(|index| Some((Way::FromStart, reach.fallback(index)?)));
            let of_checks = (0..all.len())
                .filter(is_plain_check)
                .filter_map(|index| Some((Way::Doubted, reach.fallback(index)?)));
            reach.spread(of_resolvers.chain(of_checks).collect(), HashSet::default());
        }
        reach
    }

    /// Of the functions that a check chooses among, the one that needs least, if even that is AVX code.
    fn fallback(&self, index: usize) -> Option<usize> {
        let choices = self.calls[index]
            .iter()
            .filter(|(_, kind)| *kind != Use::AlwaysCalls)
            .map(|(callee, _)| *callee as usize);
        let is_choice = |&callee: &usize| {
            self.checks[callee] == Check::None && !self.binary.is_stub(self.all[callee].start())
        };
        let mut choices: Vec<_> = choices.filter(is_choice).collect();
        choices.dedup();
        let is_avx = |&callee: &usize| self.all[callee].features.intersects(Features::listed("avx avx512f"));
        let is_wider = |callee: usize| self.all[callee].features.intersects(Features::named_like("avx512"));
        let least = choices
            .iter()
            .copied()
            .min_by_key(|&callee| (is_wider(callee), self.all[callee].features.each().count()));
        least.filter(|_| choices.len() >= 2 && choices.iter().all(is_avx))
    }

    /// The way to the part of a function that lies behind its conditions.
    pub fn behind_condition(&self, way: Way, index: usize) -> Way {
        match way {
            _ if self.checks[index] != Check::None => way.min(Way::Checked),
            _ if self.all[index].has_legacy_sse && self.can_check => way.min(Way::Chosen),
            Way::AlwaysFromStart => Way::FromStart,
            Way::AlwaysFromExport => Way::FromExport,
            way => way,
        }
    }

    fn spread(&mut self, mut pending: BinaryHeap<(Way, usize)>, mut mains: HashSet<usize>) {
        while let Some((way, index)) = pending.pop() {
            if way <= self.ways[index] {
                continue;
            }
            self.ways[index] = way;
            // The entry point hands `main` to libc, and Rust's `main` hands the program's to its runtime.
            let hands_on =
                mains.contains(&index) && self.all[index].is_straight && self.all[index].size() < HANDING_ON;
            for &(callee, kind) in &self.calls[index] {
                let (callee, function) = (callee as usize, &self.all[callee as usize]);
                let is_named = || {
                    self.can_check
                        && !function.features.is_empty()
                        && self.binary.symbol_at(function.start()).is_some_and(is_for_an_isa)
                };
                let onward = match kind {
                    Use::AlwaysCalls => way,
                    Use::TakesAddress if hands_on => {
                        mains.insert(callee);
                        way
                    }
                    _ if is_named() => way.min(Way::Checked),
                    _ => self.behind_condition(way, index),
                };
                pending.extend((onward > self.ways[callee]).then_some((onward, callee)));
            }
        }
    }
}
