//! Finds functions by the names that people give them.

use std::collections::BTreeMap;

use crate::image::{Catalog, demangle};

/// What compilers add to the name of a changed copy.
const CLONE_MARKS: [&str; 6] = [".constprop", ".isra", ".llvm.", ".lto_priv", ".abi0", ".specialized"];

pub struct Found {
    pub name: String,
    pub address: u64,
    pub is_ifunc: bool,
}

/// `None` for the pieces that compilers split off, which are not entered by a call of their own.
fn plain(symbol: &[u8]) -> Option<String> {
    let symbol = String::from_utf8_lossy(symbol);
    let end = CLONE_MARKS.iter().filter_map(|mark| symbol.find(mark)).min().unwrap_or(symbol.len());
    (!symbol.contains(".cold") && !symbol.contains(".part.")).then(|| demangle(&symbol[..end]))
}

/// `f(int) const` as `f`.
fn without_parameters(name: &str) -> &str {
    name.split_once('(')
        .filter(|_| name.trim_end_matches(" const").ends_with(')'))
        .map_or(name, |(name, _)| name)
}

pub fn last_word(name: &str) -> &str {
    without_parameters(name).split('<').next().unwrap_or(name).rsplit("::").next().unwrap_or(name)
}

pub fn is_glob(pattern: &str) -> bool {
    pattern.replace("(*", "").contains(['*', '?'])
}

/// The functions of that whole name; or if there are none, those that have it as their last part.
pub fn matching(file: &Catalog, pattern: &str) -> Vec<Found> {
    let (wanted, glob) =
        (without_parameters(pattern), glob::Pattern::new(pattern).ok().filter(|_| is_glob(pattern)));
    // Demangling is slow, and a mangled name holds each word of the plain one.
    let words = wanted
        .split('<')
        .next()
        .unwrap_or(wanted)
        .split(|letter: char| !letter.is_alphanumeric() && letter != '_');
    let word = words
        .filter(|word| !["operator", "std"].contains(word) && !wanted.contains('['))
        .max_by_key(|word| word.len())
        .unwrap_or_default();
    let (finder, mut whole, mut partial) =
        (memchr::memmem::Finder::new(word), BTreeMap::new(), BTreeMap::new());
    file.each_function(|symbol| {
        let is_raw = symbol.name == pattern.as_bytes();
        let Some(name) =
            finder.find(symbol.name).and_then(|_| plain(symbol.name).or(is_raw.then(|| pattern.into())))
        else {
            return;
        };
        let is_it = |name: &str| {
            name == wanted
                || name.strip_prefix(wanted).is_some_and(|rest| rest.starts_with('<') && rest.ends_with('>'))
        };
        let list = if is_raw || is_it(&name) || glob.as_ref().is_some_and(|glob| glob.matches(&name)) {
            &mut whole
        } else if name.match_indices("::").any(|(at, _)| is_it(&name[at + 2..])) {
            &mut partial
        } else {
            return;
        };
        // Among aliases, the shortest.
        let found = Found { name, address: symbol.address.0, is_ifunc: symbol.is_ifunc };
        if list.get(&found.address).is_none_or(|old: &Found| old.name.len() > found.name.len()) {
            list.insert(found.address, found);
        }
    });
    if whole.is_empty() { partial } else { whole }.into_values().collect()
}

pub fn nearest<'a>(files: impl Iterator<Item = &'a Catalog>, pattern: &str) -> Vec<String> {
    let (wanted, mut near) = (last_word(pattern).replace('*', "").to_lowercase(), Vec::new());
    for file in files {
        file.each_function(|symbol| {
            let Some(name) = plain(symbol.name) else { return };
            let word = last_word(&name).to_lowercase();
            let likeness = strsim::normalized_damerau_levenshtein(&wanted, &word)
                .max(if word.contains(&wanted) { 0.6 } else { 0.0 });
            near.extend((likeness > 0.55).then_some((likeness, name)));
        });
    }
    near.sort_by(|a, b| b.0.total_cmp(&a.0).then_with(|| (a.1.len(), &a.1).cmp(&(b.1.len(), &b.1))));
    near.dedup();
    near.into_iter().take(5).map(|(_, name)| name).collect()
}
