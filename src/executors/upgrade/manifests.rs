//! This module reads the manifests that users keep in ConfigMaps, and sorts them into the waves that apply them.

use std::collections::BTreeMap;

use anyhow::{Context, Result, anyhow, ensure};
use serde_json::Value;
use sluice_api::kinds::upgrade::ObjectRef;
use sluice_openshift::objects::Objects;
use sluice_openshift::resources::kubernetes::ConfigMap;
use sluice_openshift::resources::{self, Manifest};

const WAVE: &str = "lca.openshift.io/apply-wave";

pub type Waves = Vec<Vec<Value>>;

pub async fn read(api: &Objects, maps: &[ObjectRef]) -> Result<Vec<Value>> {
    let mut objects = Vec::new();
    for map in maps {
        let found = api.namespaced::<ConfigMap>(&map.namespace).get(&map.name).await?;
        let before = objects.len();
        for (key, documents) in &found.data {
            objects.extend(
                parse(documents).with_context(|| format!("cannot use {key} in the ConfigMap {map}"))?,
            );
        }
        // An export that went wrong must not pass for an application that needs no backup.
        ensure!(objects.len() > before, "the ConfigMap {map} holds no object");
    }
    Ok(objects)
}

fn parse(documents: &str) -> Result<Vec<Value>> {
    // Numbers are read as kubectl reads them, so that a file mode of 0644 is octal.
    let options = serde_saphyr::options! { legacy_octal_numbers: true };
    // The parser's own message is dropped, because it would quote lines that may hold a secret.
    let documents: Vec<Value> =
        serde_saphyr::from_multiple_with_options(documents, options).map_err(|error| {
            anyhow!(
                "it is not YAML{}",
                error.location().map(|it| format!(" at line {}", it.line())).unwrap_or_default()
            )
        })?;
    let unlisted = |mut document: Value| match document.get_mut("items").map(Value::take) {
        Some(Value::Array(items)) => items,
        _ => vec![document],
    };
    let objects: Vec<Value> = documents.into_iter().filter(|it| !it.is_null()).flat_map(unlisted).collect();
    for object in &objects {
        let Manifest { api_version, kind, metadata, .. } = resources::parse(object);
        // serde would also fill a struct from a list, and a list cannot be edited as a map.
        let is_whole = object["metadata"].is_object()
            && [&api_version, &kind, &metadata.name].iter().all(|it| !it.is_empty());
        ensure!(is_whole, "an object lacks apiVersion, kind or metadata.name");
        let are_maps =
            [&metadata.labels, &metadata.annotations].iter().all(|it| it.is_null() || it.is_object());
        ensure!(are_maps, "the labels or annotations of {} are not a map", metadata.name);
    }
    Ok(objects)
}

/// The waves are in order of their numbers, and objects that name no wave come last.
pub fn in_waves(objects: impl IntoIterator<Item = Value>) -> Result<Waves> {
    let mut waves: BTreeMap<i64, Vec<Value>> = BTreeMap::new();
    for mut object in objects {
        let Manifest { metadata, .. } = resources::parse(&object);
        let wave = match &metadata.annotations[WAVE] {
            Value::Null => None,
            given => {
                let wave = given.as_i64().or(given.as_str().and_then(|it| it.trim().parse().ok()));
                Some(wave.with_context(|| format!("the {WAVE} of {} is not a whole number", metadata.name))?)
            }
        };
        // The API takes only text in an annotation, and people leave out the quotes.
        if let Some(wave) = wave {
            object["metadata"]["annotations"][WAVE] = wave.to_string().into();
        }
        waves.entry(wave.unwrap_or(i64::MAX)).or_default().push(object);
    }
    Ok(waves.into_values().collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn object(name: &str, wave: &str) -> String {
        format!(
            "apiVersion: v1\nkind: ConfigMap\nmetadata:\n  name: {name}\n  annotations:\n    {WAVE}: {wave}\n"
        )
    }

    #[test]
    fn waves_go_by_number_however_the_file_was_saved() {
        let text = [object("last", ""), object("ten", "\"10\""), object("two", "2"), "# nothing\n".into()]
            .join("---\n");
        for text in [format!("\u{feff}{}", text.replace('\n', "\r\n")), text] {
            let waves = in_waves(parse(&text).unwrap()).unwrap();
            assert_eq!(
                waves.iter().map(|wave| &wave[0]["metadata"]["name"]).collect::<Vec<_>>(),
                ["two", "ten", "last"]
            );
            assert_eq!(waves[0][0]["metadata"]["annotations"][WAVE], "2");
        }
    }

    #[test]
    fn numbers_mean_what_they_do_to_kubectl() {
        let objects =
            parse(&(object("a", "1") + "spec: {mode: 0644, port: 644, zero: 0, text: \"0644\"}")).unwrap();
        assert_eq!(
            objects[0]["spec"],
            serde_json::json!({"mode": 420, "port": 644, "zero": 0, "text": "0644"})
        );
    }

    #[test]
    fn lists_in_place_of_maps_are_refused() {
        for text in ["[v1, Secret, {name: a}]", "{apiVersion: v1, kind: Secret, metadata: [a]}"] {
            assert!(parse(text).unwrap_err().to_string().contains("lacks apiVersion"), "{text}");
        }
    }

    #[test]
    fn an_error_does_not_quote_the_text() {
        let error = parse("kind: Secret\nstringData: {a: hunter2\n  b: [").unwrap_err().to_string();
        assert!(error.contains("not YAML at line") && !error.contains("hunter2"), "{error}");
    }
}
