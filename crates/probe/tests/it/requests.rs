//! The user's own requests, and the measures of the K2 Vendor Verifier.

use serde_json::{Value, json};
use truetoken_probe::{Options, Report, Requests};
use truetoken_testkit::{Server, Turn};

use crate::rig::*;

fn request(question: &str) -> Value {
    let schema = json!({"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]});
    json!({
        "model": "theirs", "stream": true, "stream_options": {"include_usage": false}, "temperature": 0.6,
        "messages": [{"role": "_input", "content": "Be brief."}, {"role": "user", "content": question}],
        "tools": [{"type": "function", "function": {"name": "read_file", "parameters": schema}}],
    })
}

fn options(file: &str) -> Options {
    let mut options = Options::default();
    options.requests = Some(file.parse().unwrap());
    options.trials = 1.try_into().unwrap();
    options
}

#[tokio::test]
async fn schema_accuracy_and_f1_are_the_verifiers() {
    let questions =
        ["Read the file a", "Read the file b", "Read the file c", "Read the file d", "Hello", "Bye"];
    let file: String = questions.map(|question| format!("{}\n", request(question))).concat();
    let reference = healthy(Server::OpenAi);
    // It misses the call for a and b, makes one for Bye, and gets the arguments for c wrong.
    let vendor = faulty(Server::Vllm, |request, turn| {
        let calls = match text(&request.messages().last()?["content"]) {
            "Read the file a" | "Read the file b" => Vec::new(),
            "Read the file c" => vec![("read_file".into(), "{}".into())],
            "Bye" => vec![("read_file".into(), r#"{"path":"x"}"#.into())],
            _ => return None,
        };
        Some(Turn { content: "Well.".into(), calls, ..turn }.written())
    });
    let mut both = run(targets(&[&reference, &vendor], &[]).await.unwrap(), options(&file)).await;
    both.use_reference(0);
    let both = json(&both);
    let scores = &both["targets"][1]["tool_calls"];
    // Precision is 2/3 and recall 2/4.
    assert_eq!(scores["f1"], json!({"non_streamed": 0.571, "streamed": 0.571}));
    assert_eq!(scores["schema_accuracy"]["streamed"]["count"], 2);
    assert_eq!(scores["schema_accuracy"]["streamed"]["trials"], 3);
    assert_eq!(sole(&both, "bad-arguments")["checks"], json!(["request 3"]));

    let saved = report(&reference, options(&file)).await.to_json();
    let mut later = report(&vendor, options(&file)).await;
    later.compare_with(Report::from_json(&saved).unwrap());
    assert!(later.to_terminal(false).contains("57.1% streamed, 57.1% not streamed"));
}

#[tokio::test]
async fn a_request_is_sent_as_written_however_its_file_was_saved() {
    let one = request("Read the file a");
    let files = [
        format!("{one}"),
        format!("\u{feff}{one:#}\r\n\r\n"),
        format!("[{one:#}]"),
        json!({"custom_id": "1", "method": "POST", "body": one}).to_string(),
    ];
    let mut expected = one.clone();
    expected.as_object_mut().unwrap().remove("stream_options");
    expected["model"] = truetoken_testkit::Upstream::MODEL.into();
    expected["stream"] = false.into();
    expected["messages"][0]["role"] = "system".into();
    for file in files {
        let upstream = healthy(Server::Vllm);
        assert!(report(&upstream, options(&file)).await.passed());
        let own: Vec<_> =
            upstream.requests().into_iter().filter(|sent| sent.body["temperature"] == 0.6).collect();
        assert_eq!(own.len(), 2);
        assert_eq!(own.iter().find(|sent| !sent.is_streamed()).unwrap().body, expected);
    }
}

#[test]
fn a_wrong_file_is_refused_with_its_place() {
    let error = |file: &str| file.parse::<Requests>().unwrap_err().to_string();
    let good = request("Hello");
    assert!(error(&format!("{good}\n{{\"messages\": [}}")).contains("line 2"));
    assert!(
        error(&format!("{good}\n{{\"prompt\": \"Hello\"}}"))
            .starts_with("request 2 has no list of `messages`")
    );
    assert!(error("7").starts_with("request 1"));
    assert!(error(" \n").contains("empty"));
}
