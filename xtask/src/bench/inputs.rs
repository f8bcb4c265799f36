//! The peers and the source trees, kept under `target/bench`.

use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;
use xtask::{Programs, World, target_directory};

use crate::tools;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Tree {
    Generated,
    Django,
    Go,
    Linux,
}

pub const ALL: [Tree; 4] = [Tree::Generated, Tree::Django, Tree::Go, Tree::Linux];

fn directory() -> PathBuf {
    target_directory().join("bench")
}

impl Tree {
    pub fn label(self) -> &'static str {
        ["200 files", "Django", "Go", "Linux"][self as usize]
    }

    /// A script that fills `files/`.
    fn recipe(self) -> &'static str {
        match self {
            Self::Generated => {
                "for n in $(seq 200); do mkdir -p files/d$((n % 10)); seq $n $((n + 80)) > files/d$((n % 10))/f$n.txt; done"
            }
            Self::Django => {
                "pip3 download -q --no-deps Django==5.2.1 && python3 -m zipfile -e *.whl files"
            }
            Self::Go => {
                "apt-get download -qq golang-1.19-src && dpkg-deb -x *.deb deb && mv deb/usr/share/go-1.19 files"
            }
            Self::Linux => {
                "apt-get download -qq linux-source-6.1 && dpkg-deb -x *.deb deb && tar xf deb/usr/src/*.tar.xz && mv linux-source-6.1 files \
                 && sed -i '/^\\/\\*$/d; /^!\\/debian/d' files/.gitignore"
            }
        }
    }

    fn repository(self) -> PathBuf {
        directory().join(format!("{self:?}.git"))
    }

    /// A world whose repository is this tree, with the peers installed and a tmux server running.
    pub fn world(self, programs: &Programs) -> World {
        let mut world = World::new(programs);
        world.repo = world.home.join("tree");
        let source = shlex::try_quote(self.repository().to_str().expect("the path is UTF-8"))
            .expect("it has no NUL")
            .into_owned();
        world.sh(
            &world.home,
            &format!(
                "git clone -q {} {source} tree",
                if self == Self::Linux { "--no-checkout" } else { "" }
            ),
        );
        for peer in ["workmux", "wt"] {
            world.install(peer, &directory().join("peers/bin").join(peer));
        }
        let config = "nerdfont: false\nauto_update_check: false\nagent: standin --hook 'workmux set-window-status done'\npanes:\n  - command: <agent>\n";
        world.write(world.home.join(".config/workmux/config.yaml"), config);
        // workmux starts its agent from a login shell, which resets PATH.
        world.write(world.home.join(".profile"), format!("PATH={}/bin\n", world.root.display()));
        world.configure("spare = false");
        super::start_tmux(&world);
        world
    }
}

pub fn prepare() -> Result<()> {
    tools::require(&["git", "tmux", "pip3", "xz", "ip"])?;
    for (package, version, program) in
        [("workmux", "0.1.278", "workmux"), ("worktrunk", "0.67.0", "wt")]
    {
        if !directory().join("peers/bin").join(program).exists() {
            eprintln!("Installing {package} {version} under {}.", directory().display());
            tools::run(
                tools::cargo()
                    .args(["install", "--locked", package, "--version", version, "--root"])
                    .arg(directory().join("peers")),
            )?;
        }
    }
    for tree in ALL.into_iter().filter(|tree| !tree.repository().exists()) {
        eprintln!("Fetching the {} tree.", tree.label());
        let scratch = tempfile::tempdir_in(directory())?;
        let import = r#"cd files; git init -q -b main; git add -Af; git -c user.name=bench -c user.email=bench@example.invalid -c gc.auto=0 commit -qm import
                        git repack -adq; git config core.bare true; mv .git "$0""#;
        let mut shell = Command::new("sh");
        shell
            .args(["-ec", &format!("{}\n{import}", tree.recipe())])
            .arg(tree.repository())
            .current_dir(&scratch);
        tools::run(shell.env("GIT_CONFIG_GLOBAL", "/dev/null"))?;
    }
    Ok(())
}
