//! How large a checkpoint's change is.

use crate::error::Result;
use crate::git::tree::{self, Difference, Entry};
use crate::git::{Database, ObjectId};
use crate::session::{Checkpoint, Size, Spec};

/// Counting lines must not hold up a checkpoint.
const MOST_FILES_WITH_LINES: usize = 2000;

fn lines(database: &Database, old: Option<Entry>, new: Option<Entry>) -> (u64, u64) {
    if old == new {
        (0, 0)
    } else {
        database.changed_lines(old.map(|entry| entry.id), new.map(|entry| entry.id))
    }
}

pub fn of(database: &Database, differences: &[Difference]) -> Size {
    let counted = (differences.len() <= MOST_FILES_WITH_LINES).then(|| {
        let each = differences.iter().map(|it| lines(database, it.old, it.new));
        each.fold((0, 0), |sum, (added, removed)| (sum.0 + added, sum.1 + removed))
    });
    Size {
        files: differences.len() as u64,
        added: counted.map(|sum| sum.0),
        removed: counted.map(|sum| sum.1),
    }
}

/// Where the session's work parts from the branch that it began on.
pub fn merge_base(database: &Database, spec: &Spec, head: ObjectId) -> ObjectId {
    let with_base =
        spec.base_ref.as_ref().and_then(|name| database.merge_base(head, database.tip(name)?));
    // A branch that fleet made owes nothing to commits before its start, even if the base went back.
    let is_after_start = |found: &ObjectId| {
        !spec.fleet_made_branch || database.merge_base(*found, spec.start) == Some(spec.start)
    };
    with_base
        .filter(is_after_start)
        .or_else(|| database.merge_base(head, spec.start))
        .unwrap_or(spec.start)
}

/// The change since `merge_base`: from the last total and the step, where it can be.
pub fn total(
    database: &Database,
    last: Option<&Checkpoint>,
    merge_base: ObjectId,
    tree: ObjectId,
    step: &[Difference],
) -> Result<Size> {
    let base = database.tree_of(merge_base)?;
    let afresh = || Ok(of(database, &tree::compare(database, Some(base), tree)?));
    let Some(last) =
        last.filter(|last| last.merge_base == merge_base && step.len() <= MOST_FILES_WITH_LINES)
    else {
        return afresh();
    };
    let mut total = last.total;
    for difference in step {
        let original = tree::find_file(database, base, &difference.path);
        total.files = (total.files + u64::from(original != difference.new))
            .saturating_sub(u64::from(original != difference.old));
        if let Size { added: Some(added), removed: Some(removed), .. } = &mut total {
            let (was, is) = (
                lines(database, original, difference.old),
                lines(database, original, difference.new),
            );
            (*added, *removed) =
                ((*added + is.0).saturating_sub(was.0), (*removed + is.1).saturating_sub(was.1));
        }
    }
    if total.added.is_none() && total.files <= MOST_FILES_WITH_LINES as u64 {
        afresh()
    } else {
        Ok(total)
    }
}
