//! Rates, their intervals, and whether two of them differ.

use std::{
    fmt,
    iter::Sum,
    ops::{Add, Index, IndexMut},
};

use serde::{Deserialize, Serialize, ser::SerializeStruct};

/// A difference is stated if chance would give it less often than this.
const SUPPORTED: f64 = 0.01;
/// The bar is higher where a difference alone makes a fault, since a healthy server must never get one.
const BEYOND_DOUBT: f64 = 0.0001;
/// A difference is worth more trials from here on.
const SUGGESTIVE: f64 = 0.15;

/// How often something happened.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(try_from = "SavedRate")]
pub(crate) struct Rate {
    pub(crate) count: u32,
    pub(crate) trials: u32,
}

#[derive(Deserialize)]
struct SavedRate {
    count: u32,
    trials: u32,
}

/// The shares that a rate's counts leave plausible.
#[derive(Clone, Copy)]
pub(crate) struct Interval {
    pub(crate) low: f64,
    pub(crate) high: f64,
}

impl TryFrom<SavedRate> for Rate {
    type Error = &'static str;

    fn try_from(SavedRate { count, trials }: SavedRate) -> Result<Self, Self::Error> {
        if count > trials {
            return Err("a count is above its trials");
        }
        Ok(Self { count, trials })
    }
}

/// How well counts show that one rate is above another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Support {
    None,
    Suggestive,
    Supported,
    BeyondDoubt,
}

impl Rate {
    pub(crate) fn of(outcomes: impl IntoIterator<Item = bool>) -> Self {
        outcomes.into_iter().map(|happened| Self { count: happened.into(), trials: 1 }).sum()
    }

    pub(crate) fn share(self) -> Option<f64> {
        (self.trials > 0).then(|| f64::from(self.count) / f64::from(self.trials))
    }

    /// Wilson's 95% interval, which keeps its width at 0% and 100%.
    pub(crate) fn interval(self) -> Interval {
        const Z: f64 = 1.96;
        let Some(share) = self.share() else { return Interval { low: 0.0, high: 1.0 } };
        let trials = f64::from(self.trials);
        let spread = Z * (share * (1.0 - share) / trials + (Z / trials / 2.0).powi(2)).sqrt();
        let centre = share + Z * Z / trials / 2.0;
        let scale = 1.0 + Z * Z / trials;
        Interval {
            low: ((centre - spread) / scale).clamp(0.0, 1.0),
            high: ((centre + spread) / scale).clamp(0.0, 1.0),
        }
    }

    /// How well the counts show that this rate is above `other`.
    pub(crate) fn exceeds(self, other: Self) -> Support {
        if self.trials == 0 || other.trials == 0 || self.share() <= other.share() {
            return Support::None;
        }
        match self.p_value(other) {
            Some(..BEYOND_DOUBT) => Support::BeyondDoubt,
            Some(..SUPPORTED) => Support::Supported,
            Some(..SUGGESTIVE) => Support::Suggestive,
            _ => Support::None,
        }
    }

    /// Fisher's exact test, one-sided: the hypergeometric tail from this rate's count upwards.
    fn p_value(self, other: Self) -> Option<f64> {
        let trials = self.trials.checked_add(other.trials)?;
        let count = self.count + other.count;
        let ln_ways = ln_choose(self.trials, self.count) + ln_choose(other.trials, other.count);
        let mut term = (ln_ways - ln_choose(trials, count)).exp();
        let mut tail = term;
        // Each term follows from the last, by moving one event from `other` to this rate.
        for here in self.count..count.min(self.trials) {
            let there = count - here;
            term *= f64::from(self.trials - here) / f64::from(here + 1);
            term *= f64::from(there) / f64::from(other.trials - there + 1);
            tail += term;
        }
        Some(tail)
    }

    /// The interval, such as `51–100%`.
    pub(crate) fn range(self) -> String {
        let Interval { low, high } = self.interval();
        format!("{:.0}–{:.0}%", 100.0 * low, 100.0 * high)
    }
}

impl Add for Rate {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            count: self.count.saturating_add(other.count),
            trials: self.trials.saturating_add(other.trials),
        }
    }
}

