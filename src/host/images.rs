//! Handles container images through the host's podman and skopeo, which know its mirrors and its signature policy.

use std::collections::BTreeMap;
use std::env;
use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use serde::Deserialize;
use sluice_api::kinds::upgrade::ImageRef;
use sluice_api::kinds::upgrade::rate::DownloadRate;
use sluice_os::document;
use sluice_os::proxy::ProxySettings;
use tempfile::NamedTempFile;

use crate::program;
use crate::proxy::LocalProxy;

/// These paths are relative to the host's root.
pub const STORAGE: &str = "var/lib/containers";
pub const PULL_SECRET: &str = "var/lib/kubelet/config.json";
const INSPECT: [&str; 2] = ["inspect", "--no-tags"];
/// These errors are not retried, since asking again would get the same answer.
const FINAL: [&str; 9] = [
    "manifest unknown",
    "name unknown",
    "unauthorized",
    "authentication required",
    "denied",
    "no space left",
    "rejected",
    "Digest did not match",
    "processing tar file",
];
/// A download that keeps getting further is tried this often in all.
const MAX_TRIES: usize = 30;
const MAX_TRIES_IN_VAIN: u32 = 5;
/// A try has got further if it has received this much.
const PROGRESS: u64 = 1 << 20;
/// podman keeps a finished layer only once all those below it are finished too.
const ONE_LAYER_AT_A_TIME: &str = "[engine]\nimage_parallel_copies = 1\n";

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct RemoteImage {
    pub digest: String,
    pub architecture: String,
    pub labels: Option<BTreeMap<String, String>>,
    #[serde(rename = "LayersData")]
    pub layers: Vec<ImageLayer>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct ImageLayer {
    #[serde(rename = "MIMEType")]
    pub media_type: String,
    pub digest: String,
    pub size: u64,
}

impl RemoteImage {
    pub fn size(&self) -> u64 {
        self.layers.iter().fold(0, |sum, layer| sum.saturating_add(layer.size))
    }
}

/// Says whether asking again would get the same error. A layer that is cut short also fails to unpack.
pub fn is_final(error: &anyhow::Error) -> bool {
    let text = format!("{error:#}");
    FINAL.iter().any(|it| text.contains(it)) && !text.contains("EOF")
}

/// Names this machine's architecture as images do.
pub fn architecture() -> &'static str {
    match env::consts::ARCH {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        other => other,
    }
}

pub struct Images {
    auth_file: Option<PathBuf>,
    own_auth_file: Option<NamedTempFile>,
    proxy: ProxySettings,
    local_proxy: Option<LocalProxy>,
    /// This file is added to podman's configuration.
    options: Option<NamedTempFile>,
}

impl Images {
    /// Uses the node's pull secret and the cluster's proxy, or else this process's own.
    pub fn of(root: &Path) -> Result<Self> {
        Ok(Self {
            auth_file: Some(root.join(PULL_SECRET)).filter(|path| File::open(path).is_ok()),
            proxy: ProxySettings::of_node(root)?,
            own_auth_file: None,
            local_proxy: None,
            options: None,
        })
    }

    /// Also counts what is downloaded, holds it to the rate, and keeps finished layers when a pull is cut off.
    pub fn for_downloads(root: &Path, rate: Option<DownloadRate>) -> Result<Self> {
        let mut this = Self::of(root)?;
        if this.proxy.is_plain() {
            let local = LocalProxy::start(this.proxy, rate.map(DownloadRate::bytes_per_second))?;
            (this.proxy, this.local_proxy) = (local.settings()?, Some(local));
        } else if rate.is_some() {
            bail!(
                "downloads cannot be held to a rate through a proxy whose URL is not http://\n  Leave out --download-rate."
            );
        }
        let mut options = NamedTempFile::with_prefix_in("sluice-podman-", root.join("run"))?;
        options.write_all(ONE_LAYER_AT_A_TIME.as_bytes())?;
        Ok(Self { options: Some(options), ..this })
    }

    /// Uses these credentials in place of the node's. They are kept in memory, so that a crash leaves them on no disk.
    pub fn log_in_with(&mut self, config: &str) -> Result<()> {
        let mut file = NamedTempFile::with_prefix_in("sluice-auth-", "/dev/shm")?;
        file.write_all(config.as_bytes()).context("cannot write the credentials to /dev/shm")?;
        (self.auth_file, self.own_auth_file) = (Some(file.path().into()), Some(file));
        Ok(())
    }

    pub fn received(&self) -> Option<u64> {
        self.local_proxy.as_ref().map(LocalProxy::received)
    }

    fn ask_once(&self, program: &str, arguments: &[&str], image: &ImageRef) -> Result<String> {
        let mut command = Command::new(program);
        command.args(arguments).envs(self.proxy.variables());
        command.envs(self.options.iter().map(|file| ("CONTAINERS_CONF_OVERRIDE", file.path())));
        command.args(self.auth_file.iter().map(|path| format!("--authfile={}", path.display())));
        program::run(command.arg(format!("docker://{}", reference(image)))).map_err(|error| {
            let cause = self.local_proxy.as_ref().and_then(LocalProxy::last_failure);
            cause.filter(|_| error.to_string().contains("Bad Gateway")).map_or(error, anyhow::Error::msg)
        })
    }

