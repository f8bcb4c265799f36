//! Choosing a new session's name, branch and directory.

use std::path::PathBuf;

use super::create::{Request, Start};
use crate::config::Config;
use crate::error::{Context, Result, error};
use crate::git::{Checkout, Database, ObjectId, Repository};
use crate::host::files;
use crate::session::{Fleet, Name, SessionId};

pub struct Base {
    pub commit: ObjectId,
    /// How to tell the user where the session starts.
    pub label: String,
    /// The ref that the work will be measured against.
    pub against: Option<String>,
    pub has_branch: bool,
}

pub struct Place {
    pub id: SessionId,
    pub branch: String,
    pub path: PathBuf,
}

pub fn base(checkout: &Checkout, database: &Database, start: &Start) -> Result<Base> {
    let short = |name: &str| {
        name.trim_start_matches("refs/heads/").trim_start_matches("refs/remotes/").to_owned()
    };
    let at = |revision: &str| {
        let (commit, name) = checkout.resolve(revision)?;
        Some(Base {
            commit,
            label: name.as_deref().map_or(revision.to_owned(), short),
            against: name,
            has_branch: false,
        })
    };
    let head = || {
        at("HEAD").ok_or_else(|| {
            error!("HEAD has no commit to start from").hint("Make the first commit (`git commit --allow-empty -m start`), or name a branch with `--base`")
        })
    };
    match start {
        Start::Head => head(),
        Start::Base(revision) => at(revision).ok_or_else(|| {
            error!("{revision:?} is not a commit in this repository")
                .hint("Run `git branch --all` to list the branches, or `git fetch` first")
        }),
        Start::Branch(branch) => {
            check_branch_name(branch)?;
            let found = |commit, label, has_branch| Base {
                commit,
                label,
                against: head().ok().and_then(|head| head.against),
                has_branch,
            };
            if let Some(commit) = database.branch_tip(branch) {
                return Ok(found(commit, branch.clone(), true));
            }
            let mut remote = database.refs("refs/remotes/*")?;
            remote.retain(|(name, _)| name.splitn(4, '/').nth(3) == Some(branch));
            remote.sort_by_key(|(name, _)| !name.starts_with("refs/remotes/origin/"));
            remote
                .first()
                .map_or_else(head, |(name, commit)| Ok(found(*commit, short(name), false)))
        }
    }
}

fn check_branch_name(branch: &str) -> Result<()> {
    if Repository::is_valid_branch_name(branch) {
        return Ok(());
    }
    Err(error!("{branch:?} cannot be the name of a branch")
        .hint("Correct `--branch`, or `branch_prefix` in the config")
        .usage())
}

/// The caller holds the repository's lock.
pub fn choose(
    fleet: &Fleet,
    config: &Config,
    database: &Database,
    request: &Request,
    suggested: Name,
) -> Result<Place> {
    let repository = &database.repository;
    let root = worktree_directory(fleet, config, repository)?;
    let mut candidates =
        (1..).map(|number| request.name.clone().unwrap_or_else(|| suggested.numbered(number)));
    loop {
        let name = candidates.next().expect("the numbers never end");
        for (session, _) in fleet.namesakes(repository, &name)? {
            super::settle_if_abandoned(fleet, &session)?;
        }
        let namesakes = fleet.namesakes(repository, &name)?;
        let branch = if let Start::Branch(branch) = &request.start {
            branch.clone()
        } else {
            format!("{}{name}", config.branch_prefix())
        };
        check_branch_name(&branch)?;
        let clash = if namesakes.iter().any(|(_, manifest)| !manifest.is_removed()) {
            Some(
                error!("there is already a session {name} in this repository")
                    .hint(format_args!("Run `fleet attach {name}`, or choose another name")),
            )
        } else if !matches!(request.start, Start::Branch(_))
            && database.branch_tip(&branch).is_some()
        {
            Some(error!("the branch {branch} already exists").hint(format_args!(
                "Continue it with `fleet new {name} --branch {branch}`, or choose another name"
            )))
        } else {
            None
        };
        match clash {
            Some(clash) if request.name.is_some() => return Err(clash),
            Some(_) => continue,
            None => {}
        }
        if let Some(other) = matches!(request.start, Start::Branch(_))
            .then(|| repository.checkouts_of(&branch))
            .transpose()?
            .and_then(|mut all| all.pop())
        {
            return Err(error!("the branch {branch} is checked out in {}", other.display())
                .hint(format_args!("Start a new branch from it with `--base {branch}`")));
        }
        let id = SessionId::new(name);
        // Harnesses file conversations by path, so that of a removed session is never used again.
        let path = Some(root.join(id.name.as_str()))
            .filter(|path| namesakes.is_empty() && !files::is_present(path));
        return Ok(Place { path: path.unwrap_or_else(|| root.join(id.to_string())), branch, id });
    }
}

/// The directory that holds all worktrees of one repository.
pub fn worktree_directory(
    fleet: &Fleet,
    config: &Config,
    repository: &Repository,
) -> Result<PathBuf> {
    let directory = config.worktree_root().join(fleet.repository_records(repository).key);
    let existing =
        directory.ancestors().find_map(|path| path.canonicalize().ok()).unwrap_or_default();
    // A home directory that is itself a repository has no outside.
    if existing.starts_with(repository.root())
        && !config.paths.home.canonicalize().is_ok_and(|home| home.starts_with(repository.root()))
    {
        return Err(error!(
            "worktrees would be inside the repository, where `git clean` would delete them"
        )
        .hint(format_args!(
            "Set `worktree_root` in {} to a directory outside it",
            config.file().display()
        )));
    }
    let directory = std::fs::create_dir_all(&directory)
        .and_then(|()| directory.canonicalize())
        .context(|| format!("cannot create {}", directory.display()))?;
    if directory.to_str().is_none_or(|path| path.contains('\n')) {
        return Err(error!("{} is not UTF-8, or holds a line break", directory.display())
            .hint("Set `worktree_root` in the config"));
    }
    Ok(directory)
}
