//! Parses YAML and JSON into values, within limits. An error never quotes the text, which may hold a credential.

use std::collections::HashMap;

use anyhow::{Context, Result, anyhow, bail, ensure};
use saphyr_parser::{Event, Parser, ScalarStyle, StrInput};

use crate::value::{Text, Value};

const MAX_DEPTH: usize = 200;
/// Anchors and aliases may copy this many bytes in one file. `oc` writes none.
const MAX_COPIED: usize = 4 << 20;

pub fn documents(text: &str) -> Result<Vec<Value>> {
    let parser = Parser::new_from_str(text.trim_start_matches('\u{feff}'));
    let mut reader = Reader { parser, anchors: HashMap::new(), copied: 0 };
    let mut documents = Vec::new();
    loop {
        match reader.next()? {
            Event::StreamEnd => return Ok(documents),
            Event::StreamStart | Event::DocumentStart(..) | Event::DocumentEnd => {}
            event => documents.push(reader.value(event, 0)?),
        }
    }
}

struct Reader<'a> {
    parser: Parser<'a, StrInput<'a>>,
    anchors: HashMap<usize, Value>,
    copied: usize,
}

impl<'a> Reader<'a> {
    fn next(&mut self) -> Result<Event<'a>> {
        match self.parser.next_event().context("it ends early")? {
            Ok((event, _)) => Ok(event),
            Err(error) => Err(anyhow!("it is not valid YAML at line {}", error.marker().line())),
        }
    }

    fn value(&mut self, event: Event<'a>, depth: usize) -> Result<Value> {
        ensure!(depth <= MAX_DEPTH, "it nests deeper than the limit of {MAX_DEPTH} levels");
        let (value, anchor) = match event {
            Event::Scalar(text, ScalarStyle::Plain, anchor, _) if matches!(&*text, "" | "~" | "null") => {
                (Value::Null, anchor)
            }
            Event::Scalar(text, _, anchor, _) => (Value::text(&*text), anchor),
            Event::SequenceStart(anchor, ..) => (self.list(depth)?, anchor),
            Event::MappingStart(anchor, ..) => (self.map(depth)?, anchor),
            Event::Alias(anchor) => {
                let value = self.anchors.get(&anchor).context("an alias refers to itself")?;
                count_copy(value, depth, &mut self.copied)?;
                return Ok(value.clone());
            }
            _ => bail!("it ends early"),
        };
        if anchor != 0 {
            count_copy(&value, depth, &mut self.copied)?;
            self.anchors.insert(anchor, value.clone());
        }
        Ok(value)
    }

    fn list(&mut self, depth: usize) -> Result<Value> {
        let mut items = Vec::new();
        loop {
            match self.next()? {
                Event::SequenceEnd => return Ok(Value::List(items)),
                event => items.push(self.value(event, depth + 1)?),
            }
        }
    }

    fn map(&mut self, depth: usize) -> Result<Value> {
        let mut entries = Vec::new();
        loop {
            let key = match self.next()? {
                Event::MappingEnd => return Ok(Value::map(entries)),
                Event::Scalar(key, ..) => Text::from(&*key),
                _ => bail!("a key is not a string"),
            };
            let event = self.next()?;
            let value = self.value(event, depth + 1)?;
            // Field sets are half of a modern must-gather, and only their managers are compared.
            if key != "fieldsV1" {
                entries.push((key, value));
            }
        }
    }
}

fn count_copy(value: &Value, depth: usize, copied: &mut usize) -> Result<()> {
    *copied += size_of::<Value>() + value.as_str().len();
    ensure!(*copied <= MAX_COPIED, "its aliases expand beyond the limit of {} MiB", MAX_COPIED >> 20);
    ensure!(depth <= MAX_DEPTH, "it nests deeper than the limit of {MAX_DEPTH} levels");
    value.items().iter().try_for_each(|item| count_copy(item, depth + 1, copied))?;
    value.entries().iter().try_for_each(|(key, item)| {
        *copied += key.len();
        count_copy(item, depth + 1, copied)
    })
}
