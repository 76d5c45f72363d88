use serde_json::{Value, json};
use truetoken_codec::FaultKind;
use truetoken_turn::{Error, ErrorKind, Request};

use crate::scripted::*;

const FIRST: &str = "data:image/png;base64,AAAA";
const SECOND: &str = "https://example.com/b.png";
const HELLO: &str = "Plan.</think>Hi.";

fn image(url: &str) -> Value {
    json!({"type": "image_url", "image_url": {"url": url}})
}

fn asking_about(attachment: Value) -> Request {
    let mut request = task();
    let content = json!([{"type": "text", "text": "Look:"}, attachment]);
    request.conversation.messages = vec![message(json!({"role": "user", "content": content}))];
    request
}

fn with_result(mut request: Request, attachment: Value) -> Request {
    let call = json!({"id": "a", "type": "function", "function": {"name": "glob", "arguments": "{}"}});
    request.conversation.messages.extend([
        message(json!({"role": "assistant", "tool_calls": [call]})),
        message(json!({"role": "tool", "tool_call_id": "a", "content": [attachment]})),
    ]);
    request
}

#[tokio::test]
async fn images_go_in_order_beside_their_placeholders_with_every_job() {
    let request = with_result(asking_about(image(FIRST)), image(SECOND));
    let outcome = Scripted::writing(&["Plan.</think>", "Hi."]).taking_images().run(request).await;
    assert_eq!(outcome.turn(), ["Plan.", "Hi.", "stop"]);
    assert_eq!(outcome.asked.len(), 2);
    for asked in &outcome.asked {
        assert_eq!(*asked.job.images, [FIRST, SECOND]);
        assert_eq!(asked.prompt.matches(IMAGE_MARKER).count(), 2);
    }
}

#[tokio::test]
async fn a_placeholder_that_a_user_spells_is_no_image() {
    let with_image = Scripted::writing(&[HELLO]).taking_images().run(asking_about(image(FIRST))).await;
    let text = json!({"type": "text", "text": IMAGE_MARKER});
    let spelled = Scripted::writing(&[HELLO]).taking_images().run(asking_about(text)).await;
    assert_eq!(spelled.asked[0].prompt, with_image.asked[0].prompt);
    assert!(spelled.asked[0].job.prompt.len() > with_image.asked[0].job.prompt.len());
}

#[tokio::test]
async fn what_the_model_cannot_take_becomes_a_note_in_a_result() {
    let pdf =
        json!({"type": "file", "file": {"filename": "a.pdf", "file_data": "data:application/pdf;base64,AA"}});
    for (attachment, note) in [(pdf, "[Note: a file (a.pdf) was"), (image(FIRST), "[Note: an image was")] {
        let outcome = Scripted::writing(&[HELLO]).run(with_result(task(), attachment)).await;
        assert!(outcome.asked[0].prompt.contains(note), "{}", outcome.asked[0].prompt);
        assert!(outcome.asked[0].job.images.is_empty());
        assert_eq!(outcome.record().repairs[0].kind, FaultKind::RequestRejected);
    }
}

#[tokio::test]
async fn what_the_user_asks_about_is_refused_now_and_a_note_later() {
    let mut request = asking_about(image(FIRST));
    let outcome = Scripted::writing(&[HELLO]).run(request.clone()).await;
    assert_eq!(outcome.error().param.as_deref(), Some("messages"));

    request.conversation.messages.push(message(json!({"role": "user", "content": "Never mind."})));
    let outcome = Scripted::writing(&[HELLO]).run(request).await;
    assert!(outcome.asked[0].prompt.contains("[Note: an image was"));
}

#[tokio::test]
async fn an_image_that_the_server_refuses_does_not_end_the_conversation() {
    let refusal = Error::new(ErrorKind::Refused, "cannot identify image file");
    let script = Scripted::writing(&[]).then_failing(refusal).then_writing(HELLO).taking_images();
    let outcome = script.run(with_result(task(), image(FIRST))).await;
    assert_eq!(outcome.turn(), ["Plan.", "Hi.", "stop"]);
    assert!(outcome.asked[1].job.images.is_empty());
}

/// SGLang would open it on the server's machine.
#[tokio::test]
async fn a_file_name_is_never_sent_as_an_image() {
    for url in ["/etc/hostname", "file:///etc/hostname"] {
        let outcome = Scripted::writing(&[HELLO]).taking_images().run(asking_about(image(url))).await;
        assert_eq!(outcome.error().kind, ErrorKind::Refused);
    }
}
