//! Stacks as paths of names, for flame graphs.

use super::stacks::BYTES_IN_USE;
use super::symbols::{Frame, Origin, Symbols};
use super::{NO_STACK, Snapshot};
use std::borrow::Cow;
use std::collections::BTreeMap;

/// How many crates a folded run is named after.
const CRATES_NAMED: usize = 4;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Detail {
    Full,
    /// Each run of frames of the standard library and of runtimes is one step.
    Folded,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Step<'a> {
    pub(crate) label: Cow<'a, str>,
    pub(crate) is_runtime: bool,
}

pub(crate) struct Paths<'a> {
    pub(crate) steps: Vec<Step<'a>>,
    /// Positions in `steps`, outermost first, and the bytes in use there. Sorted by their labels.
    pub(crate) all: Vec<(Vec<u32>, i64)>,
}

impl<'a> Paths<'a> {
    pub(crate) fn of(snapshot: &'a Snapshot, detail: Detail) -> Self {
        let (mut numbers, mut sums) = (BTreeMap::new(), BTreeMap::<Vec<u32>, i64>::new());
        for (frames, values) in snapshot.in_use() {
            let number = |step| {
                let next = numbers.len() as u32;
                *numbers.entry(step).or_insert(next)
            };
            let mut path: Vec<_> =
                steps_of(frames, snapshot.symbols(), detail).into_iter().map(number).collect();
            // It may have taken over the steps' larger block.
            path.shrink_to_fit();
            *sums.entry(path).or_default() += values[BYTES_IN_USE];
        }
        let mut ranks = vec![0; numbers.len()];
        numbers.values().zip(0..).for_each(|(&number, rank)| ranks[number as usize] = rank);
        let mut all: Vec<_> = sums.into_iter().filter(|&(_, bytes)| bytes > 0).collect();
        all.iter_mut().flat_map(|(path, _)| path).for_each(|it| *it = ranks[*it as usize]);
        all.sort_unstable();
        Self { steps: numbers.into_keys().collect(), all }
    }
}

fn is_runtime(frame: &Frame<'_>) -> bool {
    frame.origin <= Origin::Runtime
}

/// From frames that are innermost first, to steps that are outermost first.
fn steps_of<'a>(mut frames: Vec<Frame<'a>>, symbols: &Symbols, detail: Detail) -> Vec<Step<'a>> {
    let step =
        |frame: &Frame<'a>| Step { label: symbols.label(frame), is_runtime: is_runtime(frame) };
    frames.reverse();
    // The call site stays, whoever's it is.
    let Some((site, callers)) = frames.split_last() else {
        return vec![Step { label: NO_STACK.into(), is_runtime: true }];
    };
    if detail == Detail::Full {
        return frames.iter().map(step).collect();
    }
    // Every thread starts in the standard library, so that tells nothing apart.
    let start = callers.iter().take_while(|frame| frame.origin == Origin::Standard).count();
    let runs = callers[start..].chunk_by(|one, other| is_runtime(one) && is_runtime(other));
    let steps = runs.map(|run| if is_runtime(&run[0]) { folded(run) } else { step(&run[0]) });
    steps.chain([step(site)]).collect()
}

fn folded(run: &[Frame<'_>]) -> Step<'static> {
    let mut families = Vec::new();
    for frame in run.iter().filter(|frame| frame.origin != Origin::Standard) {
        let name = frame.crate_name().unwrap_or("millpond".into());
        let family = name.split('_').next().unwrap_or(&name).to_owned();
        if !families.contains(&family) && families.len() < CRATES_NAMED {
            families.push(family);
        }
    }
    let names = if families.is_empty() { "std".into() } else { families.join(", ") };
    Step { label: format!("[{names}]").into(), is_runtime: true }
}
