//! Everything that a probe can see go wrong.

use truetoken_codec::FaultKind;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Symptom {
    CallsInContent,
    CallsInReasoning,
    ReasoningInContent,
    StrayMarker,
    ToolsRefused,
    Empty,
    CutArguments,
    MalformedArguments,
    OffSchema,
    UndeclaredTool,
    RepeatedId,
    MisledByIds,
    LostInStream,
    MislabelledCut,
    Runaway,
    SameCall,
    QuotationLost,
    ChoiceIgnored,
    ReasoningDropped,
    WrongPrompt,
    OtherVocabulary,
    FormatIgnored,
    ImageDropped,
    ImageUnseen,
    PromptTruncated,
    FactsMissed,
    CacheMissed,
    MisframedMessage,
    MisframedResponse,
    ToolsUnused,
    Refused,
    ServerError,
    BrokenReply,
    Stalled,
    NoFinish,
    WrongFinish,
    NotStreamed,
    NoDone,
    NoChoices,
    IncompleteCall,
    NoUsage,
    MisplacedUsage,
}

impl Symptom {
    /// The kind of fault that it shows, unless a contrast between checks shows a deeper one.
    pub(crate) fn kind(self) -> FaultKind {
        let (kind, _) = self.entry();
        kind
    }

    /// What a client meets.
    pub(crate) fn description(self) -> &'static str {
        let (_, description) = self.entry();
        description
    }

    fn entry(self) -> (FaultKind, &'static str) {
        use FaultKind::{
            AgentPrompt, BadArguments, BadFormat, CacheMiss, DeltaBoundary, EmptyTurn, Loop, LostContext,
            LostImage, MarkersLeak, MessagesApi, QuotedMarker, ReasoningHistory, RequestRejected,
            ResponsesApi, ToolChoice, ToolId, Truncation, WireShape, WrongTemplate,
        };
        match self {
            Self::CallsInContent => (MarkersLeak, "Calls arrive as text in the content, so nothing runs."),
            Self::CallsInReasoning => {
                (MarkersLeak, "Calls arrive as text in the reasoning, so nothing runs.")
            }
            Self::ReasoningInContent => (MarkersLeak, "Reasoning arrives in the content, with its markers."),
            Self::StrayMarker => (MarkersLeak, "Stray markers are left in the text."),
            Self::ToolsRefused => (MarkersLeak, "Requests with tools are refused for want of a parser."),
            Self::Empty => (EmptyTurn, "The turn ends with neither an answer nor a call."),
            Self::CutArguments => (BadArguments, "A call's arguments end before their JSON does."),
            Self::MalformedArguments => (BadArguments, "A call's arguments are not a JSON object."),
            Self::OffSchema => (BadArguments, "A call's arguments break the tool's schema."),
            Self::UndeclaredTool => (BadArguments, "A call names no declared tool."),
            Self::RepeatedId => (ToolId, "Two calls in one conversation share an id."),
            Self::MisledByIds => (ToolId, "The model no longer makes the call that is due."),
            Self::LostInStream => (DeltaBoundary, "A stream lacks part of what a whole reply has."),
            Self::MislabelledCut => (Truncation, "A turn that the token limit cut is not labelled `length`."),
            Self::Runaway => (Loop, "The output repeats itself without end."),
            Self::SameCall => (Loop, "The model makes the same call round after round."),
            Self::QuotationLost => (QuotedMarker, "A marker that the model quotes is taken for markup."),
            Self::ChoiceIgnored => (ToolChoice, "The reply does not obey `tool_choice`."),
            Self::ReasoningDropped => {
                (ReasoningHistory, "Reasoning that is sent back never reaches the prompt.")
            }
            Self::WrongPrompt => (WrongTemplate, "The server's prompt differs from the model's own."),
            Self::OtherVocabulary => {
                (WrongTemplate, "The server's ids are not those of the model's vocabulary.")
            }
            Self::FormatIgnored => (BadFormat, "The answer does not fit `response_format`."),
            Self::ImageDropped => (LostImage, "An image is accepted, but never reaches the prompt."),
            Self::ImageUnseen => (LostImage, "The model cannot say what a plain image shows."),
            Self::PromptTruncated => (LostContext, "A long prompt is cut short, and no error says so."),
            Self::FactsMissed => {
                (LostContext, "The model misses facts in a long prompt that it finds in a short one.")
            }
            Self::CacheMissed => {
                (CacheMiss, "Each turn's whole prompt is computed again, so long sessions are slow.")
            }
            Self::MisframedMessage => {
                (MessagesApi, "A reply is framed in a way that Anthropic's clients misread.")
            }
            Self::MisframedResponse => (ResponsesApi, "A reply is framed in a way that Codex misreads."),
            Self::ToolsUnused => {
                (AgentPrompt, "The model calls no tool, though it does in a short chat request.")
            }
            Self::Refused => (RequestRejected, "The server refuses the request."),
            Self::ServerError => (RequestRejected, "The server answers with an error."),
            Self::BrokenReply => (WireShape, "The reply breaks off, or cannot be read."),
            Self::Stalled => (WireShape, "The server goes silent in the middle of a turn."),
            Self::NoFinish => (WireShape, "The reply has no standard finish reason."),
            Self::WrongFinish => (WireShape, "The finish reason disagrees with the calls."),
            Self::NotStreamed => (WireShape, "A request for a stream gets a whole reply."),
            Self::NoDone => (WireShape, "The stream ends without `[DONE]`."),
            Self::NoChoices => (WireShape, "An event has no `choices`."),
            Self::IncompleteCall => (WireShape, "A call begins without its name, id or index."),
            Self::NoUsage => (WireShape, "The reply counts no tokens."),
            Self::MisplacedUsage => {
                (WireShape, "Usage stands inside the choice, where some clients miss it.")
            }
        }
    }
}
