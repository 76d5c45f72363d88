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
    delivered: Delivered,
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
        Ok(Self { unfinished: Mutex::new(Some(parser)), codec, delivered: Delivered::default() })
    }

    fn push_text(&mut self, py: Python<'_>, text: &str) -> PyResult<Delta> {
        let parser = slot(&mut self.unfinished).as_mut().ok_or_else(finished)?;
        sized(py, text.len(), || parser.push(text));
        Ok(self.delivered.catch_up(parser.reading()))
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
        Ok(self.delivered.catch_up(parser.reading()))
    }

    /// What was still held, the whole turn, and its repairs.
    fn finish(&mut self, cut: bool) -> PyResult<(Delta, Delta, Repairs)> {
        let reading = slot(&mut self.unfinished).take().ok_or_else(finished)?.finish(cut);
        let mut repairs = reading.repairs.clone();
        repairs.extend(reading.calls.iter().filter_map(|call| call.defect));
        let repairs = repairs.iter().map(|fault| (fault.kind.name(), fault.detail)).collect();
        Ok((self.delivered.catch_up(&reading), Delivered::default().catch_up(&reading), repairs))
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
struct Delivered {
    reasoning: usize,
    content: usize,
    calls: usize,
}

impl Delivered {
    fn catch_up(&mut self, reading: &Reading) -> Delta {
        let mut calls = Vec::new();
        for read in reading.calls[self.calls..].iter().filter(|read| read.defect.is_none()) {
            let call = read.call.clone();
            calls.push((call.id, call.name, call.arguments));
        }
        let reasoning = reading.reasoning[self.reasoning..].into();
        let content = reading.content[self.content..].into();
        self.reasoning = reading.reasoning.len();
        self.content = reading.content.len();
        self.calls = reading.calls.len();
        (reasoning, content, calls)
    }
}
