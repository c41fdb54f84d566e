//! Takes out of a file, before it is parsed, the bulk that is never compared. It knows only the layout that `oc`
//! writes. Any other passes through, and is merely slower. Line numbers stay as they are.

use std::borrow::Cow;

use sluice_rules::layout::Collection;

/// This much of a Secret's value is enough to tell that it differs.
const TAIL: usize = 64;

pub fn abridge<'a>(text: &'a str, collection: &Collection) -> Cow<'a, str> {
    let has_secrets = collection.group.is_empty() && collection.resource == "secrets";
    if !has_secrets && memchr::memmem::find(text.as_bytes(), b" fieldsV1:\n").is_none() {
        return text.into();
    }
    let mut kept = String::with_capacity(if has_secrets { 0 } else { text.len() });
    // This holds the key whose block the line is in, and that key's indent.
    let mut block = None;
    for line in super::lines(text) {
        let content = &line[line.bytes().take_while(|byte| *byte == b' ').count()..];
        let indent = line.len() - content.len();
        block = block.filter(|(_, outer)| indent > *outer);
        match (block, content) {
            (Some(("fieldsV1:\n", _)), _) if line.ends_with('\n') => kept.push('\n'),
            (Some(("data:\n", _)), _) => kept.extend(shortened(line).unwrap_or([line, "", ""])),
            _ => {
                // An object's own fields are indented by 0, or by 2 in a List.
                if matches!((content, indent), ("fieldsV1:\n", 4 | 6))
                    || has_secrets && matches!((content, indent), ("data:\n", 0 | 2))
                {
                    block = Some((content, indent));
                }
                kept.push_str(line);
            }
        }
    }
    kept.into()
}

fn shortened(line: &str) -> Option<[&str; 3]> {
    let (key, value) = line.split_once(": ")?;
    let tail = value.get(value.len().checked_sub(TAIL)?..)?;
    let is_base64 = |c: char| c.is_ascii_alphanumeric() || matches!(c, '+' | '/' | '=' | '\n');
    (value.starts_with(is_base64) && tail.chars().all(is_base64)).then_some([key, ": ", tail])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_field_sets_and_the_values_of_secrets_are_taken_out() {
        let (long, tail) = ("A".repeat(200), "A".repeat(TAIL - 1));
        let text = |value: &str, fields: &str| {
            format!(
                "data:\n  a: {value}\n  b: \"{long}\"\nmetadata:\n  name: {long}\n  managedFields:\n  - time: t\n    \
                 fieldsV1:\n{fields}\n    manager: m\n"
            )
        };
        let abridged = |resource| {
            abridge(&text(&long, "      f:data: {}"), &Collection::new("n", "core", resource)).into_owned()
        };
        assert_eq!(abridged("secrets"), text(&tail, ""));
        assert_eq!(abridged("configmaps"), text(&long, ""));
    }
}
