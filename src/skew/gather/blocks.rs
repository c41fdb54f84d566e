//! Most of a must-gather's bytes are in objects' `spec` and `data`, and most of those recur: a CA bundle in each
//! namespace, a CRD in both clusters. Each such block is parsed once, and kept in memory once.

use std::collections::HashMap;
use std::sync::{Mutex, PoisonError};

use sluice_rules::value::Value;
use sluice_rules::yaml;
use twox_hash::XxHash3_128;

const KEYS: [&str; 2] = ["data", "spec"];
/// A smaller block costs less to parse again than to look up.
const SMALLEST: usize = 256;

/// The blocks are keyed by the hashes of their text.
#[derive(Default)]
pub struct Blocks(Mutex<HashMap<u128, Value>>);

impl Blocks {
    /// Gives the documents of a file that is laid out as `oc` writes it. Any surprise
    /// gives `None`, and the file is then to be parsed whole.
    pub fn parse(&self, text: &str, is_list: bool) -> Option<Vec<Value>> {
        let (rest, mut blocks) = self.cut(text, if is_list { 2 } else { 0 })?;
        let mut documents = yaml::without_anchors(&rest).ok()?;
        for document in &mut documents {
            let bodies = match is_list {
                true => document.get_mut("items")?.items_mut(),
                false => std::slice::from_mut(document),
            };
            for body in bodies {
                for key in KEYS {
                    if let Some(block) = blocks.remove(body.get(key).as_str()) {
                        *body.get_mut(key)? = block;
                    }
                }
            }
        }
        // A marker that is left over was inside some other value.
        blocks.is_empty().then_some(documents)
    }

    /// Puts a marker in the place of each large block whose key has this indent.
    fn cut(&self, text: &str, indent: usize) -> Option<(String, HashMap<String, Value>)> {
        let (mut rest, mut blocks, mut lines) =
            (String::new(), HashMap::new(), super::lines(text).peekable());
        let indent_of = |line: &str| line.bytes().take_while(|byte| *byte == b' ').count();
        let mut at = 0;
        while let Some(line) = lines.next() {
            let (start, key) = (at, line.strip_suffix(":\n").filter(|_| indent_of(line) == indent));
            at += line.len();
            if key.is_some_and(|key| KEYS.contains(&&key[indent..])) {
                while let Some(inner) =
                    lines.next_if(|it| indent_of(it) > indent || it.trim_ascii().is_empty())
                {
                    at += inner.len();
                }
            }
            match &text[start + line.len()..at] {
                block if block.len() >= SMALLEST => {
                    let hash = XxHash3_128::oneshot(block.as_bytes());
                    let marker = format!("{hash:x}-{}", blocks.len());
                    rest.extend([line.trim_end(), " ", &marker, "\n"]);
                    blocks.insert(marker, self.block(hash, block)?);
                }
                _ => rest.push_str(&text[start..at]),
            }
        }
        Some((rest, blocks))
    }

    fn block(&self, hash: u128, text: &str) -> Option<Value> {
        let known = || self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(block) = known().get(&hash) {
            return Some(block.clone());
        }
        let [block @ Value::Map(_)] = <[Value; 1]>::try_from(yaml::without_anchors(text).ok()?).ok()? else {
            return None;
        };
        Some(known().entry(hash).or_insert(block).clone())
    }
}

#[test]
fn a_file_reads_as_it_would_whole_or_is_left_to_be_read_whole() {
    let long = "x".repeat(SMALLEST);
    for (text, is_list, is_cut) in [
        (format!("data:\n  a: |+\n    {long}\n\n  b: |2\n     c\n\nkind: A\n"), false, true),
        (
            format!("items:\n- a: 1\n  spec:\n    b: {long}\n- a: 2\n  spec:\n    b: {long}\nkind: List\n"),
            true,
            true,
        ),
        (format!("spec:\n  a: {long}\n---\nspec:\n  a: {long}\n"), false, true),
        (format!("items:\n- a: 1\nnote: |\n  spec:\n    b: {long}\n"), true, false),
        (format!("a: \"b\nspec:\n  c: {long}\nd\"\n"), false, false),
        (format!("spec:\n  a: {long}\n# A remark.\n  b: c\n"), false, false),
        (format!("spec:\n  a: &x {long}\nb: *x\n"), false, false),
        (format!("spec:\n  a: {long}\nspec:\n  b: {long}\n"), false, false),
        (format!("spec:\n  a: [{long}\nkind: A\n"), false, false),
    ] {
        let expected = yaml::documents(&text).ok().filter(|_| is_cut);
        assert_eq!(
            (Blocks::default().parse(&text, is_list), is_cut),
            (expected.clone(), expected.is_some()),
            "{text}"
        );
    }
}
