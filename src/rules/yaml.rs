//! Parses YAML and JSON into values, within limits. An error never quotes the text, which may hold a credential.

use std::collections::HashMap;

use anyhow::{Context, Result, anyhow, bail, ensure};
use saphyr_parser::{Event, Parser, ScalarStyle, StrInput};

use crate::value::{Text, Value};

const MAX_DEPTH: usize = 200;
/// Anchors and aliases may copy this many bytes in one file. `oc` writes none.
const MAX_COPIED: usize = 4 << 20;

pub fn documents(text: &str) -> Result<Vec<Value>> {
    read(text, 0)
}

/// Parses a part of a file, in which there may be no anchor. The limit on copies holds for the file as a whole.
pub fn without_anchors(text: &str) -> Result<Vec<Value>> {
    read(text, MAX_COPIED)
}

fn read(text: &str, copied: usize) -> Result<Vec<Value>> {
    let parser = Parser::new_from_str(text.trim_start_matches('\u{feff}'));
    let mut reader =
        Reader { parser, anchors: HashMap::new(), copied, items: Vec::new(), entries: Vec::new() };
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
    /// The open lists and maps gather their contents on these stacks, so that each is allocated once.
    items: Vec<Value>,
    entries: Vec<(Text, Value)>,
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
        let first = self.items.len();
        loop {
            match self.next()? {
                Event::SequenceEnd => return Ok(Value::List(self.items.drain(first..).collect())),
                event => {
                    let item = self.value(event, depth + 1)?;
                    self.items.push(item);
                }
            }
        }
    }

    fn map(&mut self, depth: usize) -> Result<Value> {
        let first = self.entries.len();
        loop {
            let key = match self.next()? {
                Event::MappingEnd if self.entries[first..].is_sorted_by(|a, b| a.0 < b.0) => {
                    return Ok(Value::Map(self.entries.drain(first..).collect()));
                }
                Event::MappingEnd => return Ok(Value::map(self.entries.split_off(first))),
                Event::Scalar(key, ..) => Text::from(&*key),
                _ => bail!("a key is not a string"),
            };
            let event = self.next()?;
            let value = self.value(event, depth + 1)?;
            // Field sets are half of a modern must-gather, and only their managers are compared.
            if key != "fieldsV1" {
                self.entries.push((key, value));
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
