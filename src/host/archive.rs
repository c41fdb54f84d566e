//! Packs and unpacks gzipped tarballs. Sluice inflates one and checks each member. The host's tar handles the files,
//! since it knows SELinux labels, extended attributes and ACLs.

use std::cell::RefCell;
use std::collections::HashMap;
use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use anyhow::{Context, Result, anyhow, bail, ensure};
use flate2::Compression;
use flate2::bufread::MultiGzDecoder;
use flate2::write::GzEncoder;
use nix::fcntl::{FcntlArg, fcntl};
use sluice_os::file;
use tar::EntryType;

use crate::install_domain::path_to;
use crate::program;

const BLOCK: usize = 512;
const CHUNK: usize = 128 << 10;
/// This limits the size of one member's headers, which hold its name and its attributes.
const MAX_HELD: usize = 8 << 20;

/// Holds back what is read, so that tar sees nothing that has not been checked.
struct RecordingReader<'a, R> {
    source: R,
    held: &'a RefCell<Vec<u8>>,
}

impl<R: Read> Read for RecordingReader<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.source.read(buffer)?;
        let mut held = self.held.borrow_mut();
        held.extend_from_slice(&buffer[..count]);
        if held.len() > MAX_HELD {
            Err(io::Error::other("a member's header is too large"))
        } else {
            Ok(count)
        }
    }
}

/// Tracks which folders the archive leaves as symbolic links. It stores hashes, to stay small for any archive.
struct Symlinks<'a> {
    into: &'a Path,
    hasher: RandomState,
    known: HashMap<u64, bool>,
}

impl Symlinks<'_> {
    fn is_link(&mut self, path: &Path) -> bool {
        *self.known.entry(self.hasher.hash_one(path)).or_insert_with(|| self.into.join(path).is_symlink())
    }

    fn check(&mut self, path: &Path) -> Result<PathBuf> {
        let path = file::safe_relative(path)?;
        for dir in path.ancestors().skip(1).filter(|dir| !dir.as_os_str().is_empty()) {
            ensure!(!self.is_link(dir), "the path {path:?} escapes the stateroot through the link {dir:?}");
        }
        Ok(path)
    }
}

/// Runs tar to its end. The caller chooses its SELinux domain.
pub type Runner<'a> = &'a (dyn Fn(&Command) -> Result<Output> + Sync);

/// Runs tar on one end of a pipe, which it opens by path, while `work` has the other end.
fn beside_tar(
    run: Runner,
    tar: &mut Command,
    its_end: OwnedFd,
    work: impl FnOnce() -> Result<()>,
) -> Result<()> {
    // A larger pipe is only faster, so a failure is ignored.
    fcntl(&its_end, FcntlArg::F_SETPIPE_SZ(1 << 20)).ok();
    tar.args(["--numeric-owner", "--selinux", "--xattrs", "--xattrs-include=*", "--acls"])
        .args(["--blocking-factor=256", &format!("--file={}", path_to(&its_end))]);
    let (worked, output) = std::thread::scope(|scope| {
        // tar's end is closed when it exits, so that `work` cannot wait for it for ever.
        let tar = scope.spawn(move || (run(tar), drop(its_end)).0);
        (work(), tar.join())
    });
    let mut output = output.map_err(|_| anyhow!("a thread panicked"))??;
    // The first line of tar's errors names the cause.
    output.stderr.truncate(output.stderr.iter().position(|it| *it == b'\n').unwrap_or(output.stderr.len()));
    let tar_gave_up = |error: &anyhow::Error| {
        error.downcast_ref::<io::Error>().is_some_and(|it| it.kind() == io::ErrorKind::BrokenPipe)
    };
    match worked {
        Err(error) if !tar_gave_up(&error) => Err(error),
        // tar only warns when it cannot set a label or an attribute.
        Ok(()) if output.status.success() && output.stderr.is_empty() => Ok(()),
        _ => bail!("{}", program::failure_message(&output)),
    }
}

/// `wanted` picks members by their relative path, and may refuse one.
pub fn unpack(
    run: Runner,
    archive: &Path,
    into: &Path,
    wanted: impl Fn(&Path) -> Result<bool>,
) -> Result<()> {
    let unpack = || {
        let (source, (reader, writer)) = (File::open(archive)?, io::pipe()?);
        let mut tar = Command::new("tar");
        tar.args(["--extract", "--read-full-records", "--preserve-permissions", "--directory"]).arg(into);
        tar.args(["--warning=no-timestamp", "--warning=no-unknown-keyword"]);
        let input = BufWriter::with_capacity(CHUNK, writer);
        beside_tar(run, &mut tar, reader.into(), || feed(source, input, into, wanted))
    };
    unpack().with_context(|| format!("cannot unpack {}", archive.file_name().unwrap_or_default().display()))
}

/// Packs the named entries of the folder, with all that is in them.
pub fn pack(run: Runner, dir: &Path, entries: &[&str], archive: &Path) -> Result<()> {
    let pack = || {
        let (mut reader, writer) = io::pipe()?;
        let mut tar = Command::new("tar");
        tar.args(["--create", "--directory"]).arg(dir).args(entries);
        let mut packed = GzEncoder::new(BufWriter::new(File::create(archive)?), Compression::new(3));
        beside_tar(run, &mut tar, writer.into(), move || {
            io::copy(&mut reader, &mut packed)?;
            Ok(packed.finish()?.flush()?)
        })
    };
    pack().with_context(|| format!("cannot pack {}", dir.display()))
}

