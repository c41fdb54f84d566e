//! `sluice demo skew` reads these two must-gathers. They are made up, and hold only what the demo is about.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};

macro_rules! of_both {
    ($($path:literal),*) => {
        [$(of_both!(@ "fresh/", $path), of_both!(@ "updated/", $path)),*]
    };
    (@ $side:literal, $path:literal) => {
        (concat!($side, $path), include_str!(concat!("../../examples/must-gather/", $side, $path)))
    };
}

/// Makes the folders `fresh` and `updated`.
pub fn write(dir: &Path) -> Result<()> {
    for (path, text) in of_both!(
        "cluster-scoped-resources/config.openshift.io/clusterversions.yaml",
        "cluster-scoped-resources/config.openshift.io/infrastructures.yaml",
        "cluster-scoped-resources/core/nodes.yaml",
        "namespaces/openshift-kube-apiserver/core/configmaps.yaml",
        "namespaces/openshift-kube-apiserver/core/secrets.yaml"
    ) {
        let path = dir.join(path);
        fs::create_dir_all(path.with_file_name(""))
            .and_then(|()| fs::write(&path, text))
            .with_context(|| format!("cannot write {}", path.display()))?;
    }
    Ok(())
}
