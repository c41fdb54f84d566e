//! A listing is a table's search, filters, order and page. All of it is in the URL, so a view can be reloaded or shared.

use std::collections::BTreeMap;

use maud::{Markup, html};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;

const PAGE: usize = 100;

#[derive(Deserialize)]
#[serde(transparent)]
pub struct Listing(BTreeMap<String, String>);

impl Listing {
    pub fn get(&self, key: &str) -> &str {
        self.0.get(key).map_or("", |value| value.trim())
    }

    /// Gives the query of this listing with one key changed. Any change but that of the page leads to the first page.
    fn with(&self, key: &str, value: &str) -> String {
        let kept = self.0.iter().map(|(key, value)| (key.as_str(), value.as_str()));
        let pairs = kept.filter(|(own, _)| ![key, "page"].contains(own)).chain([(key, value)]);
        let encoded = |text| utf8_percent_encode(text, NON_ALPHANUMERIC);
        Vec::from_iter(pairs.map(|(key, value)| format!("{}={}", encoded(key), encoded(value)))).join("&")
    }

    pub fn finds(&self, text: &str) -> bool {
        text.to_lowercase().contains(&self.get("find").to_lowercase())
    }

    pub fn allows(&self, filter: &str, value: &str) -> bool {
        ["", value].contains(&self.get(filter))
    }

    /// `key` takes the column's title in lower case. With no column chosen, the items keep their order.
    pub fn sort<T, K: Ord>(&self, items: &mut [T], key: impl Fn(&T, &str) -> K) {
        match (self.get("sort"), self.get("sort").strip_prefix('-')) {
            ("", _) => (),
            (_, Some(column)) => items.sort_by_cached_key(|item| std::cmp::Reverse(key(item, column))),
            (column, None) => items.sort_by_cached_key(|item| key(item, column)),
        }
    }

    /// A value from the URL is offered even if nothing has it any more, so the filter that is in force always shows.
    pub fn choice(&self, title: &str, values: impl IntoIterator<Item = String>) -> Markup {
        let (name, mut values) = (title.to_lowercase(), Vec::from_iter(values));
        let chosen = self.get(&name);
        values
            .extend((!chosen.is_empty() && !values.iter().any(|it| it == chosen)).then(|| chosen.to_owned()));
        html! { label { (title) select name=(name) {
            option value="" { "Any" }
            @for value in &values { option data-key=(value) selected[value == chosen] { (value) } }
        } } }
    }

    pub fn filters(&self, hint: &str, choices: Markup) -> Markup {
        html! { form.filters #filters {
            label { "Search" input type="search" name="find" value=(self.get("find")) placeholder=(hint); }
            (choices)
            input type="hidden" name="sort" value=(self.get("sort"));
            button { "Filter" }
        } }
    }

    fn heading(&self, title: &str) -> Markup {
        let (up, sort) = (title.to_lowercase(), self.get("sort"));
        let down = format!("-{up}");
        let order = (sort == up).then_some("ascending").or((sort == down).then_some("descending"));
        html! { th scope="col" aria-sort=[order] {
            button.link data-query=(self.with("sort", if sort == up { &down } else { &up })) { (title) }
        } }
    }

    /// A page past the end shows the last one, since a live list can shrink.
    pub fn table<T>(
        &self,
        columns: &[&str],
        sortable: &[&str],
        items: &[T],
        row: impl Fn(&T) -> Markup,
    ) -> Markup {
        let pages = items.len().div_ceil(PAGE).max(1);
        let page = self.get("page").parse().unwrap_or(1).clamp(1, pages);
        let turns = [("First", 1), ("Previous", page - 1), ("Next", page + 1), ("Last", pages)];
        html! {
            div.scroll #rows tabindex="0" { table {
                thead { tr { @for title in columns {
                    @if sortable.contains(title) { (self.heading(title)) } @else { th scope="col" { (title) } }
                } } }
                tbody { @for item in items.iter().skip((page - 1) * PAGE).take(PAGE) { (row(item)) } }
            } }
            @if items.is_empty() { p.quiet { "Nothing matches." } }
            @if pages > 1 {
                div.pages #pages {
                    span role="status" { "Page " (page) " of " (pages) }
                    @for (label, to) in turns {
                        @let to = to.clamp(1, pages);
                        button aria-label={ (label) " page" } aria-disabled=[(to == page).then_some("true")]
                            data-query=(self.with("page", &to.to_string())) { (label) }
                    }
                }
            }
        }
    }
}
