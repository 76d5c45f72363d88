//! Grammars and schemas that hold a call to its tool's schema. The grammars are in GBNF, which llama.cpp and
//! xgrammar both read.

use std::{cmp::Ordering, fmt::Write};

use serde_json::{Map, Value, json};

use crate::{
    family::{Arguments, Elements, LIST_ITEM, arguments},
    schema::{Allowed, resolve, type_of},
};

const TYPES: [&str; 6] = ["string", "number", "boolean", "null", "array", "object"];

const BOOLEAN: &str = r#""true" | "false""#;

/// Many keys can refer to one long enum, so a grammar can be far larger than its schemas.
const MAX_GRAMMAR_BYTES: usize = 4 << 20;

/// Whitespace is bounded, or a model that is barred from what it wants can write nothing else.
const JSON_RULES: &str = r#"value ::= object | array | quoted | number | "true" | "false" | "null"
object ::= "{" ws (member (ws "," ws member)* ws)? "}"
member ::= quoted ws ":" ws value
array ::= "[" ws (value (ws "," ws value)* ws)? "]"
quoted ::= "\"" ([^"\\\x00-\x1F] | "\\" (["\\/bfnrt] | "u" [0-9a-fA-F]{4}))* "\""
integer ::= "-"? ("0" | [1-9] [0-9]{0,18})
number ::= integer ("." [0-9]{1,20})? ([eE] [-+]? [0-9]{1,2})?
ws ::= [ \t\n]{0,20}
key ::= [a-zA-Z0-9_.]{1,64}
"#;

/// One way for the output to go on: `before`, then the arguments if there is a schema for them, then `after`.
pub(crate) struct Branch<'a> {
    pub(crate) before: String,
    pub(crate) arguments: Option<&'a Value>,
    pub(crate) after: &'static str,
}

/// A grammar for any one of `branches`. It holds arguments to the declared keys in their order, the required ones
/// present, and to their types and enums. Within a list or an object it asks only for the syntax.
///
/// Returns `None` if it would be too large, or if the arguments are JSON, for which a schema serves.
pub(crate) fn for_call(syntax: Arguments, branches: &[Branch<'_>]) -> Option<String> {
    let rules = match syntax {
        Arguments::Elements(elements) => raw_text(elements.close),
        Arguments::Tree { prefix } => tree_rules(prefix),
        Arguments::Literal { quote } => literal_rules(quote),
        Arguments::Json | Arguments::JsonToItsEnd | Arguments::Envelope => return None,
    };
    let mut room = MAX_GRAMMAR_BYTES;
    let mut choices = Vec::new();
    for branch in branches {
        let arguments = match branch.arguments {
            Some(schema) => sequence(syntax, members(syntax, schema, &mut room)?),
            None => String::new(),
        };
        choices.push(format!("({} {arguments} {})", literal(&branch.before), literal(branch.after)));
    }
    Some(format!("root ::= {}\n{rules}{JSON_RULES}", choices.join(" | ")))
}

/// The rule for one argument.
struct Member<'a> {
    /// Absent if it stands for any number of arguments that the schema does not declare.
    key: Option<&'a str>,
    rule: String,
    is_required: bool,
}

impl Member<'_> {
    fn repetition(&self) -> &'static str {
        match self.key {
            None => "*",
            Some(_) if self.is_required => "",
            Some(_) => "?",
        }
    }
}

fn members<'a>(syntax: Arguments, root: &'a Value, room: &mut usize) -> Option<Vec<Member<'a>>> {
    let schema = resolve(root, root);
    let required: Vec<_> =
        schema["required"].as_array().into_iter().flatten().filter_map(Value::as_str).collect();
    let declared = schema["properties"].as_object();
    let undeclared =
        required.iter().copied().filter(|key| declared.is_none_or(|keys| !keys.contains_key(*key)));
    let keys = declared.into_iter().flat_map(Map::keys).map(String::as_str).chain(undeclared);
    let required: foldhash::HashSet<_> = required.iter().copied().collect();
    let mut members = Vec::new();
    for key in keys {
        let rule = member(syntax, Some(key), &Allowed::for_key(root, key))?;
        *room = room.checked_sub(rule.len())?;
        members.push(Member { key: Some(key), rule, is_required: required.contains(key) });
    }
    if declared.is_none() && schema["additionalProperties"] != false {
        members.push(Member {
            key: None,
            rule: member(syntax, None, &Allowed::default())?,
            is_required: false,
        });
    }
    Some(members)
}

