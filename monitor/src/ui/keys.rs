//! Every key. Handling, the footer and the help screen all come from this table.

use crossterm::event::{
    KeyCode::{self, Char, F},
    KeyEvent, KeyModifiers,
};

use super::list::Step;
use crate::output::columns::Column;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Move(Step),
    Open,
    Back,
    Filter,
    SortBy(Column),
    SortNext,
    SortPrevious,
    Invert,
    Group,
    Threads,
    KernelThreads,
    Pause,
    Show(Page),
    Redraw,
    Suspend,
    Quit,
}

/// A screen of text that opens over the others.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Page {
    Help,
    Cpus,
    Findings,
}

/// Where a key works.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    Everywhere,
    Table,
    Process,
}

pub struct Binding {
    pub scope: Scope,
    keys: &'static [KeyCode],
    pub action: Action,
    /// The word in the footer; empty for keys that only the help lists.
    pub hint: &'static str,
    pub help: &'static str,
}

const fn bind(
    scope: Scope,
    keys: &'static [KeyCode],
    action: Action,
    hint: &'static str,
    help: &'static str,
) -> Binding {
    Binding { scope, keys, action, hint, help }
}

/// A control key is written as its control character.
const fn ctrl(letter: char) -> KeyCode {
    Char((letter as u8 & 0x1f) as char)
}

pub const BINDINGS: &[Binding] = {
    use Scope::{Everywhere, Process, Table};
    &[
        bind(Everywhere, &[Char('?'), Char('h'), F(1)], Action::Show(Page::Help), "help", "this help"),
        bind(
            Table,
            &[KeyCode::Enter],
            Action::Open,
            "open",
            "open the process, or list the group's processes",
        ),
        bind(
            Table,
            &[Char('/'), Char('\\'), F(3), F(4)],
            Action::Filter,
            "filter",
            "filter by name, PID, user, cgroup or hot function",
        ),
        bind(
            Table,
            &[Char('>'), Char('.'), F(6), KeyCode::Right],
            Action::SortNext,
            "sort",
            "sort by the next column",
        ),
        bind(
            Table,
            &[Char('<'), Char(','), KeyCode::Left],
            Action::SortPrevious,
            "",
            "sort by the column before",
        ),
        bind(
            Table,
            &[Char('W'), Char('M')],
            Action::SortBy(Column::Wide),
            "",
            "sort the widest and busiest first",
        ),
        bind(Table, &[Char('P'), Char('T')], Action::SortBy(Column::Cpu), "", "sort by CPU time"),
        bind(Table, &[Char('N')], Action::SortBy(Column::Number), "", "sort by PID"),
        bind(Table, &[Char('I')], Action::Invert, "", "invert the order"),
        bind(
            Table,
            &[Char('g'), Char('t'), F(5)],
            Action::Group,
            "group",
            "group by program, user, cgroup, or not at all",
        ),
        bind(Table, &[Char('H')], Action::Threads, "", "a row for each thread"),
        bind(Table, &[Char('K')], Action::KernelThreads, "", "hide or show kernel threads"),
        bind(
            Everywhere,
            &[Char('c'), Char('1')],
            Action::Show(Page::Cpus),
            "CPUs",
            "each CPU's width, clock and license",
        ),
        bind(
            Everywhere,
            &[Char('f')],
            Action::Show(Page::Findings),
            "findings",
            "every finding, as a sentence",
        ),
        bind(Process, &[KeyCode::Esc], Action::Back, "back", "back to the table"),
        bind(
            Everywhere,
            &[Char(' '), Char('Z')],
            Action::Pause,
            "pause",
            "freeze the screen; sampling goes on",
        ),
        bind(Everywhere, &[KeyCode::Up, Char('k')], Action::Move(Step::Up), "", "up"),
        bind(Everywhere, &[KeyCode::Down, Char('j')], Action::Move(Step::Down), "", "down"),
        bind(Everywhere, &[KeyCode::PageUp], Action::Move(Step::PageUp), "", "a page up"),
        bind(Everywhere, &[KeyCode::PageDown], Action::Move(Step::PageDown), "", "a page down"),
        bind(Everywhere, &[KeyCode::Home], Action::Move(Step::First), "", "to the top"),
        bind(Everywhere, &[KeyCode::End], Action::Move(Step::Last), "", "to the end"),
        bind(
            Everywhere,
            &[KeyCode::Esc, KeyCode::Backspace],
            Action::Back,
            "",
            "go back, or clear the filter",
        ),
        bind(Everywhere, &[ctrl('l')], Action::Redraw, "", "redraw"),
        bind(Everywhere, &[ctrl('z')], Action::Suspend, "", "suspend"),
        bind(Everywhere, &[Char('q'), F(10), ctrl('c')], Action::Quit, "quit", "quit"),
    ]
};

pub fn in_scope(scope: Scope) -> impl Iterator<Item = &'static Binding> {
    BINDINGS.iter().filter(move |binding| binding.scope == scope || binding.scope == Scope::Everywhere)
}

pub fn code(key: KeyEvent) -> KeyCode {
    match key.code {
        Char(letter) if key.modifiers.contains(KeyModifiers::CONTROL) => ctrl(letter),
        code => code,
    }
}

pub fn action(scope: Scope, key: KeyCode) -> Option<Action> {
    let bound = in_scope(scope).filter(|binding| binding.keys.contains(&key));
    bound.min_by_key(|binding| binding.scope == Scope::Everywhere).map(|binding| binding.action)
}

impl Binding {
    pub fn key_names(&self) -> impl Iterator<Item = String> {
        self.keys.iter().map(|key| match *key {
            Char(control) if control.is_control() => format!("Ctrl-{}", (control as u8 | 0x40) as char),
            key => key.to_string().replace(' ', ""),
        })
    }
}
