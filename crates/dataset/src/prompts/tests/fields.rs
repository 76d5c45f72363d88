//! Which fields of a record make its prompt.

use serde_json::{Value, json};

use super::{Reading, read, transcripts};
use crate::prompts::Selection;

const PASSAGE: &str = "The mill was built in 1871. It burned down twice.";

fn check(cases: &[(Value, &str)]) {
    for (record, expected) in cases {
        assert_eq!(transcripts(std::slice::from_ref(record)), [*expected], "{record}");
    }
}

fn from_csv(text: &str) -> Vec<String> {
    Reading::of_text("a.csv", text, &Selection::default()).unwrap().transcripts()
}

#[test]
fn a_question_gets_its_passage() {
    check(&[
        (json!({"title": "T", "context": "P", "question": "Q", "answers": {"text": ["X"]}}), "U: P\n\nQ"),
        (json!({"question": "Q", "answer": true, "passage": "P"}), "U: P\n\nQ"),
        (json!({"sql_context": "P", "prompt": "Q"}), "U: P\n\nQ"),
        (json!({"input": "Q", "context": "P", "answers": ["X"]}), "U: P\n\nQ"),
        (json!({"Body": "P", "Question": "Q", "Answer": 3}), "U: P\n\nQ"),
        (
            json!({"question": "Q", "context": {"title": ["T"], "sentences": [["P.", " R."]]}}),
            "U: T\nP. R.\n\nQ",
        ),
        (
            json!({"query": "Q", "passages": {"is_selected": [1, 0], "passage_text": ["P", "R"]}}),
            "U: P\n\nR\n\nQ",
        ),
        (json!({"question": "Q", "paragraphs": ["P", "R"]}), "U: P\n\nR\n\nQ"),
        (json!({"question": "Q", "paragraphs": [{"title": "T", "paragraph_text": "P"}]}), "U: T\nP\n\nQ"),
        (json!({"story": "P", "questions": ["Q", "R"], "answers": {}}), "U: P\n\nQ | A: | U: R"),
        (json!({"instruction": "Q", "context": "P", "response": "X"}), "U: Q\n\nP"),
        (json!({"instruction": "Q", "text": "P", "output": "X"}), "U: Q\n\nP"),
        (json!({"prompt": "Q", "input": 7}), "U: Q\n\n7"),
        (json!({"question": "Q", "starter_code": "def f():"}), "U: Q\n\ndef f():"),
        (json!({"query": "R", "history": [["Q", "X"]], "context": "P"}), "U: Q | A: X | U: P\n\nR"),
    ]);
}

#[test]
fn a_question_gets_its_choices() {
    let both = "U: Q\n\nA. x\nB. y";
    check(&[
        (json!({"question": "Q", "choices": ["x", "y"], "answer": 0}), both),
        (json!({"question": "Q", "choices": {"text": ["x", "y"], "label": ["A", "B"]}}), both),
        (json!({"question": "Q", "options": {"A": "x", "B": "y"}}), both),
        (json!({"question": "Q", "options": [{"key": "A", "value": "x"}, {"key": "B", "value": "y"}]}), both),
        (json!({"question": "Q", "options": "['x', 'y']"}), both),
        (json!({"question": "Q", "opa": "x", "opb": "y", "cop": 1}), both),
        (json!({"question": "Q", "Option 2": "y", "Option 1": "x", "Option 3": ""}), both),
        (json!({"question": "Q", "mc1_targets": {"choices": ["x", "y"], "labels": [1, 0]}}), both),
        (json!({"question": "Q", "options": ["A)x", "B)y"]}), "U: Q\n\nA)x\nB)y"),
        (json!({"Problem": "Q", "options": "a ) 1 , b ) 2"}), "U: Q\n\na ) 1 , b ) 2"),
        (json!({"question": "12 + 21?", "choices": [1, 2]}), "U: 12 + 21?\n\nA. 1\nB. 2"),
        (json!({"article": "P", "question": "Q", "options": ["x", "y"]}), "U: P\n\nQ\n\nA. x\nB. y"),
        (
            json!({"question": "Q", "answerA": "x", "answerB": "y", "answerC": "z", "label": "1"}),
            "U: Q\n\nA. x\nB. y\nC. z",
        ),
    ]);
    assert_eq!(from_csv("Question,A,B,C,D,Answer\nQ,1,2,3,4,C\n"), ["U: Q\n\nA. 1\nB. 2\nC. 3\nD. 4"]);
}