fn member(syntax: Arguments, key: Option<&str>, allowed: &Allowed<'_>) -> Option<String> {
    Some(match (syntax, key) {
        (Arguments::Elements(elements), Some(key)) => {
            element(elements, allowed, |kind| literal(&(elements.open)(key, kind)))
        }
        (Arguments::Elements(elements), None) => {
            element(elements, allowed, |kind| tag_with_any_key(elements, kind))
        }
        (Arguments::Tree { prefix }, _) => tree_element(prefix, key, &tree_value(prefix, allowed)),
        (Arguments::Literal { quote }, _) => {
            format!("({} \":\" {})", key.map_or("key".into(), literal), literal_value(quote, allowed))
        }
        _ => return None,
    })
}

fn sequence(syntax: Arguments, members: Vec<Member<'_>>) -> String {
    if matches!(syntax, Arguments::Literal { .. }) {
        return sequence_with_commas(members);
    }
    let rules: Vec<_> = members.iter().map(|member| [&member.rule, member.repetition()].concat()).collect();
    rules.join(" ")
}

/// Gemma 4's template sorts the keys, so that is the order that the model has learnt.
fn sequence_with_commas(mut members: Vec<Member<'_>>) -> String {
    members.sort_by_cached_key(|member| member.key.map(str::to_lowercase));
    let Some(first_required) = members.iter().position(|member| member.is_required) else {
        let rules: Vec<_> = members.iter().map(|member| member.rule.as_str()).collect();
        let any = rules.join(" | ");
        return if any.is_empty() { any } else { format!("(({any}) (\",\" ({any}))*)?") };
    };
    let rules = members.iter().enumerate().map(|(index, member)| match index.cmp(&first_required) {
        Ordering::Less => format!("({} \",\"){}", member.rule, member.repetition()),
        Ordering::Equal => member.rule.clone(),
        Ordering::Greater => format!("(\",\" {}){}", member.rule, member.repetition()),
    });
    rules.collect::<Vec<_>>().join(" ")
}

/// The types of which any value will do.
fn open_types<'a>(allowed: &'a Allowed<'_>) -> &'a [&'a str] {
    let has_unknown_type = allowed.types.iter().any(|kind| *kind != "integer" && !TYPES.contains(kind));
    if has_unknown_type || allowed.is_any() { &TYPES } else { &allowed.types }
}

/// One of a rule for each allowed type, and a literal for each allowed constant.
fn any_of(allowed: &Allowed<'_>, rule_of_type: fn(&str) -> &str, spell: impl Fn(&Value) -> String) -> String {
    let types = open_types(allowed).iter().map(|kind| rule_of_type(kind).into());
    let choices: Vec<String> =
        types.chain(allowed.literals.iter().map(|value| literal(&spell(value)))).collect();
    format!("({})", choices.join(" | "))
}

fn literal_value(quote: &str, allowed: &Allowed<'_>) -> String {
    fn rule_of_type(kind: &str) -> &str {
        match kind {
            "boolean" => BOOLEAN,
            "null" => r#""null""#,
            "array" => "list",
            "object" => "record",
            _ => kind,
        }
    }
    any_of(allowed, rule_of_type, |value| arguments::literal_value(quote, value))
}

