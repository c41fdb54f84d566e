//! Manifests that users keep in ConfigMaps, and the waves that they are applied in.

use std::collections::BTreeMap;

use anyhow::{Context, Result, anyhow, ensure};
use serde_json::Value;
use sluice_api::kinds::upgrade::ObjectRef;
use sluice_openshift::objects::{Objects, name, text};

use super::site;

const WAVE: &str = "lca.openshift.io/apply-wave";
/// The seed decides these, and another would start a second update in the middle of the trial.
const REFUSED: [&str; 4] = ["MachineConfig", "Subscription", "InstallPlan", "ClusterServiceVersion"];

pub type Waves = Vec<Vec<Value>>;

pub async fn read(api: &Objects, maps: &[ObjectRef]) -> Result<Vec<Value>> {
    let mut objects = Vec::new();
    for map in maps {
        let found = api.get(&site::core(&map.namespace, "configmaps"), &map.name).await?;
        let before = objects.len();
        for (key, documents) in found["data"].as_object().into_iter().flatten() {
            objects.extend(
                parse(text(documents)).with_context(|| format!("cannot use {key} in the ConfigMap {map}"))?,
            );
        }
        // An export that went wrong must not pass for an application that needs no backup.
        ensure!(objects.len() > before, "the ConfigMap {map} holds no object");
    }
    Ok(objects)
}

fn parse(documents: &str) -> Result<Vec<Value>> {
    // As kubectl does, so that a file mode of 0644 means what it says.
    let options = serde_saphyr::options! { legacy_octal_numbers: true };
    // The parser's own message would quote lines that may hold a secret.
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
        let is_whole = [text(&object["apiVersion"]), text(&object["kind"]), name(object)]
            .iter()
            .all(|it| !it.is_empty());
        ensure!(is_whole, "an object lacks apiVersion, kind or metadata.name");
        let mut maps = ["labels", "annotations"].iter().map(|key| &object["metadata"][key]);
        ensure!(
            maps.all(|it| it.is_null() || it.is_object()),
            "the labels or annotations of {} are not a map",
            name(object)
        );
    }
    Ok(objects)
}

/// By number, with the objects that name no wave last.
pub fn in_waves(objects: impl IntoIterator<Item = Value>) -> Result<Waves> {
    let mut waves: BTreeMap<i64, Vec<Value>> = BTreeMap::new();
    for mut object in objects {
        let wave = match &object["metadata"]["annotations"][WAVE] {
            Value::Null => None,
            given => {
                let wave = given.as_i64().or(text(given).trim().parse().ok());
                Some(wave.with_context(|| format!("the {WAVE} of {} is not a whole number", name(&object)))?)
            }
        };
        // The API takes only text there, and people leave out the quotes.
        if let Some(wave) = wave {
            object["metadata"]["annotations"][WAVE] = wave.to_string().into();
        }
        waves.entry(wave.unwrap_or(i64::MAX)).or_default().push(object);
    }
    Ok(waves.into_values().collect())
}

/// In the order in which the first boot is to apply them.
pub async fn extra(api: &Objects, maps: &[ObjectRef]) -> Result<Vec<Value>> {
    let objects = read(api, maps).await?;
    for object in &objects {
        let kind = text(&object["kind"]);
        ensure!(
            !REFUSED.contains(&kind),
            "the extra manifest {} is a {kind}, which has to come with the seed",
            name(object)
        );
    }
    Ok(in_waves(objects)?.concat())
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
            assert_eq!(waves.iter().map(|wave| name(&wave[0])).collect::<Vec<_>>(), ["two", "ten", "last"]);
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
    fn an_error_does_not_quote_the_text() {
        let error = parse("kind: Secret\nstringData: {a: hunter2\n  b: [").unwrap_err().to_string();
        assert!(error.contains("not YAML at line") && !error.contains("hunter2"), "{error}");
    }
}
