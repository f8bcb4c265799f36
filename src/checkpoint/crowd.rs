//! Keeping the number of new files under the limit, by leaving out the directories that flood it.

use std::collections::HashMap;

use bstr::ByteSlice;

use crate::git::{self, RepoPath};

/// New files that are left out together.
#[derive(Clone, Debug, PartialEq)]
pub struct Crowd {
    pub directory: RepoPath,
    /// Whether these are the files of its subdirectories, or its own.
    pub is_nested: bool,
    pub files: usize,
}

/// The part of `path` below `directory`.
fn below<'a>(path: &'a [u8], directory: &[u8]) -> Option<&'a [u8]> {
    if directory.is_empty() { Some(path) } else { path.strip_prefix(directory)?.strip_prefix(b"/") }
}

impl Crowd {
    pub fn holds(&self, path: &[u8]) -> bool {
        below(path, &self.directory).is_some_and(|rest| rest.contains(&b'/') == self.is_nested)
    }
}

/// Collects untracked paths. It never holds more than `limit` of them, however many there are.
pub struct NewFiles {
    pub paths: Vec<RepoPath>,
    pub crowds: Vec<Crowd>,
    pub limit: usize,
}

impl NewFiles {
    pub fn add(&mut self, path: &[u8]) {
        if let Some(crowd) = self.crowds.iter_mut().find(|crowd| crowd.holds(path)) {
            crowd.files += 1;
            return;
        }
        self.paths.push(path.into());
        if self.paths.len() > self.limit {
            let mut crowd = self.largest_crowd();
            let before = self.paths.len();
            self.paths.retain(|path| !crowd.holds(path));
            crowd.files = before - self.paths.len();
            self.crowds.push(crowd);
        }
    }

    /// Goes down while one directory holds a good part of the files.
    fn largest_crowd(&self) -> Crowd {
        let mut directory = RepoPath::default();
        loop {
            let mut counts: HashMap<Option<&[u8]>, usize> = HashMap::new();
            for rest in self.paths.iter().filter_map(|path| below(path, &directory)) {
                *counts.entry(rest.split_once_str("/").map(|(name, _)| name)).or_default() += 1;
            }
            let own = counts.remove(&None).unwrap_or(0);
            let nested: usize = counts.values().sum();
            match counts
                .iter()
                .max_by_key(|(name, count)| (**count, **name))
                .filter(|(_, count)| **count > own.max((own + nested) / 5))
            {
                Some((name, _)) => {
                    directory = git::repo_path(
                        &git::os_path(&directory).join(git::os_path(name.unwrap_or_default())),
                    )
                }
                None => {
                    return Crowd { directory, is_nested: nested > own, files: 0 };
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_does_not_push_out_the_files_beside_it() {
        let mut new = NewFiles { paths: Vec::new(), crowds: Vec::new(), limit: 100 };
        new.add(b"a.txt");
        new.add(b"out/README");
        (0..1000).for_each(|n| new.add(format!("out/{}/{n}", n / 10).as_bytes()));
        (0..1000).for_each(|n| new.add(format!("src/logs/{n}").as_bytes()));
        new.add(b"src/z.rs");
        assert_eq!(new.paths, ["a.txt", "out/README", "src/z.rs"]);
        let crowds: Vec<_> =
            new.crowds.iter().map(|crowd| (crowd.directory.to_string(), crowd.files)).collect();
        assert_eq!(crowds, [("out".to_owned(), 1000), ("src/logs".to_owned(), 1000)]);
    }

    #[test]
    fn nor_do_several_smaller_ones() {
        let mut new = NewFiles { paths: Vec::new(), crowds: Vec::new(), limit: 100 };
        (0..120).for_each(|n| new.add(format!("out{}/{n}", n / 40).as_bytes()));
        new.add(b"src/new.rs");
        assert!(new.paths.contains(&"src/new.rs".into()) && new.crowds.len() == 1);
    }
}
