//! Models whose markup we don't know: all that they write is content.

use super::{Format, effort};

pub(super) static VARIANTS: &[&dyn Format] = &[&Plain::Unknown, &Plain::Hy4, &Plain::Mistral];

/// The templates of Hy4 and Mistral Large 4 refuse some efforts.
#[derive(PartialEq)]
pub(super) enum Plain {
    Unknown,
    Hy4,
    Mistral,
}

impl Format for Plain {
    fn name(&self) -> &'static str {
        "plain"
    }

    fn owns_template(&self, _template: &str) -> bool {
        *self == Self::Unknown
    }

    fn owns_name(&self, name: &str) -> bool {
        match self {
            Self::Unknown => false,
            Self::Hy4 => name.contains("hy4"),
            Self::Mistral => name.contains("mistral-large-4"),
        }
    }

    fn efforts(&self) -> &'static [&'static str] {
        match self {
            Self::Unknown => effort::SCALE,
            Self::Hy4 => &["high", "max"],
            Self::Mistral => effort::USUAL,
        }
    }
}
