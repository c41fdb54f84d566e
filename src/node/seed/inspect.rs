//! `sluice seed inspect` shows a seed's labels, and matches them against what nodes have reported.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::Args;
use indicatif::HumanBytes;
use serde::Serialize;
use sluice_api::admin::NodeView;
use sluice_api::kinds::upgrade::ImageRef;
use sluice_api::kinds::upgrade::cpus::CpuLayout;
use sluice_api::name::{NodeId, PoolName};
use sluice_executors::upgrade::seed::info::{self, SeedInfo};
use sluice_host::images::Images;
use sluice_os::document;

use crate::exit::Exit;
use crate::flags::Global;
use crate::output::{fields, joined, or_dash, table};

#[derive(Args)]
pub struct Inspect {
    image: ImageRef,
    /// Also say which nodes of these pools it fits, and why not the others. The exit status is 1 unless it fits all
    #[arg(long, value_delimiter = ',', value_name = "A,B")]
    pools: Vec<PoolName>,
    /// Credentials for the registry [default: the node's pull secret, or those of `podman login`]
    #[arg(long, value_name = "FILE")]
    authfile: Option<PathBuf>,
}

/// A field is `None` where the seed's labels do not state it.
#[derive(Serialize)]
struct Summary {
    image: ImageRef,
    version: String,
    architecture: String,
    size_bytes: u64,
    cluster: String,
    ip_families: Vec<&'static str>,
    has_proxy: bool,
    has_fips: bool,
    has_user_ca_bundle: Option<bool>,
    release_registry: String,
    container_storage: String,
    recert_image: String,
    cpu_layout: Option<CpuLayout>,
    pod_mtu: Option<u32>,
    precached_images: Option<usize>,
    nodes: Vec<NodeFit>,
}

#[derive(Serialize)]
struct NodeFit {
    node: NodeId,
    pool: Option<PoolName>,
    fits: bool,
    reasons: Vec<String>,
    warnings: Vec<String>,
}

fn fit(seed: &SeedInfo, architecture: &str, node: NodeView) -> NodeFit {
    let site = node.facts.as_ref().and_then(|facts| facts.upgrade.site.as_ref());
    let reasons = match site {
        Some(site) => {
            let architecture = info::architecture_mismatch(architecture, &site.architecture);
            architecture.into_iter().chain(seed.mismatches(site)).collect()
        }
        None => vec!["it has not reported a single-node cluster; `sluice doctor --cluster` says more".into()],
    };
    let warnings = site.and_then(|site| seed.cpu_change(site)).into_iter().collect();
    NodeFit { node: node.id(), pool: node.pool, fits: reasons.is_empty(), reasons, warnings }
}

impl Inspect {
    pub async fn run(
        self,
        global: &Global,
        nodes_of: impl AsyncFnOnce(&[PoolName]) -> Result<Vec<NodeView>>,
    ) -> Result<Exit> {
        let nodes = if self.pools.is_empty() { Vec::new() } else { nodes_of(&self.pools).await? };
        let mut registry = Images::of(Path::new("/"))?;
        self.authfile.iter().try_for_each(|path| registry.log_in_with(&document::read_text(path)?))?;
        let remote = registry.inspect(&self.image)?;
        let seed = info::from_labels(&remote)?.context("the seed has no label that describes it")?;
        let summary = Summary {
            nodes: nodes.into_iter().map(|node| fit(&seed, &remote.architecture, node)).collect(),
            image: self
                .image
                .pinned_to(self.image.digest().unwrap_or(&remote.digest))
                .map_err(anyhow::Error::msg)?,
            size_bytes: remote.size(),
            architecture: remote.architecture,
            cluster: format!("{}.{}", seed.cluster_name, seed.base_domain).trim_matches('.').into(),
            ip_families: info::ip_families(seed.addresses()),
            version: seed.version,
            has_proxy: seed.has_proxy,
            has_fips: seed.has_fips,
            has_user_ca_bundle: seed.trust.map(|it| it.has_user_ca_bundle),
            release_registry: seed.release_registry,
            container_storage: seed.container_storage,
            recert_image: seed.recert_image_pull_spec,
            cpu_layout: seed.cpu_layout,
            pod_mtu: seed.pod_mtu,
            precached_images: seed.precached_images,
        };
        global.output.print(&summary, describe)?;
        Ok(Exit::done_if(summary.nodes.iter().all(|node| node.fits)))
    }
}

fn describe(seed: &Summary) -> String {
    let yes_or_no = |holds: bool| String::from(if holds { "yes" } else { "no" });
    let unstated = || "not in the labels; a prep checks it after the download".into();
    let head = fields([
        ("Image", seed.image.to_string()),
        ("Version", seed.version.clone()),
        ("Architecture", seed.architecture.clone()),
        ("Size", HumanBytes(seed.size_bytes).to_string()),
        ("Made from", seed.cluster.clone()),
        ("IP families", joined(&seed.ip_families)),
        ("Proxy", yes_or_no(seed.has_proxy)),
        ("FIPS", yes_or_no(seed.has_fips)),
        ("User CA bundle", or_dash(seed.has_user_ca_bundle.map(yes_or_no))),
        ("Release registry", seed.release_registry.clone()),
        ("Container storage", seed.container_storage.clone()),
        ("Recert", seed.recert_image.clone()),
        ("CPUs", seed.cpu_layout.as_ref().map_or_else(unstated, ToString::to_string)),
        ("Pod MTU", or_dash(seed.pod_mtu)),
        ("Images to precache", or_dash(seed.precached_images)),
    ]);
    let row = |it: &NodeFit| {
        let notes = Vec::from_iter(it.reasons.iter().chain(&it.warnings).map(String::as_str)).join("; ");
        vec![it.node.to_string(), or_dash(it.pool.as_ref()), yes_or_no(it.fits), notes]
    };
    match seed.nodes.is_empty() {
        true => head,
        false => {
            format!("{head}\n\n{}", table(["node", "pool", "fits", "notes"], seed.nodes.iter().map(row)))
        }
    }
}