    fn ask_registry(&self, program: &str, arguments: &[&str], image: &ImageRef) -> Result<String> {
        let (mut tries, mut in_vain) = (0, 0);
        loop {
            let before = self.received().unwrap_or_default();
            let answer = self.ask_once(program, arguments, image);
            let is_further = self.received().unwrap_or_default() - before >= PROGRESS;
            (tries, in_vain) = (tries + 1, if is_further { 1 } else { in_vain + 1 });
            if answer.as_ref().err().is_none_or(is_final)
                || tries == MAX_TRIES
                || in_vain == MAX_TRIES_IN_VAIN
            {
                return answer;
            }
            std::thread::sleep(Duration::from_secs(1 << (in_vain - 1)));
        }
    }

    pub fn inspect(&self, image: &ImageRef) -> Result<RemoteImage> {
        let read = || anyhow::Ok(serde_json::from_str(&self.ask_registry("skopeo", &INSPECT, image)?)?);
        read().with_context(|| format!("cannot look at {image}"))
    }

    /// Asks only once, and gives no layers if there is no answer.
    pub fn layers(&self, image: &ImageRef) -> Vec<ImageLayer> {
        let answer = self.ask_once("skopeo", &INSPECT, image).unwrap_or_default();
        serde_json::from_str(&answer).map(|it: RemoteImage| it.layers).unwrap_or_default()
    }

    /// Pushes the OCI layout in the folder, and returns the digest that it has in the registry.
    pub fn push(&self, layout: &Path, image: &ImageRef) -> Result<String> {
        let (digest, source) = (layout.join("digest"), format!("oci:{}", layout.display()));
        // The node's signature policy is for what it pulls, and this image was made here.
        let copy =
            ["copy", "--quiet", "--insecure-policy", &format!("--digestfile={}", digest.display()), &source];
        self.ask_registry("skopeo", &copy, image).with_context(|| format!("cannot push {image}"))?;
        Ok(document::read_text(&digest)?.trim().into())
    }

    /// Looks at the image that `pinned` names, or else `image`, and returns the name to pull it by. That is the tag for
    /// as long as the tag has the digest, because a pull by digest passes an ImageTagMirrorSet's mirrors by.
    pub fn resolve(&self, image: &ImageRef, pinned: Option<&ImageRef>) -> Result<(ImageRef, RemoteImage)> {
        match (self.inspect(image), pinned) {
            (Ok(remote), Some(pinned)) if pinned.digest() == Some(&remote.digest) => {
                Ok((image.clone(), remote))
            }
            (_, Some(pinned)) => Ok((pinned.clone(), self.inspect(pinned)?)),
            (remote, None) => Ok((image.clone(), remote?)),
        }
    }

    /// Pulls `source`, which must turn out to be the image that `pinned` names.
    pub fn fetch_as(&self, source: &ImageRef, pinned: &ImageRef) -> Result<()> {
        if is_here(pinned) {
            return Ok(());
        }
        let was_here = is_here(source);
        self.ask_registry("podman", &["pull", "--quiet"], source)
            .with_context(|| format!("cannot pull {source}"))?;
        if is_here(pinned) {
            return Ok(());
        }
        if !was_here {
            remove(source)?;
        }
        bail!("{source} was moved to another image while it was being pulled")
    }

    /// A tag is pulled again, since it may have moved, but a local copy will do if the pull fails.
    pub fn fetch(&self, image: &ImageRef) -> Result<()> {
        let is_here = is_here(image);
        if is_here && image.digest().is_some() {
            return Ok(());
        }
        match self.ask_registry("podman", &["pull", "--quiet"], image) {
            Err(error) if !is_here => Err(error.context(format!("cannot pull {image}"))),
            _ => Ok(()),
        }
    }
}

/// The tools refuse a tag beside a digest, which operators' related images have. The digest alone decides.
pub fn reference(image: &ImageRef) -> String {
    image.digest().and_then(|digest| image.pinned_to(digest).ok()).as_ref().unwrap_or(image).to_string()
}

fn podman(arguments: &[&str], image: &ImageRef) -> Result<String> {
    program::run(Command::new("podman").arg("image").args(arguments).arg(reference(image)))
}

pub fn is_here(image: &ImageRef) -> bool {
    podman(&["exists"], image).is_ok()
}

/// The image is mounted in the host's mount namespace, as CRI-O requires.
pub fn mount(image: &ImageRef) -> Result<PathBuf> {
    Ok(podman(&["mount"], image)?.trim().into())
}

pub fn unmount(image: &ImageRef) -> Result<()> {
    podman(&["unmount", "--force"], image).map(drop)
}

pub fn remove(image: &ImageRef) -> Result<()> {
    podman(&["rm"], image).map(drop)
}

/// One call answers for any number of images.
pub fn are_all_here<'a>(images: impl IntoIterator<Item = &'a ImageRef>) -> bool {
    let names = Vec::from_iter(images.into_iter().map(reference));
    let inspect = ["image", "inspect", "--format={{.Id}}"];
    names.is_empty() || program::run(Command::new("podman").args(inspect).args(names)).is_ok()
}

/// Lists the names of all images in the storage that podman and CRI-O share.
pub fn names() -> Result<Vec<String>> {
    #[derive(Deserialize)]
    struct Listed {
        #[serde(rename = "Names")]
        names: Option<Vec<String>>,
    }
    let listed = program::run(Command::new("podman").args(["image", "list", "--format=json"]))?;
    let listed: Vec<Listed> = serde_json::from_str(&listed).context("cannot read podman's list of images")?;
    Ok(listed.into_iter().filter_map(|it| it.names).flatten().collect())
}
