//! The streaming parser, which gives what is new in its reading after each chunk.

use std::sync::{Mutex, PoisonError};

use pyo3::prelude::*;
use truetoken_codec::{Reading, Start};

use crate::{
    codec::{Codec, read_tools},
    errors::{raised, read_family, read_ids, wrong_input},
    sized,
};

/// Reasoning, content, and each call's id, name and arguments.
type Delta = (String, String, Vec<(String, String, String)>);
/// Each fault's kind and detail.
type Repairs = Vec<(&'static str, &'static str)>;

#[pyclass(module = "truetoken._native")]
pub(crate) struct Parser {
    /// Never locked, since Python lends the object to one caller at a time. It only makes the class `Sync`.
    unfinished: Mutex<Option<truetoken_codec::Parser>>,
    codec: Option<Py<Codec>>,
    given: Given,
}

#[pymethods]
impl Parser {
    #[new]
    fn new(
        codec: Option<Py<Codec>>,
        family: &str,
        tools: Option<&str>,
        thinking: Option<bool>,
    ) -> PyResult<Self> {
        let model = codec.as_ref().map(|codec| &codec.get().0);
        let family = model.map_or_else(|| read_family(family), |model| Ok(model.family()))?;
        let start = match (thinking, model) {
            (Some(true), _) => Start::Reasoning,
            (Some(false), _) => Start::Content,
            (None, Some(model)) => model.start(None).map_err(raised)?,
            (None, None) => Start::Unknown,
        };
        let parser = match tools {
            Some(tools) => truetoken_codec::Parser::new(family, start, &read_tools(tools)?),
            None => truetoken_codec::Parser::for_unknown_tools(family, start),
        };
        Ok(Self { unfinished: Mutex::new(Some(parser)), codec, given: Given::default() })
    }

    fn push_text(&mut self, py: Python<'_>, text: &str) -> PyResult<Delta> {
        let parser = slot(&mut self.unfinished).as_mut().ok_or_else(finished)?;
        sized(py, text.len(), || parser.push(text));
        Ok(self.given.catch_up(parser.reading()))
    }

    fn push_ids(
        &mut self,
        py: Python<'_>,
        #[pyo3(from_py_with = read_ids)] ids: Vec<u32>,
    ) -> PyResult<Delta> {
        let parser = slot(&mut self.unfinished).as_mut().ok_or_else(finished)?;
        let codec = self.codec.as_ref();
        let codec = codec.ok_or_else(|| wrong_input("ids need a vocabulary; give the parser a Codec"))?;
        let tokenizer = codec.get().0.tokenizer().map_err(raised)?;
        sized(py, ids.len(), || parser.push_ids(&ids, tokenizer)).map_err(raised)?;
        Ok(self.given.catch_up(parser.reading()))
    }

    /// What was still held, the whole turn, and its repairs.
    fn finish(&mut self, cut: bool) -> PyResult<(Delta, Delta, Repairs)> {
        let reading = slot(&mut self.unfinished).take().ok_or_else(finished)?.finish(cut);
        let mut repairs = reading.repairs.clone();
        repairs.extend(reading.calls.iter().filter_map(|call| call.defect));
        let repairs = repairs.iter().map(|fault| (fault.kind.name(), fault.detail)).collect();
        Ok((self.given.catch_up(&reading), Given::default().catch_up(&reading), repairs))
    }
}

fn slot<T>(mutex: &mut Mutex<T>) -> &mut T {
    mutex.get_mut().unwrap_or_else(PoisonError::into_inner)
}

fn finished() -> PyErr {
    wrong_input("this parser has finished its turn; make a new one for the next")
}

/// How much of each field of the reading the caller has had.
#[derive(Default)]
struct Given {
    reasoning: usize,
    content: usize,
    calls: usize,
}

impl Given {
    fn catch_up(&mut self, reading: &Reading) -> Delta {
        let Reading { reasoning, content, calls, .. } = reading;
        let sound =
            calls[self.calls..].iter().filter(|read| read.defect.is_none()).map(|read| read.call.clone());
        let delta = (
            reasoning[self.reasoning..].into(),
            content[self.content..].into(),
            sound.map(|call| (call.id, call.name, call.arguments)).collect(),
        );
        *self = Self { reasoning: reasoning.len(), content: content.len(), calls: calls.len() };
        delta
    }
}
