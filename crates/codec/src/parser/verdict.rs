//! What is a call. The rest of the parser only gathers evidence; [`judge`] alone decides.
//!
//! An agent runs our calls on someone's files, so one that the model did not mean is worse than one that is lost.

use crate::{Fault, FaultKind};

/// All that is known of a piece of call markup.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Evidence {
    /// The caller declared no tool.
    pub(super) has_no_tools: bool,
    pub(super) place: Place,
    pub(super) name: Name,
    pub(super) form: Form,
    pub(super) after: After,
}

/// Where the markup began. By default that is on a line of its own, in the answer.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Place {
    pub(super) in_reasoning: bool,
    pub(super) quotation: Quotation,
    pub(super) before: Before,
}

/// The Markdown around the markup. A backtick or fence that never closes quotes nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Quotation {
    #[default]
    None,
    /// A code span or a fenced block.
    Code,
    BlockQuote,
    /// An indented line in a block of its own.
    IndentedBlock,
    /// An indented line within a paragraph.
    Indented,
}

/// What stands before the markup on its line.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Before {
    #[default]
    Nothing,
    /// Text without a space, which is how several families begin their calls.
    AdjoiningText,
    WholeSentence,
    OpenSentence,
    QuotationMark,
}

/// What the header names, from the least like a call to the most.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Name {
    /// Nothing yet, nonsense, or only an id.
    Missing,
    Undeclared,
    #[default]
    Declared,
}

/// How the call is written, as far as it has been read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Form {
    #[default]
    Sound,
    Unclosed,
    Malformed,
    /// A closing tag is missing, doubled or quoted, so that an argument can be read in two ways.
    Ambiguous,
}

/// What follows the markup, whitespace aside.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum After {
    #[default]
    Unread,
    /// The end of the reasoning or of the turn.
    Nothing,
    /// The token limit.
    Cut,
    /// Text on a later line, or a server's own answer or calls.
    OtherText,
    NewSentence,
    RestOfSentence,
    QuotationMark,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Verdict {
    Call,
    /// Reasoning or an answer, to be kept whole.
    Text,
    /// A call that was meant, but that must be sampled again.
    Withheld(Fault),
}

const UNCLOSED: Fault = Fault { kind: FaultKind::Truncation, detail: "a call was left open" };
const NAMELESS: Fault = Fault { kind: FaultKind::ToolId, detail: "a call named no tool" };
const MALFORMED: Fault =
    Fault { kind: FaultKind::BadArguments, detail: "a call's arguments were not a well-formed JSON object" };
const AMBIGUOUS: Fault =
    Fault { kind: FaultKind::BadArguments, detail: "a call's arguments could be read in two ways" };

/// What the markup is, or `None` if that depends on what follows it.
pub(super) fn judge(evidence: &Evidence) -> Option<Verdict> {
    let Evidence { has_no_tools, place, name, form, after } = *evidence;
    if has_no_tools || place.is_quoted() {
        return Some(Verdict::Text);
    }
    // A sketch in the reasoning, and an example on a line that looks quoted, show themselves by the text after them.
    let must_be_last = place.in_reasoning || place.quotation != Quotation::None;
    let is_in_sentence = matches!(place.before, Before::OpenSentence | Before::QuotationMark);
    let is_placeholder = name != Name::Declared || (is_in_sentence && form != Form::Sound);
    let is_text = match after {
        After::Unread if must_be_last || is_in_sentence || is_placeholder => return None,
        After::Unread | After::Cut => false,
        After::Nothing => is_in_sentence && name != Name::Declared && form == Form::Unclosed,
        After::OtherText => must_be_last || (is_in_sentence && name != Name::Declared && form != Form::Sound),
        After::NewSentence => must_be_last || (is_placeholder && is_in_sentence),
        After::RestOfSentence => must_be_last || is_placeholder,
        After::QuotationMark => must_be_last || is_placeholder || place.before == Before::QuotationMark,
    };
    Some(match form {
        _ if is_text => Verdict::Text,
        Form::Unclosed => Verdict::Withheld(UNCLOSED),
        _ if name == Name::Missing => Verdict::Withheld(NAMELESS),
        Form::Malformed => Verdict::Withheld(MALFORMED),
        Form::Ambiguous => Verdict::Withheld(AMBIGUOUS),
        Form::Sound => Verdict::Call,
    })
}

impl Place {
    /// Whether the markup is quoted, whatever follows. An answer may end on a quoted line, with its call adjoining.
    pub(super) fn is_quoted(self) -> bool {
        let adjoins_text = matches!(self.before, Before::AdjoiningText | Before::QuotationMark);
        match self.quotation {
            Quotation::None | Quotation::Indented => false,
            Quotation::Code => true,
            Quotation::BlockQuote => !adjoins_text,
            Quotation::IndentedBlock => !adjoins_text && self.before != Before::WholeSentence,
        }
    }
}

impl Before {
    /// What `line` is to markup that comes next.
    pub(super) fn of(line: &str) -> Self {
        match line.chars().next_back() {
            None | Some('\n') => Self::Nothing,
            Some(last) if is_quotation_mark(last) => Self::QuotationMark,
            Some('(' | '[' | '（' | '=') => Self::OpenSentence,
            Some(last) if !last.is_whitespace() => Self::AdjoiningText,
            Some(_) if line.trim_end().ends_with(['.', '!', '?', '。', '！', '？']) => Self::WholeSentence,
            Some(_) => Self::OpenSentence,
        }
    }
}

impl After {
    /// What `text` is to the markup before it. Only its first visible character counts.
    pub(super) fn of(text: &str) -> Self {
        let visible = text.trim_start();
        let space = &text[..text.len() - visible.len()];
        match visible.chars().next() {
            None => Self::Nothing,
            Some(_) if space.contains('\n') => Self::OtherText,
            Some(first) if is_quotation_mark(first) && space.is_empty() => Self::QuotationMark,
            Some(first) if first.is_uppercase() => Self::NewSentence,
            Some(_) => Self::RestOfSentence,
        }
    }
}

pub(super) fn is_quotation_mark(character: char) -> bool {
    "`\"'“”‘’「」".contains(character)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn verdict(place: Place, name: Name, after: After) -> Option<Verdict> {
        judge(&Evidence { place, name, after, ..Evidence::default() })
    }

    #[test]
    fn markup_in_the_reasoning_is_a_call_only_if_it_ends_it() {
        let place = Place { in_reasoning: true, ..Place::default() };
        assert_eq!(verdict(place, Name::Declared, After::Unread), None);
        assert_eq!(verdict(place, Name::Declared, After::Nothing), Some(Verdict::Call));
        assert_eq!(verdict(place, Name::Declared, After::OtherText), Some(Verdict::Text));
    }

    #[test]
    fn a_call_in_the_answer_is_known_at_once() {
        assert_eq!(verdict(Place::default(), Name::Declared, After::Unread), Some(Verdict::Call));
    }

    #[test]
    fn an_undeclared_name_is_a_placeholder_only_in_a_sentence() {
        let place = Place::default();
        assert_eq!(verdict(place, Name::Undeclared, After::OtherText), Some(Verdict::Call));
        assert_eq!(verdict(place, Name::Undeclared, After::RestOfSentence), Some(Verdict::Text));
        assert_eq!(verdict(place, Name::Missing, After::Nothing), Some(Verdict::Withheld(NAMELESS)));
    }
}