fn feed(
    source: File,
    mut tar: impl Write,
    into: &Path,
    wanted: impl Fn(&Path) -> Result<bool>,
) -> Result<()> {
    const DAMAGED: &str = "it is truncated or damaged";
    let held = RefCell::new(Vec::new());
    let inflated =
        BufReader::with_capacity(CHUNK, MultiGzDecoder::new(BufReader::with_capacity(CHUNK, source)));
    let mut archive = tar::Archive::new(RecordingReader { source: inflated, held: &held });
    let mut links = Symlinks { into, hasher: RandomState::new(), known: HashMap::new() };
    let mut buffer = vec![0; CHUNK];
    for member in archive.entries()? {
        let mut member = member.context(DAMAGED)?;
        let (path, kind) = (links.check(&member.path()?)?, member.header().entry_type());
        let (mut is_wanted, mut is_link) = (wanted(&path)?, kind == EntryType::Symlink);
        // A hard link to a symbolic link is a symbolic link too.
        if kind == EntryType::Link {
            let source = links.check(&member.link_name()?.unwrap_or_default())?;
            is_wanted &= wanted(&source)?;
            is_link = links.is_link(&source);
        }
        if is_wanted && (is_link || kind == EntryType::Directory) {
            links.known.insert(links.hasher.hash_one(&path), is_link);
        }

        // What is held starts with the last member's padding.
        let padding = held.borrow().len() % BLOCK;
        held.borrow_mut().drain(..padding);
        let mut sent = 0;
        loop {
            let count = member.read(&mut buffer).context(DAMAGED)?;
            let mut held = held.borrow_mut();
            if is_wanted {
                tar.write_all(&held)?;
                sent += held.len();
            }
            held.clear();
            if count == 0 {
                break;
            }
        }
        tar.write_all(&[0; BLOCK][..sent.next_multiple_of(BLOCK) - sent])?;
    }
    ensure!(held.borrow().len() >= BLOCK, DAMAGED);
    // The rest is read because gzip's checksum comes last.
    io::copy(&mut archive.into_inner().source, &mut io::sink()).context(DAMAGED)?;
    tar.write_all(&[0; 2 * BLOCK])?;
    Ok(tar.flush()?)
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    /// Each member is a name, a kind, and its text or its link's target.
    fn tarball(members: &[(&str, EntryType, &str)]) -> Vec<u8> {
        let mut builder = tar::Builder::new(flate2::write::GzEncoder::new(Vec::new(), Default::default()));
        for (name, kind, text) in members {
            let mut header = tar::Header::new_gnu();
            header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
            let data = if kind.is_file() { text.as_bytes() } else { &[] };
            header.set_link_name_literal(&text[data.len()..]).unwrap();
            header.set_entry_type(*kind);
            header.set_size(data.len() as u64);
            header.set_mode(0o755);
            header.set_uid(nix::unistd::geteuid().as_raw().into());
            header.set_gid(nix::unistd::getegid().as_raw().into());
            header.set_cksum();
            builder.append(&header, data).unwrap();
        }
        builder.into_inner().unwrap().finish().unwrap()
    }

    fn unpacked(bytes: &[u8]) -> (tempfile::TempDir, Result<()>) {
        let dir = tempfile::tempdir().unwrap();
        let [archive, into, outside] = ["a.tgz", "into", "outside"].map(|name| dir.path().join(name));
        [&into, &outside].iter().for_each(|dir| fs::create_dir(dir).unwrap());
        std::os::unix::fs::symlink(&outside, into.join("old-link")).unwrap();
        fs::write(&archive, bytes).unwrap();
        let run = |tar: &Command| Ok(Command::new("tar").args(tar.get_args()).output()?);
        let result = unpack(&run, &archive, &into, |path| Ok(!path.ends_with("unwanted")));
        assert_eq!(fs::read_dir(outside).unwrap().count(), 0);
        (dir, result)
    }

    #[test]
    fn unwanted_members_are_passed_by_and_a_folder_may_replace_a_link() {
        let long = "x".repeat(300_001);
        let (dir, result) = unpacked(&tarball(&[
            ("./a", EntryType::Regular, &long),
            ("unwanted", EntryType::Regular, "odd length"),
            ("old-link/", EntryType::Directory, ""),
            ("old-link/b", EntryType::Regular, "b"),
        ]));
        result.unwrap();
        let read = |name: &str| fs::read_to_string(dir.path().join("into").join(name)).ok();
        assert_eq!([read("a"), read("unwanted"), read("old-link/b")], [Some(long), None, Some("b".into())]);
    }

    #[test]
    fn no_path_leads_outside() {
        let file = |name| (name, EntryType::Regular, "x");
        let link = ("link", EntryType::Symlink, "../outside");
        for members in [
            vec![file("../outside/x")],
            vec![file("old-link/x")],
            vec![link, file("link/x")],
            vec![link, ("twin", EntryType::Link, "link"), file("twin/x")],
            vec![("twin", EntryType::Link, "old-link"), file("twin/x")],
            vec![("x", EntryType::Link, "../a.tgz")],
        ] {
            let error = format!("{:#}", unpacked(&tarball(&members)).1.unwrap_err());
            assert!(error.contains("escapes the stateroot"), "{members:?}: {error}");
        }
    }

    #[test]
    fn an_archive_cut_anywhere_is_refused() {
        let whole = tarball(&[("a", EntryType::Regular, &"some text ".repeat(500))]);
        for length in [0, 5, whole.len() / 2, whole.len() - 1] {
            let error = format!("{:#}", unpacked(&whole[..length]).1.unwrap_err());
            assert!(error.contains("a.tgz: it is truncated"), "{length}: {error}");
        }
    }
}
