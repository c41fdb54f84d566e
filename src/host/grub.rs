//! Boots an entry once, under a static GRUB configuration that sources `user.cfg` and has no boot counter.

use std::fs::{self, OpenOptions};
use std::io::ErrorKind;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use nix::sys::stat::{major, minor};
use sluice_os::{document, file};

use crate::mounts;

/// GRUB expands this kernel argument to the trial's arguments on a trial boot, and to nothing otherwise.
pub const TRIAL_VARIABLE: &str = "$sluice_trial";

/// This path is relative to the host's root.
pub const USER_CFG: &str = "boot/grub2/user.cfg";

const ENTRY: &str = "sluice_entry=";
const ARGUMENTS: &str = "sluice_arguments=";
const HOME: &str = "sluice_home=";
const ENVIRONMENT_SIZE: usize = 1024;
const HEADER: &str = "# GRUB Environment Block\n";

/// The entry is taken only once the request for it is known to be erased. A disk that GRUB cannot write
/// would otherwise boot a broken system for ever. The hook runs only once, because a node that was installed as 4.16
/// to 4.18 sources user.cfg twice, and a second pass would put the default back.
const HOOK: &str = r#"
# BEGIN sluice
if [ -z "${sluice_has_run}" ]; then
  set sluice_has_run=1
  load_env -f "${prefix}/grubenv" sluice_entry sluice_arguments sluice_home
  if [ -n "${sluice_home}" ]; then
    set default="${sluice_home}"
  fi
  if [ -n "${sluice_entry}" ]; then
    set sluice_wanted="${sluice_entry}"
    set sluice_entry=
    save_env -f "${prefix}/grubenv" sluice_entry
    set sluice_entry=unread
    load_env -f "${prefix}/grubenv" sluice_entry
    if [ -z "${sluice_entry}" ]; then
      set default="${sluice_wanted}"
      set fallback=0
      set sluice_trial="${sluice_arguments}"
    fi
  fi
fi
# END sluice
"#;

fn is_own(variable: &str) -> bool {
    [ENTRY, ARGUMENTS, HOME].iter().any(|name| variable.starts_with(name))
}

pub struct Grub<'a>(pub &'a Path);

