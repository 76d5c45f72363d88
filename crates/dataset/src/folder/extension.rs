//! Stores a line as what it adds to an earlier one.
//!
//! Each turn of a session repeats all the turns before it, so whole lines would grow with the square of its length.
//! [`RecentLines`] writes extensions, and [`Resolver`](super::resolver::Resolver) makes them whole again.

use std::{collections::VecDeque, sync::LazyLock};

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::Value;
use truetoken_codec::shared_length;
use xxhash_rust::xxh3::xxh3_64_with_seed;

/// Ids are compared in blocks of this many, so that only a hash of each block need be kept.
const BLOCK_TOKENS: usize = 32;
/// How many branches of one conversation can be extended. Sessions that open alike are such branches.
const MAX_BRANCHES: usize = 256;
/// The fields of a whole line that an extension stands for.
const CONTENT_FIELDS: [&str; 4] = ["input_ids", "loss_mask", "messages", "tools"];

/// Secret, so that nobody can write two texts with one hash.
static HASH_SEED: LazyLock<u64> = LazyLock::new(rand::random);

/// A row or a failure.
pub(crate) trait Extensible: Serialize + DeserializeOwned {
    fn id(&self) -> &str;

    /// Exchanges its own fields for those of `content`.
    fn swap_content(&mut self, content: &mut Content);

    /// Removes the `extends` of a line that was just parsed.
    fn take_extension(&mut self) -> Option<Box<Extension>>;

    fn take_content(&mut self) -> Content {
        let mut content = Content::default();
        self.swap_content(&mut content);
        content
    }
}

/// The part of a line that grows with its conversation.
#[derive(Clone, Debug, Default)]
pub(crate) struct Content {
    pub(crate) input_ids: Vec<u32>,
    pub(crate) loss_mask: Vec<u8>,
    pub(crate) messages: Vec<Value>,
    pub(crate) tools: Vec<Value>,
}

/// A line's `extends`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Extension {
    /// That of an earlier line in the same file.
    pub(super) id: String,
    /// How many of that line's ids begin this one's. Here their mask is 0.
    kept_tokens: usize,
    kept_messages: usize,
    new_ids: Vec<u32>,
    new_mask: Vec<u8>,
    new_messages: Vec<Value>,
    /// Absent if they are the same.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    new_tools: Option<Vec<Value>>,
}

impl Extension {
    /// Makes the earlier line's `content` this line's.
    pub(super) fn apply(self, content: &mut Content) -> Result<(), String> {
        if self.kept_tokens > content.input_ids.len() || self.kept_messages > content.messages.len() {
            return Err(format!("it keeps more of `{}` than that has", self.id));
        }
        content.input_ids.truncate(self.kept_tokens);
        content.input_ids.extend(self.new_ids);
        content.loss_mask = vec![0; self.kept_tokens];
        content.loss_mask.extend(self.new_mask);
        content.messages.truncate(self.kept_messages);
        content.messages.extend(self.new_messages);
        if let Some(tools) = self.new_tools {
            content.tools = tools;
        }
        Ok(())
    }
}

/// Enough of a written line to tell how much of it another repeats.
struct Fingerprint {
    id: String,
    blocks: Vec<u64>,
    messages: Vec<u64>,
    tools: u64,
}

/// What two lines begin with alike. More tokens count first.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Overlap {
    tokens: usize,
    messages: usize,
}

impl Fingerprint {
    fn of(id: &str, content: &Content) -> serde_json::Result<Self> {
        Ok(Self {
            id: id.into(),
            blocks: content.input_ids.as_chunks().0.iter().map(hash_block).collect(),
            messages: content.messages.iter().map(hash_json).collect::<Result<_, _>>()?,
            tools: hash_json(&content.tools)?,
        })
    }

    fn overlap(&self, other: &Self, prompt_tokens: usize) -> Overlap {
        let tokens = shared_length(&self.blocks, &other.blocks) * BLOCK_TOKENS;
        Overlap {
            tokens: tokens.min(prompt_tokens),
            messages: shared_length(&self.messages, &other.messages),
        }
    }

