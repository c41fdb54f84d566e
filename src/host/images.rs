//! Handles container images through the host's podman and skopeo, which know its mirrors and its signature policy.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use backon::{BlockingRetryable, ExponentialBuilder};
use serde::Deserialize;
use sluice_api::kinds::upgrade::ImageRef;
use sluice_os::document;

use crate::program;

/// These errors are not retried, since asking again would get the same answer.
const FINAL: [&str; 7] = [
    "manifest unknown",
    "name unknown",
    "unauthorized",
    "authentication required",
    "denied",
    "no space left",
    "rejected",
];

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct RemoteImage {
    pub digest: String,
    pub architecture: String,
    pub labels: Option<BTreeMap<String, String>>,
    layers_data: Vec<ImageLayer>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct ImageLayer {
    size: u64,
}

impl RemoteImage {
    pub fn size(&self) -> u64 {
        self.layers_data.iter().fold(0, |sum, layer| sum.saturating_add(layer.size))
    }
}

#[derive(Clone)]
pub struct Images {
    pub auth_file: Option<PathBuf>,
    proxy: Vec<(String, String)>,
}

impl Images {
    /// Uses the node's pull secret and the cluster's proxy.
    pub fn of(root: &Path) -> Result<Self> {
        let proxy = document::read_if_present(&root.join("etc/mco/proxy.env"))?.unwrap_or_default();
        let proxy =
            proxy.lines().filter(|line| !line.starts_with('#')).filter_map(|line| line.split_once('='));
        Ok(Self {
            auth_file: Some(root.join("var/lib/kubelet/config.json")).filter(|path| path.exists()),
            proxy: proxy
                .map(|(key, value)| (key.trim().into(), value.trim().trim_matches('"').into()))
                .collect(),
        })
    }

    fn ask_registry(&self, program: &str, arguments: &[&str], image: &ImageRef) -> Result<String> {
        let ask = || {
            let mut command = Command::new(program);
            command.args(arguments).envs(self.proxy.clone());
            command.args(self.auth_file.iter().map(|path| format!("--authfile={}", path.display())));
            program::run(command.arg(format!("docker://{}", reference(image))))
        };
        let pauses = ExponentialBuilder::new().with_min_delay(Duration::from_secs(1)).with_max_times(4);
        ask.retry(pauses).when(|error| !FINAL.iter().any(|it| error.to_string().contains(it))).call()
    }

    fn inspect(&self, image: &ImageRef) -> Result<RemoteImage> {
        let read = || {
            anyhow::Ok(serde_json::from_str(&self.ask_registry(
                "skopeo",
                &["inspect", "--no-tags"],
                image,
            )?)?)
        };
        read().with_context(|| format!("cannot look at {image}"))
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
fn reference(image: &ImageRef) -> String {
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
