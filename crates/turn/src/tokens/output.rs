//! The ids that follow the prompt, and their reading. Recovery cuts them back and adds markup to them.

use std::{mem, sync::Arc};

use serde_json::Value;
use truetoken_codec::{Codec, Family, Parser, Reading, Start, Tokenizer};

use super::logprobs::PlacedLogprobs;
use crate::{DraftCounts, Error, Logprob, TokenOutput, driver::Prepared};

pub(super) struct OutputBuffer {
    codec: Arc<Codec>,
    pub(super) tokenizer: Arc<Tokenizer>,
    turn: Arc<Prepared>,
    start: Start,
    /// Without the end token, so that they can be continued.
    ids: Vec<u32>,
    chosen: Vec<bool>,
    /// The token with which the last job ended the turn.
    end_id: Option<u32>,
    logprobs: PlacedLogprobs,
    pub(super) drafts: DraftCounts,
    /// The number of ids at the start that are the caller's.
    pub(super) prefill_len: usize,
    /// The number of ids up to the end of the reasoning.
    reasoning_len: usize,
    /// Where we opened a call, which the parser must be told again whenever it reads afresh.
    forced_calls: Vec<usize>,
    gaps: Vec<Gap>,
    parser: Parser,
}

/// Text that was encoded again, since the server left its ids out.
struct Gap {
    position: usize,
    /// The ids that stand for it, less the tokens that it was sampled as.
    surplus: isize,
}

impl OutputBuffer {
    pub(super) fn new(
        codec: Arc<Codec>,
        turn: Arc<Prepared>,
        start: Start,
        prefill: &[u32],
    ) -> Result<Self, Error> {
        let mut output = Self {
            tokenizer: Arc::clone(codec.tokenizer()?),
            parser: Parser::new(codec.family(), start, &turn.tools),
            codec,
            turn,
            start,
            ids: Vec::new(),
            chosen: Vec::new(),
            end_id: None,
            logprobs: PlacedLogprobs::default(),
            drafts: DraftCounts::default(),
            prefill_len: prefill.len(),
            reasoning_len: 0,
            forced_calls: Vec::new(),
            gaps: Vec::new(),
        };
        output.append(prefill, false)?;
        Ok(output)
    }

    pub(super) fn ids(&self) -> &[u32] {
        &self.ids
    }

    pub(super) fn family(&self) -> Family {
        self.codec.family()
    }

    pub(super) fn parser(&self) -> &Parser {
        &self.parser
    }

    pub(super) fn has_ended(&self) -> bool {
        self.end_id.is_some()
    }

    pub(super) fn ends_inside_character(&self) -> bool {
        let last_ids = &self.ids[self.ids.len().saturating_sub(char::MAX_LEN_UTF8)..];
        let bytes: Vec<u8> =
            last_ids.iter().filter_map(|&id| self.tokenizer.bytes(id)).flatten().copied().collect();
        bytes.utf8_chunks().last().is_some_and(|chunk| !chunk.invalid().is_empty())
    }

    /// The number of tokens after the prefill, with the end token and those whose ids the server left out.
    pub(super) fn generated_len(&self) -> usize {
        let ids = self.ids.len() - self.prefill_len + usize::from(self.has_ended());
        self.gaps.iter().fold(ids, |count, gap| count.saturating_sub_signed(gap.surplus))
    }

    /// The number of ids after the prefill that are reasoning, with its closing marker.
    pub(super) fn reasoning_tokens(&self) -> usize {
        self.reasoning_len.saturating_sub(self.prefill_len)
    }

    /// Takes one of the model's ids. Returns whether it ended the turn.
    pub(super) fn push_sampled(&mut self, id: u32) -> Result<bool, Error> {
        if self.codec.end_ids().contains(&id) {
            self.end_id = Some(id);
            return Ok(true);
        }
        self.append(&[id], true)?;
        Ok(false)
    }

    /// Ends the turn with a token that only the server takes for an end.
    pub(super) fn end_with(&mut self, id: u32) {
        self.end_id.get_or_insert(id);
    }

    /// The ids of text that the server sent without any.
    pub(super) fn encode_gap(&mut self, text: &str, tokens: usize) -> Result<Vec<u32>, Error> {
        let ids = self.tokenizer.encode_text(text)?;
        let surplus = ids.len().checked_signed_diff(tokens).unwrap_or(0);
        self.gaps.push(Gap { position: self.ids.len(), surplus });
        Ok(ids)
    }

    /// Adds the log-probabilities of the job that began at `start`.
    pub(super) fn add_logprobs(&mut self, logprobs: Vec<Logprob>, start: usize) {
        if !logprobs.is_empty() {
            let job_ids: Vec<_> = self.ids[start..].iter().copied().chain(self.end_id).collect();
            self.logprobs.add(logprobs, &job_ids, start);
        }
    }

