//! A toy model for each family, with turns as its real models write them. Tests run on every row.

use tempfile::TempDir;

/// One family's fixtures. The turns reason "Plan." and then say "Hi." or call `glob` with the pattern `*`.
#[derive(Debug)]
pub struct Specimen {
    /// The family's name.
    pub family: &'static str,
    /// The name of one of its models.
    pub model: &'static str,
    /// A turn that answers, without its end token.
    pub answer: &'static str,
    /// A turn that calls.
    pub call: &'static str,
    /// A turn that ends where the answer or the call is due.
    pub empty: &'static str,
    /// A part of `call`, and what makes the call malformed in its place.
    pub damage: [&'static str; 2],
    /// The token that ends a turn which answers, and one which calls.
    pub end_tokens: [&'static str; 2],
    /// What opens a user's message, and what ends the prompt.
    prompt: [&'static str; 2],
    /// The added tokens, beside the end tokens.
    tokens: &'static str,
    /// What the family's templates are known by.
    signature: &'static str,
}

impl Specimen {
    /// The row of this family.
    pub fn of(family: &str) -> &'static Self {
        SPECIMENS.iter().find(|specimen| specimen.family == family).expect("a family with a specimen")
    }

    /// A model folder. Its template shows each message's role, text and calls, and is otherwise not the family's.
    pub fn toy(&self) -> TempDir {
        let ([user, assistant], end, signature) = (self.prompt, self.end_tokens[0], self.signature);
        let template = format!(
            "{{# {signature} #}}{{% for m in messages %}}{user}{{{{ m.role }}}}: {{{{ m.content }}}}\
             {{% for call in m.tool_calls %}}{{{{ call.function | tojson }}}}{{% endfor %}}{end}{{% endfor %}}\
             {{{{ {assistant:?} }}}}"
        );
        let mut tokens: Vec<_> = self.tokens.split(' ').chain(self.end_tokens).collect();
        tokens.dedup();
        crate::toy::byte_level(&tokens, &template, end)
    }
}

const QWEN_TOKENS: &str =
    "<|im_start|> <think> </think> <tool_call> </tool_call> <tool_response> <|fim_pad|>";

/// Every family but `kimi-k2`, which has tests of its own, and `plain`.
pub static SPECIMENS: &[Specimen] = &[
    Specimen {
        family: "kimi-k3",
        model: "moonshotai/Kimi-K3",
        answer: "Plan.<|close|>think<|sep|><|open|>response<|sep|>Hi.<|close|>response<|sep|><|close|>message<|sep|>",
        call: "Plan.<|close|>think<|sep|><|open|>response<|sep|><|close|>response<|sep|><|open|>tools<|sep|>\
               <|open|>call tool=\"glob\" index=\"1\"<|sep|><|open|>argument key=\"pattern\" type=\"string\"<|sep|>*\
               <|close|>argument<|sep|><|close|>call<|sep|><|close|>tools<|sep|><|close|>message<|sep|>",
        empty: "Plan.<|close|>think<|sep|><|open|>response<|sep|><|close|>response<|sep|><|close|>message<|sep|>",
        damage: ["<|close|>argument<|sep|>", ""],
        end_tokens: ["<|end_of_msg|>", "<|end_of_msg|>"],
        prompt: ["<|open|>message<|sep|>", "<|open|>message<|sep|><|open|>think<|sep|>"],
        tokens: "<|open|> <|close|> <|sep|>",
        signature: "",
    },
    Specimen {
        family: "qwen3",
        model: "Qwen/Qwen3-32B",
        answer: "<think>\nPlan.\n</think>\n\nHi.",
        call: "<think>\nPlan.\n</think>\n\n<tool_call>\n{\"name\": \"glob\", \"arguments\": {\"pattern\": \"*\"}}\n\
               </tool_call>",
        empty: "<think>\nPlan.\n</think>\n\n",
        damage: ["}}", "}"],
        end_tokens: ["<|im_end|>", "<|im_end|>"],
        prompt: ["<|im_start|>", "<|im_start|>assistant\n"],
        tokens: QWEN_TOKENS,
        signature: "<tool_call>{\"arguments\"}",
    },
    Specimen {
        family: "qwen3-xml",
        model: "Qwen/Qwen3.5-27B",
        answer: "Plan.\n</think>\n\nHi.",
        call: "Plan.\n</think>\n\n<tool_call>\n<function=glob>\n<parameter=pattern>\n*\n</parameter>\n</function>\n\
               </tool_call>",
        empty: "Plan.\n</think>\n\n",
        damage: ["</parameter>\n", ""],
        end_tokens: ["<|im_end|>", "<|im_end|>"],
        prompt: ["<|im_start|>", "<|im_start|>assistant\n<think>\n"],
        tokens: QWEN_TOKENS,
        signature: "<tool_call><function=",
    },
    Specimen {
        family: "glm",
        model: "zai-org/GLM-5",
        answer: "Plan.</think>Hi.",
        call: "Plan.</think><tool_call>glob<arg_key>pattern</arg_key><arg_value>*</arg_value></tool_call>",
        empty: "Plan.</think>",
        damage: ["</arg_key>", ""],
        end_tokens: ["<|user|>", "<|observation|>"],
        prompt: ["<|system|>", "<|assistant|><think>"],
        tokens: "<|system|> <|assistant|> <think> </think> <tool_call> </tool_call> <arg_key> </arg_key> \
                 <arg_value> </arg_value>",
        signature: "<|observation|><arg_key></arg_key><arg_value>",
    },
    Specimen {
        family: "deepseek-v3.1",
        model: "deepseek-ai/DeepSeek-V3.1",
        answer: "Plan.</think>Hi.",
        call: "Plan.</think><｜tool▁calls▁begin｜><｜tool▁call▁begin｜>glob<｜tool▁sep｜>{\"pattern\": \"*\"}\
               <｜tool▁call▁end｜><｜tool▁calls▁end｜>",
        empty: "Plan.</think>",
        damage: ["}", ""],
        end_tokens: ["<｜end▁of▁sentence｜>", "<｜end▁of▁sentence｜>"],
        prompt: ["<｜User｜>", "<｜Assistant｜><think>"],
        tokens: "<｜User｜> <｜Assistant｜> <think> </think> <｜tool▁calls▁begin｜> <｜tool▁calls▁end｜> \
                 <｜tool▁call▁begin｜> <｜tool▁sep｜> <｜tool▁call▁end｜>",
        signature: "<｜tool▁sep｜>",
    },
    Specimen {
        family: "deepseek-dsml",
        model: "deepseek-ai/DeepSeek-V4-Flash",
        answer: "Plan.</think>Hi.",
        call: "Plan.</think>\n\n<｜DSML｜tool_calls>\n<｜DSML｜invoke name=\"glob\">\n\
               <｜DSML｜parameter name=\"pattern\" string=\"true\">*</｜DSML｜parameter>\n</｜DSML｜invoke>\n\
               </｜DSML｜tool_calls>",
        empty: "Plan.</think>\n\n",
        damage: ["</｜DSML｜parameter>", ""],
        end_tokens: ["<｜end▁of▁sentence｜>", "<｜end▁of▁sentence｜>"],
        prompt: ["<｜User｜>", "<｜Assistant｜><think>"],
        tokens: "<｜User｜> <｜Assistant｜> <think> </think> ｜DSML｜",
        signature: "<｜DSML｜tool_calls>",
    },
    Specimen {
        family: "minimax-m2",
        model: "MiniMaxAI/MiniMax-M2.5",
        answer: "Plan.\n</think>\n\nHi.",
        call: "Plan.\n</think>\n\n\n<minimax:tool_call>\n<invoke name=\"glob\">\n\
               <parameter name=\"pattern\">*</parameter>\n</invoke>\n</minimax:tool_call>",
        empty: "Plan.\n</think>\n\n",
        damage: ["</invoke>\n", ""],
        end_tokens: ["[e~[", "[e~["],
        prompt: ["]~b]", "]~b]ai\n<think>\n"],
        tokens: "]~b] <think> </think> <minimax:tool_call> </minimax:tool_call>",
        signature: "<minimax:tool_call>",
    },
    Specimen {
        family: "gpt-oss",
        model: "openai/gpt-oss-120b",
        answer: "<|channel|>analysis<|message|>Plan.<|end|><|start|>assistant<|channel|>final<|message|>Hi.",
        call: "<|channel|>analysis<|message|>Plan.<|end|><|start|>assistant to=functions.glob\
               <|channel|>commentary json<|message|>{\"pattern\": \"*\"}",
        empty: "<|channel|>analysis<|message|>Plan.<|end|>",
        damage: ["}", ""],
        end_tokens: ["<|return|>", "<|call|>"],
        prompt: ["<|start|>", "<|start|>assistant"],
        tokens: "<|start|> <|channel|> <|constrain|> <|message|> <|end|>",
        signature: "<|channel|>",
    },
];