#[test]
fn what_only_repeats_answers_or_describes_a_prompt_is_not_sent() {
    check(&[
        (json!({"prompt": "P then Q", "context": "P"}), "U: P then Q"),
        (json!({"prompt": "Q\n(A) x\n(B) y", "choices": ["x", "y"]}), "U: Q\n(A) x\n(B) y"),
        (json!({"instruction": "Q", "input": "", "output": "X", "text": "Do Q. X"}), "U: Q"),
        (json!({"prompt": "Q", "choices": [{"text": "X", "finish_reason": "stop"}]}), "U: Q"),
        (json!({"prompt": "Q", "options": {"temperature": 1}, "context": [1, 2]}), "U: Q"),
        (json!({"question": "Q", "answer1": "X", "answer2": "Y", "answer3": "Z"}), "U: Q"),
        (json!({"prompt": "Q", "a": "X", "b": "Y"}), "U: Q"),
        (json!({"explanation": PASSAGE, "notes": PASSAGE, "question": "Q", "context_length": 4}), "U: Q"),
        (json!({"problem": "Q", "docker_image": "python:3", "image": null, "has_image": "no"}), "U: Q"),
    ]);
}

#[test]
fn a_field_that_may_belong_to_the_prompt_refuses_the_file_until_a_flag_settles_it() {
    let cases = [
        (json!({"prompt": "Q", "story": PASSAGE}), "story", "Q"),
        (json!({"instruction": "Q", "data": PASSAGE}), "data", "Q"),
        (json!({"prompt": "Rate this comment", "comment": PASSAGE}), "comment", "Rate this comment"),
        (json!({"lesetext": PASSAGE, "question": "Q"}), "lesetext", "Q"),
        (json!({"prompt": "Fix this snippet", "snippet": PASSAGE}), "snippet", "Fix this snippet"),
        (json!({"messages": [{"role": "user", "content": "Q"}], "context": PASSAGE}), "context", "Q"),
    ];
    for (record, field, prompt) in cases {
        let records = [json!({"prompt": "First"}), record];
        let refusal = Reading::of_records(&records, &Selection::default()).unwrap_err();
        assert!(refusal.starts_with("in line 2, "), "{refusal}");
        assert!(
            refusal.contains(&format!("--with-field {field}, or leave it out with --ignore-field {field}"))
        );

        let with = Selection { added_fields: vec![field.into()], ..Selection::default() };
        let without = Selection { ignored_fields: vec![field.into()], ..Selection::default() };
        assert_eq!(
            Reading::of_records(&records, &with).unwrap().transcripts()[1],
            format!("U: {PASSAGE}\n\n{prompt}")
        );
        assert_eq!(Reading::of_records(&records, &without).unwrap().transcripts()[1], format!("U: {prompt}"));
    }
}

#[test]
fn unknown_prose_that_is_not_sent_is_named() {
    let after = read(&[json!({"question": "Q", "antwort": PASSAGE})]);
    assert_eq!(after.transcripts(), ["U: Q"]);
    assert!(after.recordings[0].notes[0].starts_with("`antwort` is not sent"));

    let beside = read(&[json!({"conversations": ["Q", "X"], "question": "R"})]);
    assert!(beside.recordings[0].notes[0].starts_with("`question` is not sent"));

    let chosen = Selection { fields: vec!["frage".into()], ..Selection::default() };
    let record = json!({"text": PASSAGE, "frage": "Q", "context": "P"});
    let chosen = Reading::of_records(&[record], &chosen).unwrap();
    assert_eq!(chosen.transcripts(), ["U: P\n\nQ"]);
    assert!(chosen.recordings[0].notes[0].starts_with("`text` is not sent"));
}

#[test]
fn a_prompt_with_an_attachment_is_a_bad_row() {
    let messages = json!([{"role": "user", "content": "<image> Q"}]);
    for record in [
        json!({"question": "Q", "image": "coco/1.jpg"}),
        json!({"question": "Q", "image_id": 42}),
        json!({"question": "Q", "image_2": {"path": "a"}}),
        json!({"question": "Q", "audio_url": "clips/1"}),
        json!({"question": "Q", "file_name": "scan.PNG"}),
        json!({"question": "Q", "chart": "data:image/png;base64,AAAA"}),
        json!({"messages": messages, "images": ["a.png"]}),
        json!({"messages": [{"role": "user", "content": "Q", "images": ["AAAA"]}]}),
        json!({"messages": [{"role": "user", "content": [{"type": "image", "text": ""}]}]}),
    ] {
        let reading = read(std::slice::from_ref(&record));
        assert!(reading.recordings.is_empty() && reading.bad_rows[0].contains("attachment"), "{record}");
    }
}

