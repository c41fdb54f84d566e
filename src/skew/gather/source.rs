//! Visits the files of a folder or an archive. Nothing is unpacked to disk.

use std::cell::Cell;
use std::fs::{self, File};
use std::io::{self, BufReader, Read, Seek};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use flate2::bufread::MultiGzDecoder;
use liblzma::bufread::XzDecoder;
use liblzma::stream::{CONCATENATED, Stream};
use sluice_rules::layout;
use walkdir::WalkDir;

/// This limit includes logs, which are passed over.
const MAX_UNPACKED: u64 = 64 << 30;
/// This limits the name and attributes of one file of a tar, which the tar crate reads whole.
const MAX_HEADER: u64 = 1 << 20;
const MAX_XZ_MEMORY: u64 = 1 << 30;

/// A visitor takes a file's path within the source, its size, and its bytes if it wants them.
pub type Visitor<'a> = dyn FnMut(&str, u64, Entry) -> Result<()> + 'a;

pub enum Entry<'a> {
    InArchive(&'a mut dyn Read),
    InFolder(&'a Path),
}

/// A folder's file can wait to be read by the thread that parses it. An archive's has to be read in its turn.
pub enum Content {
    Read(Vec<u8>),
    Unread(PathBuf, u64),
}

impl Entry<'_> {
    /// Takes the file's first `size` bytes.
    pub fn take(self, size: u64) -> io::Result<Content> {
        match self {
            Self::InArchive(reader) => read(reader, size).map(Content::Read),
            Self::InFolder(path) => Ok(Content::Unread(path.into(), size)),
        }
    }
}

impl Content {
    pub fn into_bytes(self) -> io::Result<Vec<u8>> {
        match self {
            Self::Read(bytes) => Ok(bytes),
            Self::Unread(path, size) => read(File::open(path)?, size),
        }
    }
}

fn read(reader: impl Read, size: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::with_capacity(usize::try_from(size).map_err(io::Error::other)? + 1);
    reader.take(size).read_to_end(&mut bytes).map(|_| bytes)
}

pub fn visit(source: &Path, visitor: &mut Visitor) -> Result<()> {
    if source.is_dir() {
        return folder(source, visitor);
    }
    let mut file = File::open(source)?;
    let mut head = Vec::new();
    file.by_ref().take(512).read_to_end(&mut head)?;
    file.rewind()?;
    let file = BufReader::with_capacity(1 << 16, file);
    let read = match &head[..] {
        [0x1f, 0x8b, ..] => tar(MultiGzDecoder::new(file), visitor),
        [0xfd, b'7', b'z', b'X', b'Z', ..] => tar(
            XzDecoder::new_stream(file, Stream::new_stream_decoder(MAX_XZ_MEMORY, CONCATENATED)?),
            visitor,
        ),
        [b'P', b'K', ..] => zip(file, visitor),
        _ if head.get(257..262) == Some(b"ustar") => tar(file, visitor),
        _ => bail!(
            "it is neither a folder nor a tar, tar.gz, tar.xz or zip archive\n  Unpack it, and give the folder."
        ),
    };
    // The tar crate's messages quote the header that it choked on, which can be any part of any file.
    read.map_err(|error| match error.is::<io::Error>() {
        true => anyhow::anyhow!("the archive is damaged or cut short\n  Copy it again, or give the folder."),
        false => error,
    })
}

fn folder(root: &Path, visitor: &mut Visitor) -> Result<()> {
    let mut entries = WalkDir::new(root).into_iter();
    while let Some(entry) = entries.next() {
        let entry = entry?;
        let name = entry.path().strip_prefix(root)?.to_string_lossy();
        if entry.file_type().is_dir() && layout::holds_only_other_logs(&name) {
            entries.skip_current_dir();
        }
        // A link to a file counts as that file. Editors leave links to nothing.
        let is_link = entry.path_is_symlink();
        if entry.file_type().is_file() || is_link && entry.path().is_file() {
            // Most files are logs, which are not even worth a `stat`.
            if layout::classify(&name).is_none() {
                continue;
            }
            let size = fs::metadata(entry.path()).with_context(|| name.to_string())?.len();
            visitor(&name, size, Entry::InFolder(entry.path())).with_context(|| name.to_string())?;
        }
    }
    Ok(())
}

/// This stream ends when its allowance is used up.
struct Metered<'a, R> {
    stream: R,
    allowance: &'a Cell<u64>,
}

impl<R: Read> Read for Metered<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let size = self.stream.by_ref().take(self.allowance.get()).read(buffer)?;
        self.allowance.update(|left| left - size as u64);
        Ok(size)
    }
}

fn tar(stream: impl Read, visitor: &mut Visitor) -> Result<()> {
    let allowance = Cell::new(MAX_HEADER);
    let mut stream = Metered { stream, allowance: &allowance };
    let mut read = || -> Result<()> {
        for entry in tar::Archive::new(&mut stream).entries()? {
            let mut entry = entry?;
            let (size, kind) = (entry.size(), entry.header().entry_type());
            ensure!(
                entry.raw_file_position().saturating_add(size) <= MAX_UNPACKED,
                "it unpacks to more than the limit of {} GiB",
                MAX_UNPACKED >> 30
            );
            allowance.set(size + MAX_HEADER);
            // A link has no bytes here, so one that stands for an object is reported as a gap.
            if kind.is_file() || kind.is_hard_link() || kind.is_symlink() {
                let name = String::from_utf8_lossy(&entry.path_bytes()).into_owned();
                visitor(&name, size, Entry::InArchive(&mut entry))?;
            }
        }
        // The checksum comes last. So does the second of two closing blocks, which a cut archive lacks.
        match io::copy(&mut stream, &mut io::sink())? {
            0 => Err(io::Error::from(io::ErrorKind::UnexpectedEof).into()),
            _ => Ok(()),
        }
    };
    let result = read();
    ensure!(
        result.is_ok() || allowance.get() > 0,
        "a file's name and attributes take more than the limit of {} MiB",
        MAX_HEADER >> 20
    );
    result
}

fn zip(file: impl Read + Seek, visitor: &mut Visitor) -> Result<()> {
    let mut archive = zip::ZipArchive::new(file).map_err(io::Error::other)?;
    for index in 0..archive.len() {
        let mut entry = archive.by_index(index)?;
        if entry.is_file() {
            let name = String::from_utf8_lossy(entry.name_raw()).replace('\\', "/");
            visitor(&name, entry.size(), Entry::InArchive(&mut entry))?;
        }
    }
    Ok(())
}
