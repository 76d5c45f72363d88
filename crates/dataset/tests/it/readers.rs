//! Containers and layouts.

use std::{fs::File, io::Write, sync::Arc};

use arrow_array::{
    ArrayRef, BinaryArray, DictionaryArray, ListArray, RecordBatch, StringViewArray,
    types::{Int8Type, Int64Type},
};
use arrow_ipc::{
    CompressionType,
    writer::{FileWriter, IpcWriteOptions, StreamWriter},
};
use flate2::{Compression, write::GzEncoder};
use parquet::{
    basic::Compression as Codec,
    data_type::ByteArrayType,
    file::{properties::WriterProperties, writer::SerializedFileWriter},
    schema::parser::parse_message_type,
};
use serde_json::{Value, json};
use tempfile::TempDir;
use truetoken_dataset::prompts::{Mix, Selection, Source};

use crate::support::{mix_of, openings, sorted, write};

fn read(name: &str, bytes: impl AsRef<[u8]>) -> Mix {
    mix_of(name, bytes, &Selection::default()).unwrap_or_else(|error| panic!("{name}: {error}"))
}

fn refusal(name: &str, bytes: impl AsRef<[u8]>) -> String {
    mix_of(name, bytes, &Selection::default()).unwrap_err().to_string()
}

fn gzip(text: &str) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(text.as_bytes()).unwrap();
    encoder.finish().unwrap()
}

fn zstd(text: &str) -> Vec<u8> {
    zstd::encode_all(text.as_bytes(), 1).unwrap()
}

fn utf16(text: &str) -> Vec<u8> {
    format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect()
}

