//! Tools, calls and results in other spellings than the chat API's.

use serde_json::{Value, json};

use super::{read, transcripts};

fn parameters_of(tool: &Value) -> Value {
    read(&[json!({"query": "Q", "tools": [tool]})]).parameters(0).clone()
}

#[test]
fn every_spelling_of_parameters_gives_the_same_schema() {
    let schema = json!({"type": "object", "required": ["city"], "properties": {
        "city": {"type": "string"}, "days": {"type": "integer"}}});
    let city = json!({"name": "city", "type": "STRING"});
    let days = json!({"name": "days", "type": "int", "required": false});
    for tool in [
        json!({"name": "f", "input_schema": schema}),
        json!({"name": "f", "inputSchema": schema}),
        json!({"type": "function", "function": {"name": "f", "parameters": schema.to_string()}}),
        json!({"toolSpec": {"name": "f", "inputSchema": {"json": schema}}}),
        json!({"functionDeclarations": [{"name": "f", "parameters": schema}]}),
        json!({"name": "f", "parameters": {"city": {"type": "str"}, "days": {"type": "int, optional"}}}),
        json!({"name": "f", "parameters": {"city": "str", "days": "Optional[int]"}}),
        json!({"name": "f", "parameters": [city, days]}),
        json!({"name": "f", "required_parameters": [city], "optional_parameters": [days]}),
        json!({"name": "f", "parameter_definitions": {
            "city": {"type": "str", "required": true}, "days": {"type": "int", "required": false}}}),
    ] {
        assert_eq!(parameters_of(&tool), schema, "{tool}");
    }
}

#[test]
fn flat_parameters_may_have_the_names_of_keywords_and_any_python_type() {
    let tool = json!({"name": "f", "parameters": {
        "type": {"type": "List[List[float]]"},
        "properties": {"type": "Dict[str, int]", "default": {}},
        "either": {"type": "Union[int, str]"},
        "pair": {"type": "Tuple[int, str], optional"}}});
    let expected = json!({"type": "object", "required": ["type", "either"], "properties": {
        "type": {"type": "array", "items": {"type": "array", "items": {"type": "number"}}},
        "properties": {"type": "object", "default": {}},
        "either": {},
        "pair": {"type": "array"}}});
    assert_eq!(parameters_of(&tool), expected);
}

#[test]
fn tags_become_tools_calls_and_results_and_the_operators_own_words_stay() {
    let system = "You work for a bank. Never guess a balance.\n\n# Tools\n\nYou may call one or more functions.\n\n\
                  Signatures are within <tools></tools> tags:\n<tools>\n{\"name\": \"f\"}\n{\"name\": \"g\"}\n</tools>\n\n\
                  Answer in this form:\n<tool_call>\n{\"name\": <name>}\n</tool_call>\nBe polite.";
    let calls = "Wait.\n<tool_call>\\n{'name': 'f', 'arguments': {'a': True}}\\n</tool_call>\n\
                 <tool_call>{\"name\": \"g\", \"arguments\": {}}</tool_call>";
    let results = "<tool_response>\n1\n</tool_response>\n\
                   <tool_response>{\"name\": \"g\", \"content\": {\"b\": 2}}</tool_response>";
    let said = [("system", system), ("user", "Q"), ("assistant", calls), ("user", results)];
    let reading =
        read(&[json!({"messages": said.map(|(role, text)| json!({"role": role, "content": text}))})]);
    assert_eq!(
        reading.transcripts(),
        [
            "S: You work for a bank. Never guess a balance.\n\nBe polite. | U: Q | A: Wait. f{\"a\":true} g{} | T: 1 | T: {\"b\":2}"
        ]
    );
    assert_eq!(reading.recordings[0].tools.len(), 2);
}

#[test]
fn tags_that_are_only_talked_about_stay_text() {
    let record =
        json!({"system": "<tools>Use a hammer.</tools>", "conversations": ["Q", "<tool_call>x</tool_call>"]});
    assert_eq!(
        transcripts(&[record]),
        ["S: <tools>Use a hammer.</tools> | U: Q | A: <tool_call>x</tool_call>"]
    );
}

#[test]
fn a_recorded_turn_keeps_its_reasoning_words_and_calls() {
    let call = json!({"id": "1", "type": "function", "function": {"name": "f", "arguments": "{\"a\": 1}"}});
    let chat = json!({"messages": [
        {"role": "user", "content": "Q"},
        {"role": "assistant", "reasoning_content": "Hm", "content": "Wait.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": [{"type": "text", "text": "2"}]}]});
    let messages = json!({"params": {"messages": [
        {"role": "user", "content": "Q"},
        {"role": "assistant", "content": [
            {"type": "thinking", "thinking": "Hm"},
            {"type": "text", "text": "Wait."},
            {"type": "tool_use", "id": "1", "name": "f", "input": {"a": 1}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": "2"}]}]}});
    let responses = json!({"body": {"input": [
        {"role": "user", "content": "Q"},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm"}]},
        {"role": "assistant", "content": [{"type": "output_text", "text": "Wait."}]},
        {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{\"a\": 1}"},
        {"type": "function_call_output", "call_id": "1", "output": "2"}]}});
    for record in [chat, messages, responses] {
        assert_eq!(transcripts(&[record]), ["U: Q | A: (Hm) Wait. f{\"a\": 1} | T: 2"]);
    }
}