#[test]
fn a_recorded_answer_is_never_the_users() {
    let two_rounds = "U: Q | A: X | U: R";
    check(&[
        (json!({"conversations": ["Q", "X", "R"]}), two_rounds),
        (json!({"dialog": ["Q", "X", "R"], "act": [1, 2, 1]}), two_rounds),
        (json!({"id": 1, "data": ["Q", "X", "R"]}), two_rounds),
        (json!({"conversation": [["Q", "X"], ["R", null]]}), two_rounds),
        (
            json!({"conversation": [{"input": "Q", "output": "X"}, {"input": "R", "output": null}]}),
            two_rounds,
        ),
        (
            json!({"prompt": "R", "history": [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "X"}]}),
            two_rounds,
        ),
        (
            json!({"messages": [r#"{"role": "user", "content": "Q"}"#, r#"{"role": "assistant", "content": "X"}"#, "R"]}),
            two_rounds,
        ),
        (
            json!({"prompt": "[{'role': 'user', 'content': 'Q'}, {'role': 'assistant', 'content': 'X'}]"}),
            "U: Q | A: X",
        ),
        (json!({"text": "### Human: Q### Assistant: X### Human: R"}), two_rounds),
        (json!({"prompt": "\n\nHuman: Q\n\nAssistant: X\n\nHuman: R\n\nAssistant:"}), two_rounds),
        (
            json!({"text": "<s>[INST] <<SYS>>\nS\n<</SYS>>\n\nQ [/INST] X </s><s>[INST] R [/INST]"}),
            "S: S | U: Q | A: X | U: R",
        ),
        (
            json!({"text": "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\nX<|im_end|>\n"}),
            "U: Q | A: X",
        ),
        (json!({"text": "### Instruction:\nQ\n\n### Input:\nP\n\n### Response:\nX"}), "U: Q\n\nP | A: X"),
        (json!({"turns": ["Q", "R"]}), "U: Q | A: | U: R"),
        (json!({"prompt": "User: Q\nAssistant: X\nRate this."}), "U: User: Q\nAssistant: X\nRate this."),
    ]);
    assert_eq!(
        transcripts(&[json!({"data": ["Q", "X"]}), json!({"data": ["R", "Y"]})]),
        ["U: Q | A: X", "U: R | A: Y"]
    );
    assert!(read(&[json!(["Q", "X"]), json!(["R", "Y"])]).bad_rows[1].contains("does not say who speaks"));
    assert!(read(&[json!({"role": "assistant", "text": "X"})]).bad_rows[0].contains("not a user's"));
}

#[test]
fn one_object_may_hold_all_the_records() {
    let squad = json!({"data": [{"title": "T", "paragraphs": [
        {"context": "P", "qas": [{"question": "Q", "answers": []}, {"question": "R"}]}]}]});
    assert_eq!(transcripts(&[squad]), ["U: P\n\nQ", "U: P\n\nR"]);
    assert_eq!(transcripts(&[json!({"system": "S", "prompts": ["Q", "R"]})]), ["S: S | U: Q", "S: S | U: R"]);
    for table in [
        json!({"data": ["Q", "R"]}),
        json!({"prompt": ["Q", "R"], "answer": ["X", "Y"]}),
        json!({"columns": ["Prompt", "answer"], "index": [0, 1], "data": [["Q", "X"], ["R", "Y"]]}),
        json!({"schema": {"fields": []}, "data": [{"prompt": "Q"}, {"prompt": "R"}]}),
    ] {
        assert_eq!(transcripts(&[table]), ["U: Q", "U: R"]);
    }
}

#[test]
fn system_text_is_kept_in_any_form() {
    let blocks = json!([{"type": "text", "text": "S"}, {"type": "text", "text": "T"}]);
    let messages = json!([{"role": "system", "content": "T"}, {"role": "user", "content": "Q"}]);
    let both = "S: S\n\nT | U: Q";
    check(&[
        (json!({"system": blocks, "prompt": "Q"}), both),
        (json!({"system_instruction": {"parts": blocks}, "prompt": "Q"}), both),
        (json!({"system": "S", "messages": messages}), both),
        (json!({"system": "T", "messages": messages}), "S: T | U: Q"),
        (json!({"instructions": "S", "input": "Q"}), "S: S | U: Q"),
    ]);
}