impl Grub<'_> {
    fn path(&self, name: &str) -> PathBuf {
        self.0.join("boot/grub2").join(name)
    }

    /// Fails with the reason why no trial can be armed here.
    pub fn check(&self) -> Result<()> {
        let config =
            document::read_if_present(&self.path("grub.cfg"))?.context("there is no /boot/grub2/grub.cfg")?;
        let mut lines = config.lines().map(str::trim_start);
        let sources =
            lines.any(|line| !line.starts_with('#') && line.contains("source") && line.contains("user.cfg"));
        ensure!(sources, "/boot/grub2/grub.cfg does not source user.cfg");
        ensure!(!config.contains("ostree=/"), "/boot/grub2/grub.cfg is generated, not static");
        ensure!(
            !self.path("grubenv").is_symlink(),
            "/boot/grub2/grubenv is a link, through which GRUB may not write"
        );
        let device = fs::metadata(self.path(""))?.dev();
        let block = self.0.join(format!("sys/dev/block/{}:{}", major(device), minor(device)));
        let is_raid = block.join("md").exists() || block.join("../md").exists();
        ensure!(!is_raid, "/boot is on software RAID, to which GRUB cannot write");
        self.variables().map(drop)
    }

    fn variables(&self) -> Result<Vec<String>> {
        let Some(text) = document::read_if_present(&self.path("grubenv"))? else { return Ok(Vec::new()) };
        let body = text.strip_prefix(HEADER).filter(|_| text.len() == ENVIRONMENT_SIZE);
        let body = body.context("/boot/grub2/grubenv is not a GRUB environment block")?;
        Ok(body.trim_end_matches('#').lines().map(Into::into).collect())
    }

    /// The block is written in place, because GRUB does not replay the file system's journal and would miss a rename.
    fn set_variables(&self, own: &[String]) -> Result<()> {
        let mut lines = self.variables()?;
        lines.retain(|line| !is_own(line));
        let text: String = lines.iter().chain(own).map(|line| format!("{line}\n")).collect();
        let mut block = format!("{HEADER}{text}").into_bytes();
        ensure!(block.len() <= ENVIRONMENT_SIZE, "/boot/grub2/grubenv has no room left");
        block.resize(ENVIRONMENT_SIZE, b'#');
        let write = || {
            let file =
                OpenOptions::new().write(true).create(true).truncate(false).open(self.path("grubenv"))?;
            file.write_all_at(&block, 0).and_then(|()| file.sync_all())
        };
        write().context("cannot write /boot/grub2/grubenv")
    }

    /// Puts the hook last in user.cfg, or takes it out. All else in the file stays, byte for byte.
    fn set_hook(&self, hook: &str) -> Result<()> {
        let path = self.path("user.cfg");
        let before = match fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Vec::new(),
            read => read.context("cannot read /boot/grub2/user.cfg")?,
        };
        let own = regex::bytes::Regex::new(r"(?s-u)\n?# BEGIN sluice\r?\n.*?# END sluice(\r?\n)?")?;
        // If lines have been added below the hook, they must not join the line above it.
        let gap =
            |found: &regex::bytes::Captures| if found.get_match().end() < before.len() { "\n" } else { "" };
        let after = [&own.replace_all(&before, gap), hook.as_bytes()].concat();
        match after.as_slice() {
            same if same == before => Ok(()),
            [] => fs::remove_file(&path).context("cannot remove /boot/grub2/user.cfg"),
            _ => file::replace(&path, &after, fs::metadata(&path).map_or(file::SECRET, |it| it.mode())),
        }
    }

    /// Only the next boot takes the entry, which is named by title since a stale index would boot some other system.
    /// Later boots take `home` while an entry has that title, and otherwise the first entry.
    pub fn arm(&self, title: &str, arguments: &str, home: &str) -> Result<()> {
        self.check()?;
        ensure!(
            !title.is_empty() && !title.contains(['>', '\\']),
            "GRUB cannot choose an entry called {title:?}"
        );
        mounts::writable(self.0, || {
            self.set_hook(HOOK)?;
            mounts::flush(&self.path(""))?;
            self.set_variables(&[
                format!("{ENTRY}{title}"),
                format!("{ARGUMENTS}{arguments}"),
                format!("{HOME}{home}"),
            ])?;
            mounts::flush(&self.path(""))
        })
    }

    /// Takes back the one-time entry alone, for a trial that is entered without GRUB.
    pub fn forget_entry(&self) -> Result<()> {
        let mut own = self.variables()?;
        own.retain(|line| line.starts_with(HOME));
        mounts::writable(self.0, || self.set_variables(&own))
    }

    /// Says whether GRUB has yet to boot the armed entry.
    pub fn is_armed(&self) -> Result<bool> {
        Ok(self
            .variables()?
            .iter()
            .any(|line| line.strip_prefix(ENTRY).is_some_and(|title| !title.is_empty())))
    }

    pub fn disarm(&self) -> Result<()> {
        mounts::writable(self.0, || {
            if self.variables()?.iter().any(|line| is_own(line)) {
                self.set_variables(&[])?;
            }
            // Without its variables the hook does nothing, so a full /boot must not hold up a rollback.
            self.set_hook("").unwrap_or_else(|error| tracing::warn!("{error:#}"));
            mounts::flush(&self.0.join("boot"))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn boot(config: &str) -> tempfile::TempDir {
        let root = tempfile::tempdir().unwrap();
        fs::create_dir_all(Grub(root.path()).path("")).unwrap();
        fs::write(Grub(root.path()).path("grub.cfg"), config).unwrap();
        root
    }

    #[test]
    fn disarming_gives_back_both_files_byte_for_byte() {
        let root = boot("source ${prefix}/user.cfg\nblscfg\n");
        let grub = Grub(root.path());
        let environment = format!("{:#<1024}", format!("{HEADER}boot_success=1\n"));
        fs::write(grub.path("grubenv"), &environment).unwrap();
        for user in [&b"GRUB2_PASSWORD=x\n"[..], b"# caf\xe9\r\nset a=b", b"\n"] {
            fs::write(grub.path("user.cfg"), user).unwrap();
            grub.arm("first", "a", "").unwrap();
            grub.arm("RHCOS (ostree:new:1)", "panic=10", "old").unwrap();
            assert!(grub.is_armed().unwrap());
            assert_eq!(fs::read(grub.path("user.cfg")).unwrap(), [user, HOOK.as_bytes()].concat());
            grub.disarm().unwrap();
            assert_eq!(fs::read(grub.path("user.cfg")).unwrap(), user);
            assert_eq!(fs::read_to_string(grub.path("grubenv")).unwrap(), environment);
        }
    }

    #[test]
    fn a_configuration_without_the_hook_cannot_be_armed() {
        let root = boot("# source user.cfg\nblscfg\n");
        assert!(Grub(root.path()).arm("a", "", "").unwrap_err().to_string().contains("does not source"));
    }
}
