//! Where fleet keeps things. macOS follows XDG too.

use std::path::{Path, PathBuf};

use etcetera::BaseStrategy;

use crate::error::{Result, error};

#[derive(Clone, Debug)]
pub struct Paths {
    pub home: PathBuf,
    pub config: PathBuf,
    /// Records: private to the user.
    pub state: PathBuf,
    pub data: PathBuf,
}

impl Paths {
    pub fn from_environment() -> Result<Self> {
        let xdg = etcetera::base_strategy::Xdg::new()
            .map_err(|_| error!("there is no home directory").hint("Set HOME"))?;
        Ok(Self {
            home: xdg.home_dir().to_owned(),
            config: xdg.config_dir().join("fleet"),
            state: xdg.state_dir().expect("XDG has a state directory").join("fleet"),
            data: xdg.data_dir().join("fleet"),
        })
    }

    pub fn expand_tilde(&self, path: &Path) -> PathBuf {
        path.strip_prefix("~").map_or_else(|_| path.to_owned(), |rest| self.home.join(rest))
    }

    /// The path as people write it.
    pub fn abbreviate(&self, path: &Path) -> String {
        path.strip_prefix(&self.home)
            .map_or_else(|_| path.to_owned(), |rest| Path::new("~").join(rest))
            .display()
            .to_string()
    }
}
