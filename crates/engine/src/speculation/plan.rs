//! Decides how many drafts a pass checks: as many as give the most tokens for the time.

use super::Costs;

/// Where drafts come from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Source {
    /// What followed the same tokens before.
    #[default]
    Suffix,
    /// The EAGLE-3 drafter.
    Drafter,
}

/// The chain that one sequence could draft.
#[derive(Clone, Debug, Default)]
pub(crate) struct Offer {
    pub(crate) source: Source,
    /// The chance that each draft is accepted, with all before it.
    pub(super) chances: Vec<f32>,
}

/// The best use of some offers.
pub(crate) struct Plan {
    /// How many drafts are taken from each.
    pub(crate) counts: Vec<usize>,
    /// The tokens that the pass is expected to yield, over its cost.
    pub(super) speed: f32,
}

struct Draft {
    offer: usize,
    chance: f32,
}

impl Plan {
    /// For a pass with one row for each of the `offers`' sequences. Drafting nothing is among the choices, so the
    /// best is never expected to be slower than that.
    pub(crate) fn best(offers: &[Offer], costs: &Costs) -> Self {
        let mut drafts = Vec::new();
        for (offer, Offer { chances, .. }) in offers.iter().enumerate() {
            drafts.extend(chances.iter().map(|&chance| Draft { offer, chance }));
        }
        drafts.sort_by(|a, b| b.chance.total_cmp(&a.chance));

        let mut counts = vec![0; offers.len()];
        let mut rows = offers.len();
        let mut tokens = rows as f32;
        let mut sequences_by_step = Vec::new();
        let mut best = Self { counts: counts.clone(), speed: tokens / costs.of_pass(rows) };
        for Draft { offer, chance } in drafts {
            if offers[offer].source == Source::Drafter {
                let step = counts[offer];
                sequences_by_step.resize(sequences_by_step.len().max(step + 1), 0);
                sequences_by_step[step] += 1;
            }
            counts[offer] += 1;
            rows += 1;
            tokens += chance;
            let drafting: f32 = sequences_by_step.iter().map(|&count| costs.of_drafter_step(count)).sum();
            let speed = tokens / (costs.of_pass(rows) + drafting);
            if speed > best.speed {
                best.counts.clone_from(&counts);
                best.speed = speed;
            }
        }
        best
    }
}

/// The chance below which a draft cannot repay its row, in a pass of this many sequences.
pub(super) fn least_useful_chance(sequences: usize, costs: &Costs) -> f32 {
    sequences as f32 * (costs.of_pass(sequences + 1) / costs.of_pass(sequences) - 1.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn offer(source: Source, acceptance: f32) -> Offer {
        Offer { source, chances: (1..=16).map(|depth| acceptance.powi(depth)).collect() }
    }

    fn counts(offers: &[Offer]) -> Vec<usize> {
        Plan::best(offers, &Costs::default()).counts
    }

    #[test]
    fn a_chain_is_as_long_as_its_acceptance_repays() {
        let lengths =
            [0.01, 0.3, 0.7, 0.99].map(|acceptance| counts(&[offer(Source::Suffix, acceptance)])[0]);
        assert!(matches!(lengths, [0, 1..=2, 4..=5, 16]), "{lengths:?}");
    }

    #[test]
    fn the_drafter_must_repay_its_own_steps_too() {
        assert_eq!(counts(&[offer(Source::Suffix, 0.12)]), [1]);
        assert_eq!(counts(&[offer(Source::Drafter, 0.12)]), [0]);
    }

    #[test]
    fn a_crowd_leaves_room_only_for_drafts_that_are_all_but_sure() {
        let mut offers = vec![offer(Source::Suffix, 0.7); 32];
        assert_eq!(counts(&offers), [0; 32]);
        offers[5] = offer(Source::Suffix, 0.99);
        let counts = counts(&offers);
        assert!(counts[5] > 4 && counts.iter().sum::<usize>() == counts[5], "{counts:?}");
    }
}