fn literal_rules(quote: &str) -> String {
    let text = raw_text(quote);
    let quote = literal(quote);
    format!(
        r#"{text}string ::= {quote} text {quote}
item ::= string | number | {BOOLEAN} | "null" | list | record
list ::= "[" (item ("," item)*)? "]"
record ::= "{{" (field ("," field)*)? "}}"
field ::= [^:,{{}}<"\n]{{1,128}} ":" item
"#
    )
}

fn tree_value(prefix: &str, allowed: &Allowed<'_>) -> String {
    fn rule_of_type(kind: &str) -> &str {
        match kind {
            "string" => "text",
            "boolean" => BOOLEAN,
            "null" => r#""""#,
            "array" => "item*",
            "object" => "field*",
            _ => kind,
        }
    }
    any_of(allowed, rule_of_type, |value| {
        let mut text = String::new();
        arguments::write_tree(prefix, value, &mut text);
        text
    })
}

/// No grammar can make the two tags of an undeclared key agree. The parser checks that.
fn tree_element(prefix: &str, key: Option<&str>, value: &str) -> String {
    let key = key.map_or("name".into(), literal);
    let open = literal(&format!("{prefix}<"));
    let close = literal(&format!("{prefix}</"));
    format!("({open} {key} \">\" {value} {close} {key} \">\")")
}

/// Its `text` is anything that does not spell `]<]`, with which the prefix begins.
fn tree_rules(prefix: &str) -> String {
    let item = tree_element(prefix, Some(LIST_ITEM), "(text | field+)");
    let field = tree_element(prefix, None, "(text | field+)");
    format!(
        r#"text ::= ([^\u005D] | "]"+ ([^\u005D<] | "<" [^\u005D]))* ("]"+ "<"?)?
item ::= {item}
field ::= {field}
name ::= [^<>/\n]{{1,128}}
"#
    )
}

fn tag_with_any_key(elements: &Elements, kind: &str) -> String {
    let around_key: Vec<_> = (elements.open)("\0", kind).split('\0').map(literal).collect();
    around_key.join(" key ")
}

/// One argument. `open` gives the rule for what stands before a value of a type.
fn element(elements: &Elements, allowed: &Allowed<'_>, open: impl Fn(&str) -> String) -> String {
    let mut choices = Vec::new();
    for &kind in open_types(allowed) {
        match kind {
            "string" => choices.push(format!("{} text", open(kind))),
            "integer" => choices.push(format!("{} integer", open("number"))),
            "boolean" => choices.extend([true, false].map(|value| constant(elements, &value.into(), &open))),
            "null" => choices.push(constant(elements, &Value::Null, &open)),
            _ => choices.push(format!("{} {kind}", open(kind))),
        }
    }
    choices.extend(allowed.literals.iter().map(|value| constant(elements, value, &open)));
    format!("(({}) {})", choices.join(" | "), literal(elements.close))
}

fn constant(elements: &Elements, value: &Value, open: impl Fn(&str) -> String) -> String {
    format!("{} {}", open(type_of(value)), literal(&elements.write_value(value)))
}

/// The rule `text`: anything that does not spell the start of the closing tag, up to its second `<`.
fn raw_text(close: &str) -> String {
    let closer = close.trim().split('<').nth(1).unwrap_or_default();
    let after_bracket = closer.chars().rev().fold(None, |deeper: Option<String>, next| {
        let goes_on = deeper.map(|rule| format!(" | {} {rule}", literal(&next.to_string())));
        Some(format!(r"([^<\u{:04X}] [^<]*{})?", u32::from(next), goes_on.unwrap_or_default()))
    });
    format!("text ::= [^<]* (\"<\" {})*\n", after_bracket.unwrap_or_default())
}

fn literal(text: &str) -> String {
    let mut quoted = String::from('"');
    for character in text.chars() {
        let _ = match character {
            '"' | '\\' => write!(quoted, "\\{character}"),
            '\n' => write!(quoted, "\\n"),
            _ if character.is_control() => write!(quoted, "\\u{:04X}", u32::from(character)),
            _ => write!(quoted, "{character}"),
        };
    }
    quoted + "\""
}

/// The schema of `{"name": …, "arguments": …}` for any one of these tools.
pub(crate) fn for_envelope<'a>(tools: impl Iterator<Item = (&'a str, &'a Value)>) -> Value {
    let mut calls = Vec::new();
    let mut definitions = Map::new();
    for (index, (name, schema)) in tools.enumerate() {
        let place = format!("#/$defs/tool{index}");
        let mut schema = schema.clone();
        move_references(&mut schema, &place);
        definitions.insert(format!("tool{index}"), schema);
        calls.push(json!({
            "type": "object",
            "properties": {"name": {"const": name}, "arguments": {"$ref": place}},
            "required": ["name", "arguments"],
            "additionalProperties": false,
        }));
    }
    json!({"anyOf": calls, "$defs": definitions})
}

/// Makes a schema's references to its own parts hold once it stands at `place`.
fn move_references(schema: &mut Value, place: &str) {
    match schema {
        Value::Object(fields) => {
            if let Some(Value::String(target)) = fields.get_mut("$ref")
                && target.starts_with('#')
            {
                target.replace_range(..1, place);
            }
            fields.values_mut().for_each(|field| move_references(field, place));
        }
        Value::Array(items) => items.iter_mut().for_each(|item| move_references(item, place)),
        _ => {}
    }
}
