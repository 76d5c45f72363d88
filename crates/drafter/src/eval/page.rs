//! Reports as pages with no script and nothing to fetch.

use minijinja::{Environment, value::Serde};
use serde_json::Value;

/// Fills in a template, which escapes every value. `head` is added to them: the style, and the content policy.
pub(crate) fn render(template: &str, mut values: Value) -> String {
    values["head"] = include_str!("head.html").into();
    let mut environment = Environment::new();
    environment.add_filter("fixed", |number: f64, places: usize| format!("{number:.places$}"));
    environment.add_filter("percent", |share: f64| format!("{:.1}%", 100.0 * share));
    // The name's ending turns escaping on.
    let rendered = environment.render_named_str("page.html", template, Serde(values));
    rendered.expect("the page's template fits its values")
}
