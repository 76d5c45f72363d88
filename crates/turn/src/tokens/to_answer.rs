//! Brings an output from its reasoning to where its answer begins.

use truetoken_codec::Reading;

use super::output::OutputBuffer;
use crate::Error;

/// Ends any open reasoning. Some families take several markers for that, of which the model may have written the first.
pub(super) fn close_reasoning(output: &mut OutputBuffer) -> Result<(), Error> {
    let closing = output.tokenizer.encode(output.family().closing_of_reasoning().trim_start())?;
    let written = (1..=closing.len()).rev().find(|&count| output.ids().ends_with(&closing[..count]));
    match written.filter(|_| output.tokenizer.is_marker(closing[0])) {
        Some(count) => output.write_markup(&output.tokenizer.decode(&closing[count..])?),
        None => output.write_markup(output.parser().markup_to_answer()),
    }
}

/// Also writes what leaves the model nothing to do but answer, such as gpt-oss's `final` channel.
pub(super) fn open_answer(output: &mut OutputBuffer) -> Result<(), Error> {
    if has_answer(output.parser().reading()) {
        return Ok(());
    }
    close_reasoning(output)?;
    let opening = output.parser().markup_before_answer();
    if output.ids().ends_with(&output.tokenizer.encode(opening)?) {
        return Ok(());
    }
    output.write_markup(opening)
}

/// Drops the answer and the calls. The reasoning stays, and is closed unless the model did so itself.
pub(super) fn rewind_to_answer(output: &mut OutputBuffer) -> Result<(), Error> {
    output.read_afresh()?;
    let reasoning_bytes = output.parser().reading().reasoning.len();
    let after_reasoning = output.length_when(|reading| reading.reasoning.len() >= reasoning_bytes)?;
    let before_answer = output.length_when(has_answer)?.map(|length| length.saturating_sub(1));
    let mut length = after_reasoning.into_iter().chain(before_answer).min().unwrap_or(0);

    let closing = output.tokenizer.encode(output.family().closing_of_reasoning())?;
    if output.ids()[length..].starts_with(&closing) {
        length += closing.len();
    }
    output.rewind(length)?;
    if has_answer(output.parser().reading()) { Ok(()) } else { close_reasoning(output) }
}

fn has_answer(reading: &Reading) -> bool {
    !reading.content.is_empty() || !reading.calls.is_empty()
}
