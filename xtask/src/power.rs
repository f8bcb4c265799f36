//! A scratch disk whose power can be cut. Linux, as root.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Result, ensure};

use crate::tools;

/// What still reaches the disk at a cut.
#[derive(Clone, Copy, Debug)]
pub enum Survives {
    /// Names and sizes but not unflushed data, which leaves empty files.
    Metadata = 1,
    Nothing = 2,
}

pub struct Disk {
    image: PathBuf,
    mount_point: PathBuf,
}

impl Disk {
    pub fn make(image: PathBuf, mount_point: &Path, file_system: &str) -> Result<Self> {
        File::create_new(&image)?.set_len(1 << 30)?;
        tools::run(Command::new(format!("mkfs.{file_system}")).arg("-q").arg(&image))?;
        let disk = Self { image, mount_point: mount_point.to_owned() };
        disk.mount()?;
        Ok(disk)
    }

    fn mount(&self) -> Result<()> {
        tools::run(
            Command::new("mount").args(["-o", "loop"]).args([&self.image, &self.mount_point]),
        )
    }

    /// The call stops whatever file system it is aimed at, the machine's own too. So the very
    /// descriptor that it gets must be on the loop device that this disk's image backs.
    fn open_own_mount(&self) -> Result<File> {
        let directory = File::open(&self.mount_point)?;
        let device = directory.metadata()?.dev() as libc::dev_t;
        let backing = std::fs::read_to_string(format!(
            "/sys/dev/block/{}:{}/loop/backing_file",
            libc::major(device),
            libc::minor(device)
        ));
        let is_ours = backing.is_ok_and(|backing| Path::new(backing.trim_end()) == self.image);
        ensure!(
            is_ours,
            "refusing to cut the power: {} is not a mount of {}",
            self.mount_point.display(),
            self.image.display()
        );
        Ok(directory)
    }

    pub fn cut(&self, survives: Survives) -> Result<()> {
        const SHUTDOWN: u32 = 0x8004_587D;
        let (directory, flag) = (self.open_own_mount()?, survives as u32);
        // SAFETY: the call reads one `u32` through the pointer.
        ensure!(
            unsafe { libc::ioctl(directory.as_raw_fd(), SHUTDOWN as _, &flag) } == 0,
            std::io::Error::last_os_error()
        );
        Ok(())
    }

    /// After every process that used the disk has ended.
    pub fn power_on(&self) -> Result<()> {
        tools::run(Command::new("umount").arg(&self.mount_point))?;
        // A dead machine's own copy of the mount goes a moment after its processes.
        let attached = || {
            Command::new("losetup")
                .arg("--associated")
                .arg(&self.image)
                .output()
                .map(|output| output.stdout)
        };
        xtask::eventually("the loop device is released", || {
            attached().is_ok_and(|devices| devices.is_empty())
        });
        self.mount()
    }
}

impl Drop for Disk {
    fn drop(&mut self) {
        let _ = Command::new("umount")
            .arg("--lazy")
            .arg(&self.mount_point)
            .stderr(Stdio::null())
            .status();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn refuses_a_directory_that_is_not_on_its_image() {
        let scratch = tempfile::tempdir().unwrap();
        let disk = std::mem::ManuallyDrop::new(Disk {
            image: scratch.path().join("image"),
            mount_point: scratch.path().to_owned(),
        });
        assert!(disk.open_own_mount().unwrap_err().to_string().starts_with("refusing"));
    }
}
