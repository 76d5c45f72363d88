//! Compares the ids that a server makes of a conversation with those of the model's own template.

use reqwest::Method;
use serde::Deserialize;
use serde_json::{Value, json};
use truetoken_codec::{Conversation, Quoting, Tokenizer};
use truetoken_turn::{Dialect, Server};

use super::Witness;
use crate::{
    checks::Author,
    judge::{Outcome, Symptom},
    text::quoted,
};

/// How many tokens to show on each side of the first difference.
const SHOWN: (usize, usize) = (3, 12);

pub(super) async fn compare(
    conversations: &[Conversation],
    author: Author<'_>,
) -> (Outcome, Option<Witness>) {
    let inapplicable = |reason: &str| (Outcome::Inapplicable(reason.into()), None);
    let server = &author.target.server;
    let Some(codec) = author.target.codec() else { return inapplicable("needs --model") };
    let route = if server.dialect == Dialect::LlamaCpp { "/apply-template" } else { "/tokenize" };
    for conversation in conversations {
        let (ours, tokenizer) = match (codec.render(conversation, Quoting::Reference), codec.tokenizer()) {
            (Ok(ours), Ok(tokenizer)) => (ours, tokenizer),
            (Err(error), _) | (_, Err(error)) => return inapplicable(&error.to_string()),
        };
        let mut body = author.body(conversation.clone());
        if let Some(fields) = body.as_object_mut() {
            fields.retain(|name, _| ["model", "messages", "tools"].contains(&name.as_str()));
        }
        let Some(theirs) = prompt_ids(server, route, &body).await else {
            return inapplicable("the server does not show its prompt's ids");
        };
        if theirs != ours.ids {
            let at = ours.ids.iter().zip(&theirs).take_while(|(ours, theirs)| ours == theirs).count();
            let around = |ids: &[u32]| {
                quoted(&spell(&ids[at.saturating_sub(SHOWN.0)..ids.len().min(at + SHOWN.1)], tokenizer))
            };
            let id = |ids: &[u32]| ids.get(at).map_or("the end".into(), |id| format!("id {id}"));
            let evidence = format!(
                "token {at} is {} in the server's {}, and {} in the model's own {}",
                id(&theirs),
                around(&theirs),
                id(&ours.ids),
                around(&ours.ids)
            );
            let answer = format!(
                "The server's prompt:\n{}\n\nThe model's own:\n{}",
                spell(&theirs, tokenizer),
                ours.text
            );
            return (
                Symptom::WrongPrompt.shown_by(evidence).into(),
                Some(Witness::Lookup { route, body, answer }),
            );
        }
    }
    (Outcome::Passed, None)
}

async fn prompt_ids(server: &Server, route: &str, body: &Value) -> Option<Vec<u32>> {
    let endpoint = server.dialect.has_token_mode().then_some(&server.endpoint)?;
    let post = async |route, body: &Value| {
        endpoint.look_up(endpoint.request(Method::POST, route).json(body)).await.ok()
    };
    let mut answer = post(route, body).await?;
    if server.dialect == Dialect::LlamaCpp {
        let text = json!({"model": body["model"], "content": answer["prompt"], "add_special": true, "parse_special": true});
        answer = post("/tokenize", &text).await?;
    }
    Vec::deserialize(&answer["tokens"]).ok().filter(|ids| !ids.is_empty())
}

/// Ids that the vocabulary lacks are shown by number.
fn spell(ids: &[u32], tokenizer: &Tokenizer) -> String {
    tokenizer.decode(ids).unwrap_or_else(|_| format!("{ids:?}"))
}
