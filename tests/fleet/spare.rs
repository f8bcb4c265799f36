use std::os::unix::fs::MetadataExt;

use xtask::{Ran, eventually};

use crate::*;

/// A world whose repository has a hook, a filter and a ready spare; and the spare's directory.
fn with_spare() -> (World, PathBuf) {
    let world = world();
    world.configure("spare = true");
    world
        .write_script(world.repo.join(".git/hooks/post-checkout"), r#"echo "$@" $(ls) > hook.txt"#);
    world.sh(&world.repo, "git config filter.f.smudge 'cat; cat ~/stamp'; git config filter.f.clean 'head -1'; echo early > ~/stamp");
    world.sh(&world.repo, "echo '*.f filter=f' > .gitattributes; echo x > x.f; echo gone > gone; ln -s gone link; git add -A; git commit -qm more");
    let spare = world.start(&format!("first {IDLE}")).with_file_name(".spare");
    eventually("the spare is ready", || {
        spare.join("ready").exists()
            && world.processes().iter().all(|(_, line)| !line.contains("__spare"))
    });
    (world, spare)
}

fn inode(directory: &Path) -> (u64, i64, i64) {
    directory
        .join("README.md")
        .metadata()
        .map(|file| (file.ino(), file.mtime(), file.mtime_nsec()))
        .unwrap()
}

#[test]
fn a_worktree_from_the_spare_equals_one_from_git() {
    for (change, is_used) in [
        ("true", true),
        (
            "git rm -q gone; mkdir gone; echo y > gone/y.f; chmod +x src/lib.rs; git add -A; git commit -qm next",
            true,
        ),
        ("echo tampered > $(echo ~/.local/share/fleet/worktrees/*/.spare/files)/src/lib.rs", true),
        ("echo '*.md eol=crlf' >> .gitattributes; git commit -qam next", false),
        ("git config core.autocrlf true", false),
    ] {
        let (world, spare) = with_spare();
        assert_eq!(world.sh(&world.repo, "git worktree list | wc -l").trim(), "2");
        world.sh(&world.repo, &format!("echo late > ~/stamp; {change}"));
        let prepared = inode(&spare.join("files"));
        let worktree = world.start(&format!("a {IDLE}"));
        assert_eq!(inode(&worktree) == prepared, is_used, "{change}");
        world.sh(&world.repo, "git worktree add -q -b plain ~/plain");
        let everything = |path: &Path| {
            state(&world, path).replace("fleet/a", "plain") + &world.sh(path, "find . | sort")
        };
        assert_eq!(everything(&worktree), everything(&world.home.join("plain")), "{change}");
    }
}

#[test]
fn one_spare_serves_one_session() {
    let (world, spare) = with_spare();
    let prepared = inode(&spare.join("files"));
    let mut commands: Vec<_> =
        (0..4).map(|_| world.fleet_command(&world.repo, &format!("new {IDLE}"))).collect();
    std::thread::scope(|scope| {
        commands.iter_mut().for_each(|command| _ = scope.spawn(|| Ran::of(command).ok()))
    });
    assert_eq!(
        world
            .sessions()
            .iter()
            .filter(|session| inode(Path::new(text(&session["worktree"]))) == prepared)
            .count(),
        1
    );
}

#[test]
fn shows_in_gc_expires_and_can_be_turned_off() {
    let (world, spare) = with_spare();
    world.fleet("gc").says(0, &["spare checkout, ready"]);
    world.sh(&spare, r#"sed 's/"made":"2.../"made":"2001/' ready > old; mv old ready"#);
    world.fleet("gc --dry-run").says(0, &["spare checkout, expired", "delete"]);
    let prepared = inode(&spare.join("files"));
    world.configure("spare = false");
    assert_ne!(inode(&world.start(&format!("a {IDLE}"))), prepared);
    eventually("it is cleared away", || {
        !spare.exists() && world.processes().iter().all(|(_, line)| !line.contains("__spare"))
    });
}
