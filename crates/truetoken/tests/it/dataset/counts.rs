//! Rebuilt ids that are more or fewer than their provider counted.

use serde_json::{Value, json};
use truetoken_testkit::{Reply, Server};

use super::rig::{ANSWER, Rig, prompt_number};

/// Generates `rows` rows, for which `difference` gives our counts of prompt and output less the provider's.
fn generate(rows: usize, difference: fn(usize) -> [isize; 2]) -> (Rig, Value) {
    let rig = Rig::new(Server::OpenRouter, 0);
    let padding = "x".repeat(300);
    rig.prompts((0..rows).map(|number| json!(format!("Prompt {number:03} {padding}"))));
    let prompt = rig.prompt_tokens() / rows;
    let output = rig.upstream.encode(&format!("{ANSWER}<|im_end|>")).len();
    rig.upstream.script(move |request| {
        let [in_prompt, in_output] = difference(prompt_number(request));
        let reply = Reply::writes(ANSWER).prompted_with(prompt.saturating_add_signed(-in_prompt));
        reply.counted_as(output.saturating_add_signed(-in_output))
    });
    let report = rig.generate("").succeeded();
    (rig, report)
}

fn exported_rows(rig: &Rig, flags: &str) -> Value {
    rig.run(&format!("export run --out a.jsonl --json {flags}")).succeeded()["files"][0]["rows"].take()
}

#[test]
fn a_row_whose_counts_are_off_has_a_defect_and_is_not_exported() {
    let (rig, report) = generate(20, |number| match number {
        0 => [0, -200],
        1 => [200, 0],
        2 => [0, -1],
        3 => [-1, 0],
        _ => [0, 0],
    });
    assert_eq!([&report["defective"], &report["miscounted"]], [4, 4]);
    let stored = rig.lines("run/rows");
    assert_eq!(stored.iter().filter(|row| row["defects"][0]["kind"] == "miscounted").count(), 4);
    assert_eq!(rig.run("inspect run --json").succeeded()["defects"], json!({"miscounted": 4}));
    assert_eq!(exported_rows(&rig, ""), 16);
    assert_eq!(exported_rows(&rig, "--max-count-difference 1"), 18);
    assert_eq!(exported_rows(&rig, "--keep-defective"), 20);
}

#[test]
fn a_small_offset_in_nearly_all_rows_is_allowed_for_in_the_first_rows_too() {
    let (rig, report) = generate(20, |number| match number {
        // Where the others are one over, this one has lost a token.
        0 => [3, 0],
        1 => [3, -199],
        _ => [3, 1],
    });
    assert_eq!(report["defective"], 2);
    assert_eq!(rig.run("inspect run --json").succeeded()["defective"], 2);
    assert_eq!(exported_rows(&rig, ""), 18);
}

#[test]
fn an_offset_that_is_large_unsteady_or_seen_in_few_rows_is_not() {
    let (large, report) = generate(40, |_| [-200, 0]);
    assert_eq!(report["defective"], 40);
    large.run("export run --out a.jsonl").failed("40 miscounted; --max-count-difference");
    assert_eq!(generate(20, |number| [0, -1 - number as isize % 2]).1["defective"], 20);
    assert_eq!(generate(3, |_| [0, 1]).1["defective"], 3);
}