    /// Whether this is a later turn of `earlier`'s branch. A client may rewrite a row's last message, the output.
    fn follows(&self, earlier: &Self) -> bool {
        let prompt = &earlier.messages[..earlier.messages.len().saturating_sub(1)];
        self.messages.len() > earlier.messages.len() && self.messages.starts_with(prompt)
    }

    fn bytes(&self) -> usize {
        size_of::<Self>() + self.id.len() + size_of_val(&*self.blocks) + size_of_val(&*self.messages)
    }
}

/// The latest line of each branch of one conversation, in one file.
#[derive(Default)]
pub(crate) struct RecentLines {
    branches: VecDeque<Fingerprint>,
    /// A line that repeats fewer tokens is stored whole.
    min_kept_tokens: usize,
}

/// A line that is ready to be written.
pub(crate) struct Encoded {
    /// With its newline.
    pub(crate) line: Vec<u8>,
    fingerprint: Fingerprint,
    /// The branch whose latest line it becomes.
    continued_branch: Option<usize>,
}

impl RecentLines {
    pub(crate) fn extending_from(min_kept_tokens: usize) -> Self {
        Self { min_kept_tokens, ..Self::default() }
    }

    /// `item` as an extension of the line that it has most in common with, or whole.
    pub(crate) fn encode(&self, mut item: impl Extensible) -> serde_json::Result<Encoded> {
        let mut content = item.take_content();
        let fingerprint = Fingerprint::of(item.id(), &content)?;
        let prompt_tokens = content.loss_mask.iter().take_while(|&&bit| bit == 0).count();
        let overlaps = self.branches.iter().map(|branch| fingerprint.overlap(branch, prompt_tokens));
        let closest = overlaps.enumerate().max_by_key(|&(_, overlap)| overlap);

        let mut line = match closest {
            Some((branch, overlap))
                if overlap != Overlap::default() && overlap.tokens >= self.min_kept_tokens =>
            {
                let earlier = &self.branches[branch];
                let extension = Extension {
                    id: earlier.id.clone(),
                    kept_tokens: overlap.tokens,
                    kept_messages: overlap.messages,
                    new_ids: content.input_ids.split_off(overlap.tokens),
                    new_mask: content.loss_mask.split_off(overlap.tokens),
                    new_messages: content.messages.split_off(overlap.messages),
                    new_tools: (fingerprint.tools != earlier.tools).then_some(content.tools),
                };
                json_with(&item, &extension)?
            }
            _ => {
                item.swap_content(&mut content);
                serde_json::to_vec(&item)?
            }
        };
        line.push(b'\n');
        let closest_branch = closest.map(|(branch, _)| branch);
        let continued_branch = closest_branch.filter(|&branch| fingerprint.follows(&self.branches[branch]));
        Ok(Encoded { line, fingerprint, continued_branch })
    }

    /// Lets later lines extend this one. Call it only once the line is in the file.
    pub(crate) fn remember(&mut self, written: Encoded) {
        if let Some(branch) = written.continued_branch {
            self.branches.remove(branch);
        }
        if self.branches.len() == MAX_BRANCHES {
            self.branches.pop_front();
        }
        self.branches.push_back(written.fingerprint);
    }

    /// About how much memory it takes.
    pub(crate) fn bytes(&self) -> usize {
        self.branches.iter().map(Fingerprint::bytes).sum()
    }
}

/// The content's fields are left out, so that a program which expects whole lines cannot take a part for the whole.
fn json_with(item: &impl Serialize, extension: &Extension) -> serde_json::Result<Vec<u8>> {
    let mut json = serde_json::to_value(item)?;
    if let Value::Object(fields) = &mut json {
        fields.retain(|name, _| !CONTENT_FIELDS.contains(&name.as_str()));
        fields.insert("extends".into(), serde_json::to_value(extension)?);
    }
    serde_json::to_vec(&json)
}

fn hash_block(ids: &[u32; BLOCK_TOKENS]) -> u64 {
    xxh3_64_with_seed(ids.map(u32::to_le_bytes).as_flattened(), *HASH_SEED)
}

/// Of the text, since the order of keys shows in a prompt.
fn hash_json(value: &impl Serialize) -> serde_json::Result<u64> {
    Ok(xxh3_64_with_seed(&serde_json::to_vec(value)?, *HASH_SEED))
}