impl Sum for Rate {
    fn sum<I: Iterator<Item = Self>>(rates: I) -> Self {
        rates.fold(Self::default(), Self::add)
    }
}

impl fmt::Display for Rate {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}/{}", self.count, self.trials)
    }
}

impl Serialize for Rate {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut fields = serializer.serialize_struct("Rate", 3)?;
        fields.serialize_field("count", &self.count)?;
        fields.serialize_field("trials", &self.trials)?;
        let Interval { low, high } = self.interval();
        fields.serialize_field("interval", &[rounded(low), rounded(high)])?;
        fields.end()
    }
}

/// The logarithm of the binomial coefficient.
fn ln_choose(from: u32, taken: u32) -> f64 {
    (1..=taken).map(|step| (f64::from(from - taken + step) / f64::from(step)).ln()).sum()
}

/// To three places, which is all that a report's figures mean.
pub(crate) fn rounded(figure: f64) -> f64 {
    (figure * 1000.0).round() / 1000.0
}

pub(crate) fn median(mut figures: Vec<f64>) -> Option<f64> {
    figures.sort_by(f64::total_cmp);
    figures.get(figures.len() / 2).copied()
}

/// How a reply is asked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Mode {
    Whole,
    Streamed,
}

impl Mode {
    pub(crate) const BOTH: [Self; 2] = [Self::Whole, Self::Streamed];
}

/// One value for each [`Mode`].
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Modes<T> {
    pub(crate) non_streamed: T,
    pub(crate) streamed: T,
}

impl<T> Modes<T> {
    pub(crate) fn each(mut value: impl FnMut(Mode) -> T) -> Self {
        Self { non_streamed: value(Mode::Whole), streamed: value(Mode::Streamed) }
    }
}

impl Modes<Rate> {
    pub(crate) fn total(self) -> Rate {
        self.non_streamed + self.streamed
    }

    /// The support for a difference, whichever mode has more.
    pub(crate) fn differ(self) -> Support {
        self.streamed.exceeds(self.non_streamed).max(self.non_streamed.exceeds(self.streamed))
    }

    pub(crate) fn is_streaming_only(self) -> bool {
        self.non_streamed.count == 0 && self.differ() >= Support::Supported
    }
}

impl<T> Index<Mode> for Modes<T> {
    type Output = T;

    fn index(&self, mode: Mode) -> &T {
        if mode == Mode::Streamed { &self.streamed } else { &self.non_streamed }
    }
}

impl<T> IndexMut<Mode> for Modes<T> {
    fn index_mut(&mut self, mode: Mode) -> &mut T {
        if mode == Mode::Streamed { &mut self.streamed } else { &mut self.non_streamed }
    }
}

#[cfg(test)]
mod tests {
    use super::{Rate, Support};

    fn rate(count: u32, trials: u32) -> Rate {
        Rate { count, trials }
    }

    #[test]
    fn intervals_are_wilsons() {
        assert_eq!(rate(4, 4).range(), "51–100%");
        assert_eq!(rate(0, 20).range(), "0–16%");
        assert_eq!(rate(81, 263).range(), "26–37%");
    }

    #[test]
    fn differences_follow_fishers_test() {
        // The chances are 1/2, 1/70, 1/252, 1/12870, 0.0099 and 0.0349.
        assert_eq!(rate(1, 4).exceeds(rate(0, 4)), Support::None);
        assert_eq!(rate(4, 4).exceeds(rate(0, 4)), Support::Suggestive);
        assert_eq!(rate(5, 5).exceeds(rate(0, 5)), Support::Supported);
        assert_eq!(rate(8, 8).exceeds(rate(0, 8)), Support::BeyondDoubt);
        assert_eq!(rate(7, 10).exceeds(rate(1, 10)), Support::Supported);
        assert_eq!(rate(7, 10).exceeds(rate(2, 10)), Support::Suggestive);
        assert_eq!(rate(0, 8).exceeds(rate(8, 8)), Support::None);
        assert_eq!(rate(9000, 10_000).exceeds(rate(1000, 10_000)), Support::BeyondDoubt);
    }
}