#[test]
fn every_container_gives_the_same_prompts() {
    let one = r#"{"prompt": "Hi, Zoë"}"#;
    let two = r#"{"prompt": "Say \"]}\""}"#;
    let files: Vec<(&str, Vec<u8>)> = vec![
        ("lines.jsonl", format!("{one}\n{two}").into()),
        ("lines.json", format!("\u{feff}{one}\r\n\r\n\u{feff}{two}\r\n").into()),
        ("commas.jsonl", format!("{one},\n{two},\n").into()),
        (
            "python.jsonl",
            format!("{one}\n{two}\n").replace("\"}\n", "\", \"a\": NaN, \"b\": -Infinity}\n").into(),
        ),
        ("typed.csv", "id; prompt\n1; Hi, Zoë\n2; \"Say \"\"]}\"\"\"\n".into()),
        ("no-extension", format!("{one}\n{two}\n").into()),
        ("array.jsonl", format!("[{one},{two}]").into()),
        ("array.json", format!("[\n  {one},\n  {two},\n]\n").into()),
        ("jq.json", format!("{one}\n{two}\n").replace("{\"p", "{\n  \"p").replace("\"}\n", "\"\n}\n").into()),
        ("wrapped.json", format!("{{\"version\": 2, \"data\": [{one}, {two}]}}").into()),
        ("strings.json", r#"["Hi, Zoë", "Say \"]}\""]"#.into()),
        ("members.jsonl.gz", [gzip(&format!("{one}\n")), gzip(two)].concat()),
        ("frames.jsonl.zst", [zstd(&format!("{one}\n")), zstd(two)].concat()),
        ("packed.csv.zst", zstd("prompt\nHi, Zoë\nSay \"]}\"\n")),
        ("wide.jsonl", utf16(&format!("{one}\r\n{two}\r\n"))),
        ("comma.csv", "id,Prompt\r\n1,\"Hi, Zoë\"\r\n,\r\n2,\"Say \"\"]}\"\"\"\r\n".into()),
        (
            "semicolon.csv",
            "sep=;\nMy prompts;\n\nid; QUESTION \n1;Hi, Zoë\nid; QUESTION \n2;Say \"]}\"".into(),
        ),
        ("excel.txt", utf16("id\tprompt\r\n1\tHi, Zoë\r\n2\tSay \"]}\"\r\n")),
        ("one-column.csv", "prompt\nHi, Zoë\n\"Say \"\"]}\"\"\"\n".into()),
        ("packed.csv.gz", gzip("prompt,id\n\"Hi, Zoë\",1\nSay \"]}\",2\n")),
        ("plain.txt", "Hi, Zoë\r\n\r\nSay \"]}\"\r\n".into()),
        ("mac.txt", "Hi, Zoë\rSay \"]}\"\r".into()),
    ];
    for (name, bytes) in files {
        let mix = read(name, bytes);
        assert_eq!(sorted(openings(&mix)), ["Hi, Zoë", "Say \"]}\""], "{name}");
        assert_eq!((mix.counts()[0].read, mix.counts()[0].bad), (2, 0), "{name}");
    }
}

#[test]
fn only_a_number_is_taken_for_not_a_number() {
    let mix = read("a.jsonl", r#"{"prompt": "Is \"NaN\" Infinity? \\", "score": NaN}"#);
    assert_eq!(openings(&mix), [r#"Is "NaN" Infinity? \"#]);
}

#[test]
fn prose_that_opens_like_data_is_prose() {
    let lines = ["Question, for you: why?", "Red, green, or blue?"];
    assert_eq!(sorted(openings(&read("notes.txt", lines.join("\n")))), lines);
    assert_eq!(openings(&read("notes.txt", "[draft] Name a colour.\n")), ["[draft] Name a colour."]);
}

#[test]
fn parquet_with_nested_conversations() {
    let schema = "message m {
        optional group conversations (LIST) { repeated group list { optional group element {
            optional binary from (STRING); optional binary value (STRING); } } } }";
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("train.bin");
    let schema = Arc::new(parse_message_type(schema).unwrap());
    let mut writer = SerializedFileWriter::new(File::create(&path).unwrap(), schema, Arc::default()).unwrap();
    let mut group = writer.next_row_group().unwrap();
    for values in [["human", "gpt", "human", "human"], ["One", "…", "Two", "Three"]] {
        let mut column = group.next_column().unwrap().unwrap();
        let defined = [4, 4, 4, 0, 4];
        let repeated = [0, 1, 1, 0, 0];
        column
            .typed::<ByteArrayType>()
            .write_batch(&values.map(Into::into), Some(&defined), Some(&repeated))
            .unwrap();
        column.close().unwrap();
    }
    group.close().unwrap();
    writer.close().unwrap();

    let mix = Mix::read(&Source::find(&[path]).unwrap(), &Selection::default()).unwrap();
    assert_eq!(sorted(openings(&mix)), ["One", "Three"]);
    assert_eq!(mix.counts()[0].turns, 3);
    assert!(mix.counts()[0].problems[0].contains("train.bin:2: "));
    assert!(refusal("cut.parquet", "PAR1 and no more").contains("cut.parquet"));
}

#[test]
fn parquet_in_every_codec_and_with_text_as_plain_bytes() {
    let schema = Arc::new(parse_message_type("message m { required binary prompt; }").unwrap());
    let codecs = [Codec::SNAPPY, Codec::LZ4, Codec::LZ4_RAW, Codec::BROTLI(Default::default())];
    for codec in codecs {
        let properties = Arc::new(WriterProperties::builder().set_compression(codec).build());
        let mut writer = SerializedFileWriter::new(Vec::new(), Arc::clone(&schema), properties).unwrap();
        let mut group = writer.next_row_group().unwrap();
        let mut column = group.next_column().unwrap().unwrap();
        column.typed::<ByteArrayType>().write_batch(&["Hi, Zoë".into()], None, None).unwrap();
        column.close().unwrap();
        group.close().unwrap();
        assert_eq!(openings(&read("a.parquet", writer.into_inner().unwrap())), ["Hi, Zoë"], "{codec:?}");
    }
}

#[test]
fn arrow_as_a_saved_dataset_and_as_a_compressed_file() {
    let choices = [Some([Some(1), Some(2)]), None];
    let columns: [(&str, ArrayRef); 4] = [
        ("context", Arc::new(DictionaryArray::<Int8Type>::from_iter(["P", "P"]))),
        ("question", Arc::new(StringViewArray::from(vec!["Q", "R"]))),
        ("choices", Arc::new(ListArray::from_iter_primitive::<Int64Type, _, _>(choices))),
        ("scan", Arc::new(BinaryArray::from(vec![None, Some(&b"\x89PNG"[..])]))),
    ];
    let batch = RecordBatch::try_from_iter(columns).unwrap();
    let mut stream = StreamWriter::try_new(Vec::new(), &batch.schema()).unwrap();
    stream.write(&batch).unwrap();
    let stream = stream.into_inner().unwrap();
    let options = IpcWriteOptions::default().try_with_compression(Some(CompressionType::LZ4_FRAME)).unwrap();
    let mut file = FileWriter::try_new_with_options(Vec::new(), &batch.schema(), options).unwrap();
    file.write(&batch).unwrap();

    let folder = TempDir::new().unwrap();
    write(folder.path(), "train/data-00000-of-00001.arrow", &stream);
    for name in ["dataset_dict.json", "train/dataset_info.json", "train/state.json", "train/cache-1f.arrow"] {
        write(folder.path(), name, "{}");
    }
    let saved = Mix::read(&Source::find(&[folder.path().into()]).unwrap(), &Selection::default()).unwrap();
    for mix in [saved, read("a.feather", file.into_inner().unwrap())] {
        assert_eq!(openings(&mix), ["P\n\nQ\n\nA. 1\nB. 2"]);
        assert!(mix.counts()[0].problems[0].contains(":2: `scan` holds an image"));
    }
    assert!(refusal("cut.arrow", &stream[..stream.len() - 40]).contains("its Arrow data is damaged"));
}

/// The fixture has a cover, a sheet with a title and a merged cell, a plain sheet, a hidden one and an empty one.
#[test]
fn a_workbook_gives_the_tables_of_its_visible_sheets() {
    let mix = read("exam.xlsx", include_bytes!("../fixtures/exam.xlsx"));
    let expected = [
        "It was built.\nIt burned.\n\nWhen?\n\nA. 1871\nB. 1902-03-04",
        "It was built.\nIt burned.\n\nWhy?\n\nA. true\nB. 0.5",
        "Zoë",
    ];
    assert_eq!(sorted(openings(&mix)), expected);
    let count = &mix.counts()[0];
    assert!(count.problems[0].ends_with("exam.xlsx[Mill]:6: `question` is empty"), "{count:?}");
    assert!(count.notes[0].starts_with("the sheet `Cover` is left out: no prompt"), "{count:?}");
    assert_eq!(count.notes[1..], ["the sheet `Drafts` is left out: it is hidden"]);
}

#[test]
fn every_layout_is_recognised() {
    let user = |text: &str| json!({"role": "user", "content": text});
    let said = |from: &str, value: &str| json!({"from": from, "value": value});
    let call = r#"{"name": "add", "arguments": {"a": 1}}"#;
    let add = json!({"name": "add", "parameters": {"type": "object"}});
    let glaive = "USER: Sum\n\n\nASSISTANT: <functioncall> {\"name\": \"add\", \"arguments\": '{\"a\": 1}'} <|endoftext|>\n\n\n\
                  FUNCTION RESPONSE: 1\n\n\nASSISTANT: One. <|endoftext|>\n\n\nUSER: Thanks\n";
    // The record, its opening, and its numbers of turns and tools.
    let cases = [
        (
            json!({"conversations": [said("gpt", "…"), said("human", "A"), said("gpt", "…"), said("human", "B")]}),
            "A",
            2,
            0,
        ),
        (json!({"prompt": "A", "messages": [user("A"), {"role": "assistant", "content": "…"}]}), "A", 1, 0),
        (json!({"system": "S", "conversations": [said("user", "A"), said("assistant", "…")]}), "S | A", 1, 0),
        (json!({"instruction": "A", "response": "…", "conversations": [said("human", "A")]}), "A", 1, 0),
        (
            json!({"system": format!("SYSTEM: Use these -\n{add:#}\n\n{add:#}\n"), "chat": glaive}),
            "Sum",
            3,
            2,
        ),
        (
            json!({"conversations": [said("human", "A"), said("function_call", call), said("observation", "1")],
                   "tools": json!([add]).to_string()}),
            "A",
            2,
            1,
        ),
        (json!({"question": [[user("A")], [user("B")]], "function": [add]}), "A", 2, 1),
        (json!({"instruction": "A", "input": "", "output": "…"}), "A", 1, 0),
        (json!({"instruction": "A", "input": "B", "output": "…"}), "A\n\nB", 1, 0),
        (json!({"instruction": "A", "instances": [{"input": "B", "output": "…"}]}), "A\n\nB", 1, 0),
        (json!({"instruction": "B", "history": [["A", "…"]]}), "A", 2, 0),
        (json!({"question_id": 1, "turns": ["A", "B"]}), "A", 2, 0),
        (json!({"Question": "A", "Answer": "…"}), "A", 1, 0),
        (json!({"input": [user("A")], "output": "…"}), "A", 1, 0),
        (
            json!({"custom_id": "1", "body": {"messages": [user("A")], "tools": [{"type": "function", "function": add}]}}),
            "A",
            1,
            1,
        ),
        (
            json!({"messages": [{"role": "user", "content": [{"type": "text", "text": "A"}]}], "tools": null}),
            "A",
            1,
            0,
        ),
        (json!({"messages": json!([user("A")]).to_string()}), "A", 1, 0),
        // A call without its result ends what can be replayed.
        (
            json!({"conversations": [said("human", "A"), said("function_call", call), said("human", "B")]}),
            "A",
            1,
            0,
        ),
    ];
    for (record, opening, turns, tools) in cases {
        let mix = read("case.jsonl", record.to_string());
        let found = mix.prompts().next().unwrap().unwrap().opening().tools.len();
        assert_eq!((&*openings(&mix)[0], mix.counts()[0].turns, found), (opening, turns, tools), "{record}");
    }
}

#[test]
fn python_type_names_become_json_schema() {
    let parameters = json!({"type": "dict", "properties": {
        "type": {"type": "tuple", "items": {"type": "float"}}, "extra": {"type": "any"}}});
    let mix = read(
        "bfcl.json",
        json!({"question": "A", "function": {"name": "f", "parameters": parameters}}).to_string(),
    );
    let expected: Value = json!({"type": "object", "properties": {
        "type": {"type": "array", "items": {"type": "number"}}, "extra": {}}});
    assert_eq!(mix.prompts().next().unwrap().unwrap().opening().tools[0].parameters(), Some(&expected));
}

#[test]
fn a_bad_row_is_reported_by_line_and_the_rest_go_on() {
    let image = r#"{"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}"#;
    let deep = json!({"prompt": "C", "tools": format!(r#"{{"name": "f", "x": {}1{}}}"#, "[".repeat(125), "]".repeat(125))});
    let files: [(&str, Vec<u8>, &str); 11] = [
        ("a.jsonl", format!("{deep}\n\"A\"\n\"B\"").into(), "a.jsonl:1: one of its tools nests more"),
        (
            "a.jsonl",
            "{\"prompt\": \"A\"}\n{\"prompt\": \"cut\n{\"prompt\": \"B\"}".into(),
            "a.jsonl:2: it is not valid JSON",
        ),
        (
            "a.jsonl",
            "{\"prompt\": \"cut\n{\"prompt\": \"A\"}\n{\"prompt\": \"B\"}".into(),
            "a.jsonl:1: it is not valid JSON",
        ),
        (
            "a.jsonl",
            format!("\"A\"\n\n{image}\n\"B\"").into(),
            "a.jsonl:3: in `messages`, a message has an image",
        ),
        (
            "a.json",
            "[\n{\"prompt\": \"A\"},\n{\"prompt\": \"open\n},\n{\"prompt\": \"B\"}]".into(),
            "a.json:3: it is not",
        ),
        (
            "a.json",
            "[\n{\"prompt\": \"A\"},\n{\"prompt\": \"B\"},\n".into(),
            "a.json:4: the file ends before",
        ),
        ("a.csv", "id,prompt\r\n1,A\r\n2,x, y\r\n3,B\r\n".into(), "a.csv:3: it has 3 cells under 2 columns"),
        ("a.csv", "id,prompt\r\n1,A\r\n2,B\r\n\r\n3,\"open\r\n4,C\r\n".into(), "a.csv:5: a quote opens here"),
        ("a.csv", "id,prompt\n1,A\n2, \n3,B\n".into(), "a.csv:3: `prompt` is empty"),
        (
            "a.json",
            r#"["A", {"role": "assistant", "content": "C"}, "B"]"#.into(),
            "a.json:1: it is one message",
        ),
        ("a.txt", b"A\nZo\xeb\nB\n".into(), "a.txt:2: it is not UTF-8"),
    ];
    for (name, bytes, problem) in files {
        let mix = read(name, bytes);
        let count = &mix.counts()[0];
        assert_eq!((sorted(openings(&mix)), count.bad), (vec!["A".into(), "B".into()], 1), "{problem}");
        assert!(count.problems[0].contains(problem), "{:?} lacks {problem}", count.problems);
    }
}

#[test]
fn an_unclear_file_asks_for_a_field() {
    let record = r#"{"prompt": "A", "question": "B", "Meta": {"asked": ["C"]}}"#;
    assert!(
        refusal("a.jsonl", record).contains("`prompt`, `question` could be the prompt; choose with --field")
    );
    assert!(refusal("a.csv", "id;frage\n1;A\n").contains("among `id`, `frage`; name its field with --field"));
    assert!(refusal("a.csv", "kind,frage\ntext,A\ncode,B\n").contains("among `kind`, `frage`"));

    let with_field = |name: &str, bytes: &str, field: &str| {
        let mut selection = Selection::default();
        selection.fields = vec![field.into()];
        mix_of(name, bytes, &selection).map(|mix| openings(&mix).concat()).map_err(|error| error.to_string())
    };
    assert_eq!(with_field("a.jsonl", record, "Question").unwrap(), "B");
    assert_eq!(with_field("a.jsonl", record, "meta.asked.0").unwrap(), "C");
    assert_eq!(with_field("a.csv", "id;Frage\n1;A\n", "frage").unwrap(), "A");
    assert!(with_field("a.jsonl", r#"{"prompt": "A"}"#, "promt").unwrap_err().contains("`promt`"));
}

#[test]
fn a_file_of_another_kind_is_refused_with_the_next_step() {
    assert!(refusal("a.xlsx", "PK\x03\x04…").contains("save the sheet as .xlsx or CSV"));
    assert!(refusal("a.parquet", "version https://git-lfs.github.com/spec/v1\n").contains("git lfs pull"));
    assert!(refusal("a.yaml", "- prompt: A\n").contains("convert it to JSON or CSV"));
    assert!(refusal("a.txt", &utf16("A\nB\n")[2..]).contains("save the file as UTF-8"));
    assert!(refusal("a.csv", b"Th\xe8me;Frage\n1;A\n").contains("save the file as UTF-8"));
    assert!(refusal("a.csv", "prompt,Prompt\nA,B\n").contains("two of its columns are named `Prompt`"));
    assert!(refusal("a.jsonl.zst", &zstd(&"\"A\"\n".repeat(9))[..12]).contains("cannot read"));
    assert!(refusal("a.jsonl", "").contains("it has no records"));
    assert!(refusal("a.jsonl.gz", &gzip(&"\"A\"\n".repeat(9))[..20]).contains("cannot read"));
}

#[test]
#[ignore = "needs TRUETOKEN_DATA"]
fn public_datasets_are_read_without_flags() {
    let sources = Source::find(&[truetoken_testkit::shared_data().join("prompts")]).unwrap();
    let mix = Mix::read(&sources, &Selection::default()).unwrap();
    let counts: Vec<_> = mix.counts().iter().map(|count| (&*count.source, count.read, count.bad)).collect();
    let expected = [
        ("BFCL_v4_multiple.json", 200, 0),
        ("BFCL_v4_simple_python.json", 400, 0),
        ("HumanEval.jsonl.gz", 164, 0),
        ("awesome_prompts.csv", 218, 0),
        ("glaive_toolcall_en_demo.json", 300, 0),
        ("gsm8k_test.jsonl", 1319, 0),
        ("gsm8k_train.jsonl", 7473, 0),
        ("mt_bench_question.jsonl", 80, 0),
        ("self_instruct_seed_tasks.jsonl", 175, 0),
        ("self_instruct_user_oriented.jsonl", 252, 0),
        ("sharegpt_dummy_conversation.json", 500, 0),
        // Three conversations have images.
        ("torchspec_kimi_k25_conversations.jsonl", 8, 3),
    ];
    assert_eq!(counts, expected);
}
