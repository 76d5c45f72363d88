//! Models whose markup we don't know: all that they write is content.

use super::{Format, effort};

pub(super) static VARIANTS: &[&dyn Format] = &[&Plain];

pub(super) struct Plain;

impl Format for Plain {
    fn name(&self) -> &'static str {
        "plain"
    }

    fn owns_template(&self, _template: &str) -> bool {
        true
    }

    fn owns_name(&self, _name: &str) -> bool {
        false
    }

    fn efforts(&self) -> &'static [&'static str] {
        effort::SCALE
    }
}
