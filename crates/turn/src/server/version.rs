//! Servers' version numbers, which are Python's and not SemVer's.

use std::fmt;

/// The numbers at the start of a version such as `0.5.9.post1` or `0.17.0rc2+cu128`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Version(pub(super) u32, pub(super) u32, pub(super) u32);

impl Version {
    /// `None` for a build from a checkout without tags, which calls itself `0.0.0` or `0.1.dev123` whatever its age.
    pub(super) fn read(text: &str) -> Option<Self> {
        let mut numbers = text.split('.').map(leading_number);
        let version = Self(numbers.next()??, numbers.next()??, numbers.next()??);
        (version > Self(0, 0, 0)).then_some(version)
    }
}

fn leading_number(text: &str) -> Option<u32> {
    text.split(|character: char| !character.is_ascii_digit()).next()?.parse().ok()
}

impl fmt::Display for Version {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self(major, minor, patch) = self;
        write!(formatter, "{major}.{minor}.{patch}")
    }
}
