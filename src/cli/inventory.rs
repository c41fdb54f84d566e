//! This module reads the CSV file of `sluice node approve -f`.

use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use sluice_api::name::NodeId;
use sluice_api::trust::Approval;
use sluice_os::document;

const MAX_MIB: u64 = 8;
const COLUMNS: [&str; 4] = ["cluster", "node", "fingerprint", "labels"];

pub fn read(path: &Path) -> Result<Vec<Approval>> {
    parse(&document::read_text_up_to(path, MAX_MIB)?)
        .with_context(|| format!("{} was not used", path.display()))
}

/// Columns are found by name, and others are ignored, so a site's own inventory can be given as it is.
fn parse(text: &str) -> Result<Vec<Approval>> {
    let mut reader = csv::ReaderBuilder::new();
    reader.has_headers(false).flexible(true).trim(csv::Trim::All).comment(Some(b'#'));
    let rows = reader.from_reader(text.as_bytes()).into_records().collect::<Result<Vec<_>, _>>()?;
    let mut rows = rows.iter().filter(|row| row.iter().any(|cell| !cell.is_empty()));
    let header = rows.next().context("it is empty")?;
    let column = |name: &str| {
        let places: Vec<usize> =
            (0..header.len()).filter(|at| header[*at].eq_ignore_ascii_case(name)).collect();
        ensure!(places.len() < 2, "it has two columns called {name}");
        Ok(places.first().copied())
    };
    let [cluster, node, key, labels] = COLUMNS.map(column);
    let (Some(cluster), Some(node), Some(key), labels) = (cluster?, node?, key?, labels?) else {
        bail!("its first row must name the columns, with commas between them: {}", COLUMNS.join(","));
    };
    let approvals = rows.map(|row| {
        let cell = |at: usize| row.get(at).unwrap_or_default();
        let approval = || {
            if row.iter().skip(header.len()).any(|cell| !cell.is_empty()) {
                return Err("it has more cells than the first row; put quotes round a list of labels".into());
            }
            Ok(Approval {
                issued_by: None,
                node: NodeId { cluster: cell(cluster).parse()?, name: cell(node).parse()? },
                key: cell(key).parse()?,
                labels: labels.map_or("", cell).replace([';', '\n'], ",").parse()?,
            })
        };
        // The reader's own line count is one short after a CRLF.
        let before = row
            .position()
            .and_then(|at| text.get(..usize::try_from(at.byte()).ok()? + 1))
            .unwrap_or_default();
        approval().map_err(|error: String| anyhow!("line {}: {error}", before.matches('\n').count() + 1))
    });
    let approvals = approvals.collect::<Result<Vec<_>>>()?;
    ensure!(!approvals.is_empty(), "it lists no node");
    Ok(approvals)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_spreadsheets_export_reads_like_a_clean_file() {
        let key = "ab".repeat(32);
        let clean =
            parse(&format!("cluster,node,fingerprint,labels\nx,n1,sha256:{key},\"a=1,b=2\"\n")).unwrap();
        let export = format!(
            "Site, Node ,Cluster,Labels,Fingerprint,\r\n,,,,,\r\nLyon,n1,x,a=1; b=2,{},\r\n\r\n",
            key.to_uppercase()
        );
        assert_eq!(parse(&export).unwrap(), clean);
    }

    #[test]
    fn a_bad_row_is_named_by_its_line() {
        let header = "cluster,node,fingerprint,labels";
        for end in ["\n", "\r\n"] {
            assert!(
                parse(&format!("{header}{end}x,n1,abc,{end}"))
                    .unwrap_err()
                    .to_string()
                    .starts_with("line 2: a fingerprint")
            );
        }
        assert!(
            parse(&format!("{header}\nx,n1,{},a=1,b=2", "ab".repeat(32)))
                .unwrap_err()
                .to_string()
                .contains("quotes")
        );
        assert!(parse("cluster;node;fingerprint\n").unwrap_err().to_string().contains("commas"));
    }
}
