//! Models without markup: all that they write is content.

use super::Format;

pub(super) struct Plain;

impl Format for Plain {
    fn name(&self) -> &'static str {
        "plain"
    }

    fn owns_template(&self, _template: &str) -> bool {
        true
    }

    fn owns_name(&self, _name: &str) -> bool {
        true
    }
}
