//! Forces a call on a server without parsers, by having it continue a turn that we end with a call's opening.
//!
//! Such a server's own way is a JSON form that the model was never trained on, in which it may write only spaces.

use truetoken_codec::{Parser, Reading, Start};

use crate::driver::Prepared;

/// The last attempt's words, and the markup that opens a call after them.
pub(super) struct OpenedCall {
    start: Start,
    words: String,
    markup: String,
}

impl OpenedCall {
    pub(super) fn after(last: &Reading, tool: Option<&str>, turn: &Prepared, start: Start) -> Self {
        let mut parser = Parser::new(turn.family, start, &turn.tools);
        let mut words = String::new();
        if start == Start::Reasoning {
            words += &last.reasoning;
            words += parser.markup_to_answer();
        }
        words += &last.content;
        parser.push(&words);
        parser.expect_call();
        let markup = parser.markup_to_call(tool.map(|name| (name, turn.earlier_calls())));
        Self { start, words, markup }
    }

    /// What the server is to continue.
    pub(super) fn text(&self) -> String {
        format!("{}{}", self.words, self.markup)
    }

    /// A parser that has read that much.
    pub(super) fn parser(&self, turn: &Prepared) -> Parser {
        let mut parser = Parser::new(turn.family, self.start, &turn.tools);
        parser.push(&self.words);
        parser.expect_call();
        parser.push(&self.markup);
        parser
    }
}
