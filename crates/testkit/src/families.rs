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
    /// The markup that ends the reasoning.
    pub end_of_reasoning: &'static str,
    /// The text with which a call is whole.
    pub end_of_call: &'static str,
    /// What makes `call` malformed.
    damage: Damage,
    /// The token that ends a turn which answers.
    pub end_after_answer: &'static str,
    /// The token that ends a turn which calls.
    pub end_after_call: &'static str,
    message_opening: &'static str,
    prompt_ending: &'static str,
    /// The added tokens, beside the end tokens.
    tokens: &'static str,
    /// What the family's templates are known by.
    signature: &'static str,
}

#[derive(Debug)]
struct Damage {
    part: &'static str,
    replacement: &'static str,
}

impl Specimen {
    /// The first row of this family.
    pub fn of(family: &str) -> &'static Self {
        SPECIMENS.iter().find(|specimen| specimen.family == family).expect("a family with a specimen")
    }

    /// A turn whose call is malformed.
    pub fn damaged_call(&self) -> String {
        self.call.replace(self.damage.part, self.damage.replacement)
    }

    /// A model folder. Its template shows each message's role and text and its calls' arguments, and is otherwise
    /// not the family's.
    pub fn toy(&self) -> TempDir {
        let Self { signature, message_opening, prompt_ending, end_after_answer, .. } = self;
        let template = format!(
            "{{# It can think. {signature} #}}{{% for m in messages %}}{message_opening}{{{{ m.role }}}}: {{{{ m.content }}}}\
             {{% for call in m.tool_calls or [] %}}{{{{ call.function.arguments | tojson }}}}{{% endfor %}}\
             {end_after_answer}{{% endfor %}}{{{{ {prompt_ending:?} }}}}"
        );
        let mut tokens: Vec<_> =
            self.tokens.split(' ').chain([self.end_after_answer, self.end_after_call]).collect();
        tokens.dedup();
        crate::toy::byte_level(&tokens, &template, end_after_answer)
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
        end_of_reasoning: "<|close|>think<|sep|>",
        end_of_call: "<|close|>call<|sep|>",
        damage: Damage { part: "<|close|>argument<|sep|>", replacement: "" },
        end_after_answer: "<|end_of_msg|>",
        end_after_call: "<|end_of_msg|>",
        message_opening: "<|open|>message<|sep|>",
        prompt_ending: "<|open|>message<|sep|><|open|>think<|sep|>",
        tokens: "<|open|> <|close|> <|sep|> <|media_pad|>",
        signature: "",
    },
    Specimen {
        family: "qwen3",
        model: "Qwen/Qwen3-32B",
        answer: "<think>\nPlan.\n</think>\n\nHi.",
        call: "<think>\nPlan.\n</think>\n\n<tool_call>\n{\"name\": \"glob\", \"arguments\": {\"pattern\": \"*\"}}\n\
               </tool_call>",
        empty: "<think>\nPlan.\n</think>\n\n",
        end_of_reasoning: "</think>",
        end_of_call: "</tool_call>",
        damage: Damage { part: "}}", replacement: "}" },
        end_after_answer: "<|im_end|>",
        end_after_call: "<|im_end|>",
        message_opening: "<|im_start|>",
        prompt_ending: "<|im_start|>assistant\n",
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
        end_of_reasoning: "</think>",
        end_of_call: "</function>",
        damage: Damage { part: "</parameter>\n", replacement: "" },
        end_after_answer: "<|im_end|>",
        end_after_call: "<|im_end|>",
        message_opening: "<|im_start|>",
        prompt_ending: "<|im_start|>assistant\n<think>\n",
        tokens: QWEN_TOKENS,
        signature: "<tool_call> <function=",
    },
    Specimen {
        family: "glm",
        model: "zai-org/GLM-5",
        answer: "Plan.</think>Hi.",
        call: "Plan.</think><tool_call>glob<arg_key>pattern</arg_key><arg_value>*</arg_value></tool_call>",
        empty: "Plan.</think>",
        end_of_reasoning: "</think>",
        end_of_call: "</tool_call>",
        damage: Damage { part: "</arg_key>", replacement: "" },
        end_after_answer: "<|user|>",
        end_after_call: "<|observation|>",
        message_opening: "<|system|>",
        prompt_ending: "<|assistant|><think>",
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
        end_of_reasoning: "</think>",
        end_of_call: "<｜tool▁call▁end｜>",
        damage: Damage { part: "}", replacement: "" },
        end_after_answer: "<｜end▁of▁sentence｜>",
        end_after_call: "<｜end▁of▁sentence｜>",
        message_opening: "<｜User｜>",
        prompt_ending: "<｜Assistant｜><think>",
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
        end_of_reasoning: "</think>",
        end_of_call: "</｜DSML｜invoke>",
        damage: Damage { part: "</｜DSML｜parameter>", replacement: "" },
        end_after_answer: "<｜end▁of▁sentence｜>",
        end_after_call: "<｜end▁of▁sentence｜>",
        message_opening: "<｜User｜>",
        prompt_ending: "<｜Assistant｜><think>",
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
        end_of_reasoning: "</think>",
        end_of_call: "</invoke>",
        damage: Damage { part: "</invoke>\n", replacement: "" },
        end_after_answer: "[e~[",
        end_after_call: "[e~[",
        message_opening: "]~b]",
        prompt_ending: "]~b]ai\n<think>\n",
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
        end_of_reasoning: "<|end|><|start|>assistant<|channel|>final<|message|>",
        end_of_call: "<|call|>",
        damage: Damage { part: "}", replacement: "" },
        end_after_answer: "<|return|>",
        end_after_call: "<|call|>",
        message_opening: "<|start|>",
        prompt_ending: "<|start|>assistant",
        tokens: "<|start|> <|channel|> <|constrain|> <|message|> <|end|>",
        signature: "<|channel|>",
    },
    Specimen {
        family: "mimo",
        model: "XiaomiMiMo/MiMo-V2.6-Distill-Qwen-9B",
        answer: "<think>Plan.</think>Hi.",
        call: "<think>Plan.</think><tool_call><function=glob><parameter=pattern>*</parameter></function>\
               </tool_call>",
        empty: "<think>Plan.</think>",
        end_of_reasoning: "</think>",
        end_of_call: "</function>",
        damage: Damage { part: "</parameter>", replacement: "" },
        end_after_answer: "<|im_end|>",
        end_after_call: "<|im_end|>",
        message_opening: "<|im_start|>",
        prompt_ending: "<|im_start|>assistant\n",
        tokens: QWEN_TOKENS,
        signature: "<tool_call><function=",
    },
    Specimen {
        family: "minimax-m3",
        model: "MiniMaxAI/MiniMax-M3",
        answer: "Plan.</mm:think>Hi.",
        call: "Plan.</mm:think>]<]minimax[>[<tool_call>\n]<]minimax[>[<invoke name=\"glob\">]<]minimax[>\
               [<pattern>*]<]minimax[>[</pattern>]<]minimax[>[</invoke>\n]<]minimax[>[</tool_call>",
        empty: "Plan.</mm:think>",
        end_of_reasoning: "</mm:think>",
        end_of_call: "</invoke>",
        damage: Damage { part: "]<]minimax[>[</pattern>", replacement: "" },
        end_after_answer: "[e~[",
        end_after_call: "[e~[",
        message_opening: "]~b]",
        prompt_ending: "]~b]ai\n<mm:think>",
        tokens: "]~b] <mm:think> </mm:think> ]<]minimax[>[ <tool_call> </tool_call>",
        signature: "]<]minimax[>[",
    },
    Specimen {
        family: "hy4",
        model: "tencent/Hy4-flash",
        answer: "Plan.</think:opensource>Hi.",
        call: "Plan.</think:opensource><tool_calls:opensource>\
               <tool_call:opensource>glob<arg_key:opensource>pattern</arg_key:opensource>\
               <arg_value:opensource>*</arg_value:opensource></tool_call:opensource>\
               </tool_calls:opensource>",
        empty: "Plan.</think:opensource>",
        end_of_reasoning: "</think:opensource>",
        end_of_call: "</tool_call:opensource>",
        damage: Damage { part: "</arg_value:opensource>", replacement: "" },
        end_after_answer: "<｜hy_end:opensource｜>",
        end_after_call: "<｜hy_end:opensource｜>",
        message_opening: "<｜hy_start:opensource｜>",
        prompt_ending: "<｜hy_start:opensource｜>assistant<think:opensource>",
        tokens: "<｜hy_start:opensource｜> <think:opensource> </think:opensource> <tool_calls:opensource> \
               </tool_calls:opensource> <tool_call:opensource> </tool_call:opensource> \
               <arg_key:opensource> </arg_key:opensource> <arg_value:opensource> </arg_value:opensource>",
        signature: "",
    },
    Specimen {
        family: "gemma-4",
        model: "google/gemma-4-31B-it",
        answer: "<|channel>thought\nPlan.\n<channel|>Hi.",
        call: "<|channel>thought\nPlan.\n<channel|><|tool_call>call:glob{pattern:<|\"|>*<|\"|>}<tool_call|>",
        empty: "<|channel>thought\nPlan.\n<channel|>",
        end_of_reasoning: "<channel|>",
        end_of_call: "<tool_call|>",
        damage: Damage { part: "}", replacement: "" },
        end_after_answer: "<turn|>",
        end_after_call: "<|tool_response>",
        message_opening: "<|turn>",
        prompt_ending: "<|turn>model\n",
        tokens: "<|turn> <|channel> <channel|> <|tool_call> <tool_call|> <|\"|>",
        signature: "<|tool_call>call:",
    },
    Specimen {
        family: "mistral",
        model: "mistralai/Mistral-Large-4",
        answer: "[THINK]Plan.[/THINK]Hi.",
        call: "[THINK]Plan.[/THINK][TOOL_CALLS]glob[ARGS]{\"pattern\": \"*\"}",
        empty: "[THINK]Plan.[/THINK]",
        end_of_reasoning: "[/THINK]",
        end_of_call: "}",
        damage: Damage { part: "}", replacement: "" },
        end_after_answer: "</s>",
        end_after_call: "</s>",
        message_opening: "[INST]",
        prompt_ending: "[/INST]",
        tokens: "[INST] [/INST] [THINK] [/THINK] [TOOL_CALLS] [ARGS]",
        signature: "[TOOL_CALLS][ARGS]",
    },
    // Variants that write otherwise than their family's first row.
    Specimen {
        family: "deepseek-dsml",
        model: "deepseek-ai/DeepSeek-V4.1-Flash",
        answer: "Plan.</think>Hi.",
        call: "Plan.</think>\n\n<｜DSML｜ calls>\n<｜DSML｜ invoke name=\"glob\">\n\
               <｜DSML｜ parameter name=\"pattern\" string=\"true\">*</｜DSML｜ parameter>\n</｜DSML｜ invoke>\n\
               </｜DSML｜ calls>",
        empty: "Plan.</think>\n\n",
        end_of_reasoning: "</think>",
        end_of_call: "</｜DSML｜ invoke>",
        damage: Damage { part: "</｜DSML｜ parameter>", replacement: "" },
        end_after_answer: "<｜end▁of▁sentence｜>",
        end_after_call: "<｜end▁of▁sentence｜>",
        message_opening: "<｜User｜>",
        prompt_ending: "<｜Assistant｜><think>",
        tokens: "<｜User｜> <｜Assistant｜> <think> </think> ｜DSML｜",
        signature: "<｜DSML｜ calls>",
    },
    Specimen {
        family: "qwen3-xml",
        model: "nvidia/NVIDIA-Nemotron-3-Ultra",
        answer: "Plan.</think>Hi.",
        call: "Plan.</think>\n<tool_call>\n<function=glob>\n<parameter=pattern>\n*\n</parameter>\n\
               </function>\n</tool_call>\n",
        empty: "Plan.</think>",
        end_of_reasoning: "</think>",
        end_of_call: "</function>",
        damage: Damage { part: "</parameter>\n", replacement: "" },
        end_after_answer: "<|im_end|>",
        end_after_call: "<|im_end|>",
        message_opening: "<|im_start|>",
        prompt_ending: "<|im_start|>assistant\n<think>\n",
        tokens: QWEN_TOKENS,
        signature: "<tool_call> <function= truncate_history_thinking medium_effort",
    },
    Specimen {
        family: "qwen3-xml",
        model: "stepfun-ai/Step-3.5-Flash",
        answer: "Plan.\n</think>\nHi.",
        call: "Plan.\n</think>\n<tool_call>\n<function=glob>\n<parameter=pattern>\n*\n</parameter>\n\
               </function>\n</tool_call>",
        empty: "Plan.\n</think>\n",
        end_of_reasoning: "</think>",
        end_of_call: "</function>",
        damage: Damage { part: "</parameter>\n", replacement: "" },
        end_after_answer: "<|im_end|>",
        end_after_call: "<|im_end|>",
        message_opening: "<|im_start|>",
        prompt_ending: "<|im_start|>assistant\n<think>\n",
        tokens: QWEN_TOKENS,
        signature: "<tool_call> <function= <|im_start|>tool_response",
    },
];
