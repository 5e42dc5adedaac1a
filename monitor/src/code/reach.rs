//! Finds the most direct way to each function.

use foldhash::{HashMap, HashSet};
use rayon::prelude::*;
use std::collections::{BinaryHeap, binary_heap::PeekMut};

use super::{
    binary::{Binary, Root},
    checks::{self, Calls, Check, Checks},
    function::{Function, Use},
    functions::Functions,
    guards::{Guards, Site},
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
    /// Through a check that seems to have nothing older to fall back on, or conditions that seem not to depend on one.
    Doubted,
    /// Through conditions, none of them known to be about the CPU.
    FromExport,
    /// From an export that the file also uses itself, so it may be internal.
    AlwaysFromUsedExport,
    AlwaysFromExport,
    FromStart,
    AlwaysFromStart,
}

pub struct Reach<'a> {
    binary: &'a Binary<'a>,
    all: &'a [Function],
    calls: Calls,
    pub checks: Checks,
    pub can_check: bool,
    pub ways: Vec<Way>,
    /// By function, the features that no check guards, with the way to them.
    pub unguarded: HashMap<usize, Vec<(Features, Way)>>,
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
        with_root(Root::Resolver).for_each(|index| checks.add_resolver(index));
        if binary.is_program {
            add_tables(binary, functions, &mut calls);
        }
        let mut reach = Self {
            binary,
            all,
            calls,
            can_check: checks.any(),
            checks,
            unguarded: HashMap::default(),
            ways: vec![Way::None; all.len()],
        };
        let mut is_used_inside = vec![false; all.len()];
        if reach.can_check {
            let uses =
                reach.calls.iter().enumerate().flat_map(|(caller, calls)| {
                    calls.iter().map(move |&(callee, _)| (caller, callee as usize))
                });
            uses.filter(|(caller, callee)| caller != callee)
                .map(|(_, callee)| callee)
                .chain(with_root(Root::Pointer))
                .for_each(|index| is_used_inside[index] = true);
        }
        let way_of = |root, index: usize| match root {
            Root::Start | Root::Main => Way::AlwaysFromStart,
            // A static library that was linked in exports its kernels too, and its own code checks before it calls them.
            Root::Export if is_used_inside[index] => Way::AlwaysFromUsedExport,
            Root::Export => Way::AlwaysFromExport,
            Root::Pointer => Way::Chosen,
            Root::Variant | Root::Resolver => Way::Checked,
        };
        let mut starts = with_root(Root::Main).collect();
        reach.spread(roots.iter().map(|&(index, root)| (way_of(root, index), index)).collect(), &mut starts);
        if binary.is_program {
            let is_plain_check = |index: &usize| {
                reach.checks.of(*index) != Check::None
                    && reach.ways[*index] >= Way::FromStart
                    && !all[*index].has_legacy_sse
            };
            let of_resolvers =
                with_root(Root::Resolver).filter_map(|index| Some((Way::FromStart, reach.fallback(index)?)));
            let of_checks = (0..all.len())
                .filter(is_plain_check)
                .filter_map(|index| Some((Way::Doubted, reach.fallback(index)?)));
            reach.spread(of_resolvers.chain(of_checks).collect(), &mut HashSet::default());
        }
        if reach.can_check && !binary.is_object {
            let starts = starts
                .into_iter()
                .chain(with_root(Root::Start))
                .map(|index| (Way::AlwaysFromStart, true, index));
            // Its caller may hand an export the answer.
            let exports = with_root(Root::Export).map(|index| (way_of(Root::Export, index), false, index));
            reach.pass_unrelated_checks(functions, starts.chain(exports).collect());
        }

        reach
    }

    /// Whether each function uses a feature, or calls one that does.
    fn leads_to_features(&self) -> Vec<bool> {
        let mut callers = vec![Vec::new(); self.all.len()];
        for (caller, calls) in self.calls.iter().enumerate() {
            for &(callee, _) in calls.iter().filter(|(_, kind)| *kind <= Use::Calls) {
                callers[callee as usize].push(caller);
            }
        }
        let mut leads = vec![false; self.all.len()];
        let mut pending: Vec<_> =
            (0..self.all.len()).filter(|&index| !self.all[index].features.is_empty()).collect();
        while let Some(index) = pending.pop() {
            leads[index] = true;
            pending.append(&mut callers[index]);
        }
        leads
    }

    /// So far any condition near a check counts as a guard. This looks at which of them depend on its answer.
    /// Each function comes with its way, and whether its caller has not given it an answer.

    fn pass_unrelated_checks(&mut self, functions: &Functions, mut pending: BinaryHeap<(Way, bool, usize)>) {
        let guards = Guards { binary: self.binary, functions, checks: &self.checks };
        let leads = self.leads_to_features();
        let mut is_done: Vec<_> = leads.iter().map(|leads| !leads).collect();

        while let Some(&(way, is_untold, _)) = pending.peek() {
            let mut wave = Vec::new();
            while let Some(next) = pending.peek_mut().filter(|next| (next.0, next.1) == (way, is_untold)) {
                let (.., index) = PeekMut::pop(next);
                wave.extend((!std::mem::replace(&mut is_done[index], true)).then_some(index));
            }
            let sites: Vec<_> =
                wave.par_iter().map(|&index| guards.unguarded(index, !is_untold, &leads)).collect();
            for (index, sites) in wave.into_iter().zip(sites) {
                self.ways[index] = self.ways[index].max(way);
                for found in sites.into_iter().flatten() {
                    let onward = if found.is_unavoidable { way } else { Way::Doubted };
                    match found.site {
                        Site::Calls(callee) => pending.push((onward, !found.is_told, callee)),
                        Site::Uses(features) => {
                            self.unguarded.entry(index).or_default().push((features, onward))
                        }
                    }
                }
            }
        }
    }

    /// Of the functions that a check chooses among, the one that needs least, if even that is AVX code.
    fn fallback(&self, index: usize) -> Option<usize> {
        let choices = self.calls[index]
            .iter()
            .filter(|(_, kind)| *kind != Use::AlwaysCalls)
            .map(|(callee, _)| *callee as usize);
        let is_choice = |&callee: &usize| {
            self.checks.of(callee) == Check::None && !self.binary.is_stub(self.all[callee].start())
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
            _ if self.checks.of(index) != Check::None => way.min(Way::Checked),
            _ if self.all[index].has_legacy_sse && self.can_check => way.min(Way::Chosen),
            Way::AlwaysFromStart => Way::FromStart,
            Way::AlwaysFromExport | Way::AlwaysFromUsedExport => Way::FromExport,
            way => way,
        }
    }

    fn spread(&mut self, mut pending: BinaryHeap<(Way, usize)>, mains: &mut HashSet<usize>) {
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