    /// Drops the end token, so that the output can go on.
    pub(super) fn reopen(&mut self) {
        self.end_id = None;
        self.logprobs.truncate(self.ids.len());
    }

    /// Puts in markup, which ends the turn if it ends with an end token.
    pub(super) fn write_markup(&mut self, markup: &str) -> Result<(), Error> {
        self.reopen();
        let mut ids = self.tokenizer.encode(markup)?;
        self.end_id = ids.pop_if(|id| self.codec.end_ids().contains(id));
        self.append(&ids, false)
    }

    /// Tells the parser that a call begins here, whatever came before.
    pub(super) fn expect_call(&mut self) {
        self.forced_calls.push(self.ids.len());
        self.parser.expect_call();
    }

    /// Keeps the first `length` ids, though never less than the prefill, and reads them afresh.
    pub(super) fn rewind(&mut self, length: usize) -> Result<(), Error> {
        let length = length.clamp(self.prefill_len, self.ids.len());
        self.ids.truncate(length);
        self.chosen.truncate(length);
        self.forced_calls.retain(|&position| position < length);
        self.gaps.retain(|gap| gap.position < length);
        self.reopen();

        self.parser = self.new_parser();
        self.reasoning_len = 0;
        (0..length).try_for_each(|position| self.read_id_at(position))
    }

    /// Makes an output whose reading was finished usable again, with all its ids.
    pub(super) fn read_afresh(&mut self) -> Result<(), Error> {
        self.rewind(self.ids.len())
    }

    /// The number of ids after which the reading first meets `condition`, if it ever does.
    pub(super) fn length_when(&self, condition: impl Fn(&Reading) -> bool) -> Result<Option<usize>, Error> {
        let mut parser = self.new_parser();
        for (position, &id) in self.ids.iter().enumerate() {
            if condition(parser.reading()) {
                return Ok(Some(position));
            }
            parser.push_ids(&[id], &self.tokenizer)?;
        }
        Ok(condition(parser.reading()).then_some(self.ids.len()))
    }

    /// Whether text that came next would be the answer. Some markup is settled only by that text.
    pub(super) fn has_left_reasoning(&self) -> Result<bool, Error> {
        if !self.parser.reading().in_reasoning {
            return Ok(true);
        }
        let mut parser = self.new_parser();
        parser.push_ids(&self.ids, &self.tokenizer)?;
        parser.push("{}");
        Ok(!parser.reading().in_reasoning)
    }

    /// In a blank turn, where markup with nothing in it begins, such as a section without calls. No model has
    /// learnt to write on after that.
    pub(super) fn start_of_empty_markup(&self) -> Result<usize, Error> {
        let mut parser = self.new_parser();
        parser.push_ids(&self.ids, &self.tokenizer)?;
        let after_reasoning = &self.ids[self.reasoning_len..];
        let first_marker = after_reasoning.iter().position(|&id| self.tokenizer.is_marker(id));
        let first_marker = first_marker.map(|offset| self.reasoning_len + offset);
        Ok(parser.closed_at().or(first_marker).unwrap_or(self.ids.len()))
    }

    /// Ends the reading. Only [`Self::rewind`] makes the output usable again.
    pub(super) fn finish_reading(&mut self, cut: bool) -> Reading {
        let fresh_parser = self.new_parser();
        mem::replace(&mut self.parser, fresh_parser).finish(cut)
    }

    pub(super) fn to_record(&self, prompt: &[u32]) -> TokenOutput {
        let mut ids = self.ids.clone();
        ids.extend(self.end_id);
        let mut chosen = self.chosen.clone();
        chosen.resize(ids.len(), true);
        TokenOutput {
            prompt: prompt.into(),
            start: self.start,
            ids,
            chosen,
            exact: self.gaps.is_empty(),
            drafts: self.drafts.clone(),
        }
    }

    pub(super) fn logprobs_json(&self, top_count: usize) -> Value {
        self.logprobs.to_json(top_count, &self.tokenizer)
    }

    fn append(&mut self, ids: &[u32], chosen: bool) -> Result<(), Error> {
        for &id in ids {
            self.ids.push(id);
            self.chosen.push(chosen);
            self.read_id_at(self.ids.len() - 1)?;
        }
        Ok(())
    }

    fn read_id_at(&mut self, position: usize) -> Result<(), Error> {
        if self.forced_calls.contains(&position) {
            self.parser.expect_call();
        }
        let was_in_reasoning = self.parser.reading().in_reasoning;
        self.parser
            .push_ids(&self.ids[position..=position], &self.tokenizer)
            .map_err(|error| Error::broken(format!("the upstream sent a wrong id: {error}")))?;
        if was_in_reasoning || self.parser.reading().in_reasoning {
            self.reasoning_len = position + 1;
        }
        Ok(())
    }

    fn new_parser(&self) -> Parser {
        Parser::new(self.codec.family(), self.start, &self.turn.tools)
    }
}
