//! Editing and comparing trees, at a cost that follows the change and not the tree.

use std::collections::BTreeMap;

use bstr::ByteSlice;
use git2::ObjectType;

use super::loose::Batch;
use super::{Database, ObjectId, RepoPath, os_path};
use crate::error::Result;

pub const FILE: u32 = 0o100644;
pub const EXECUTABLE: u32 = 0o100755;
pub const SYMLINK: u32 = 0o120000;
pub const SUBMODULE: u32 = 0o160000;
pub const DIRECTORY: u32 = 0o040000;

#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Entry {
    pub mode: u32,
    pub id: ObjectId,
}

/// Puts a file at a path, or takes away the file (never a directory) that is there.
pub type Edit<'a> = (&'a [u8], Option<Entry>);

/// A file that differs between two trees.
#[derive(Debug)]
pub struct Difference {
    pub path: RepoPath,
    pub old: Option<Entry>,
    pub new: Option<Entry>,
}

impl Difference {
    pub fn kind(&self) -> &'static str {
        match (self.old, self.new) {
            (None, _) => "new",
            (_, None) => "deleted",
            _ => "changed",
        }
    }
}

fn read(database: &Database, tree: Option<ObjectId>) -> Result<BTreeMap<Vec<u8>, Entry>> {
    let Some(tree) = tree else { return Ok(BTreeMap::new()) };
    let tree = database.raw.find_tree(tree.0)?;
    Ok(tree.iter().map(|entry| (entry.name_bytes().to_vec(), convert(&entry))).collect())
}

fn convert(entry: &git2::TreeEntry) -> Entry {
    Entry { mode: entry.filemode() as u32, id: ObjectId(entry.id()) }
}

fn directory(entry: Option<&Entry>) -> Option<ObjectId> {
    entry.filter(|entry| entry.mode == DIRECTORY).map(|entry| entry.id)
}

/// The file or directory at `path`.
pub fn find(database: &Database, tree: ObjectId, path: &[u8]) -> Option<Entry> {
    Some(convert(&database.raw.find_tree(tree.0).ok()?.get_path(os_path(path)).ok()?))
}

pub fn find_file(database: &Database, tree: ObjectId, path: &[u8]) -> Option<Entry> {
    find(database, tree, path).filter(|entry| entry.mode != DIRECTORY)
}

pub fn edit(
    database: &Database,
    batch: &Batch,
    tree: ObjectId,
    edits: &[Edit],
) -> Result<ObjectId> {
    if edits.is_empty() {
        return Ok(tree);
    }
    edit_directory(database, batch, Some(tree), edits)?.map_or_else(|| empty(batch), Ok)
}

pub fn empty(batch: &Batch) -> Result<ObjectId> {
    batch.add(ObjectType::Tree, b"")
}

/// Returns `None` for a directory that ends up empty.
fn edit_directory(
    database: &Database,
    batch: &Batch,
    tree: Option<ObjectId>,
    edits: &[Edit],
) -> Result<Option<ObjectId>> {
    let mut entries = read(database, tree)?;
    let before = entries.clone();
    let mut deeper: BTreeMap<&[u8], Vec<Edit>> = BTreeMap::new();
    for &(path, entry) in edits {
        match (path.split_once_str("/"), entry) {
            (Some((name, rest)), _) => deeper.entry(name).or_default().push((rest, entry)),
            (None, Some(entry)) => drop(entries.insert(path.to_vec(), entry)),
            (None, None) if directory(entries.get(path)).is_none() => drop(entries.remove(path)),
            (None, None) => {}
        }
    }
    for (name, edits) in deeper {
        let subtree = directory(entries.get(name));
        match edit_directory(database, batch, subtree, &edits)? {
            Some(id) => drop(entries.insert(name.to_vec(), Entry { mode: DIRECTORY, id })),
            None if subtree.is_some() => drop(entries.remove(name)),
            None => {}
        }
    }
    if entries.is_empty() {
        return Ok(None);
    }
    if entries == before {
        return Ok(tree);
    }
    let mut entries: Vec<_> = entries.into_iter().collect();
    // git sorts a directory as if its name ended in a slash.
    fn key((name, entry): &(Vec<u8>, Entry)) -> impl Iterator<Item = &u8> {
        name.iter().chain((entry.mode == DIRECTORY).then_some(&b'/'))
    }
    entries.sort_by(|one, other| key(one).cmp(key(other)));
    let mut bytes = Vec::new();
    for (name, entry) in entries {
        bytes.extend(
            [format!("{:o} ", entry.mode).as_bytes(), &name, b"\0", entry.id.0.as_bytes()].concat(),
        );
    }
    batch.add(ObjectType::Tree, &bytes).map(Some)
}

/// The files that differ. Directories that are the same are not opened.
pub fn compare(
    database: &Database,
    old: Option<ObjectId>,
    new: ObjectId,
) -> Result<Vec<Difference>> {
    let mut found = Vec::new();
    compare_directories(database, b"", [old, Some(new)], &mut found)?;
    Ok(found)
}

fn compare_directories(
    database: &Database,
    prefix: &[u8],
    [old, new]: [Option<ObjectId>; 2],
    found: &mut Vec<Difference>,
) -> Result<()> {
    if old == new {
        return Ok(());
    }
    let (old, new) = (read(database, old)?, read(database, new)?);
    for name in old.keys().chain(new.keys().filter(|name| !old.contains_key(*name))) {
        let pair = [old.get(name), new.get(name)];
        if pair[0] == pair[1] {
            continue;
        }
        let path = [prefix, name].concat();
        compare_directories(database, &[&path[..], b"/"].concat(), pair.map(directory), found)?;
        let [old, new] = pair.map(|entry| entry.copied().filter(|entry| entry.mode != DIRECTORY));
        if old != new {
            found.push(Difference { path: path.into(), old, new });
        }
    }
    Ok(())
}
