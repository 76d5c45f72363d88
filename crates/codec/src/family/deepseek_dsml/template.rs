//! DeepSeek V4's prompt. DeepSeek ships an encoder in place of a template, and this follows `DeepseekV4Encoding` in
//! deepseek-recipe 0.2.0. The instructions are the ones that the model was trained on, to the letter.

pub(super) const V4: &str = r#"
{%- set thinks = thinking if thinking is defined else enable_thinking -%}
{%- set keeps_all = tools or drop_thinking is false or 'tool' in messages | map(attribute='role') | list -%}
{%- set system = messages | selectattr('role', 'eq', 'system') | list -%}
{%- set turns = messages | rejectattr('role', 'eq', 'system') | list -%}

{%- macro text(message) -%}
  {%- if message.content is string -%}
    {{ message.content }}
  {%- else -%}
    {%- for part in message.content or [] %}{{ part.text }}{% endfor -%}
  {%- endif -%}
{%- endmacro -%}

<｜begin▁of▁sentence｜>
{%- if thinks and reasoning_effort == 'high' -%}
Reasoning Effort: Absolute maximum with no shortcuts permitted.
You MUST be very thorough in your thinking and comprehensively decompose the problem to resolve the root cause, rigorously stress-testing your logic against all potential paths, edge cases, and adversarial scenarios.
Explicitly write out your entire deliberation process, documenting every intermediate step, considered alternative, and rejected hypothesis to ensure absolutely no assumption is left unchecked.

{% elif thinks and reasoning_effort == 'max' -%}
Reasoning Effort: Beyond maximum — exhaustive, relentless, and uncompromising.
You MUST reason with the utmost depth and rigor, leaving absolutely nothing to chance: exhaustively decompose the problem into its most fundamental components, trace every causal chain to its root, and resolve the underlying cause rather than any surface symptom.
Do not stop reasoning until you have independently verified the solution from multiple angles and are certain that no assumption remains unchecked and no error remains undiscovered.

{% endif -%}

{%- for message in system %}{{ '\n\n' if not loop.first }}{{ text(message) }}{% endfor -%}

{%- if tools -%}
{{ '\n\n' if system }}## Tools

You have access to a set of tools to help answer the user's question. You can invoke tools by writing a "<｜DSML｜tool_calls>" block like the following:

<｜DSML｜tool_calls>
<｜DSML｜invoke name="$TOOL_NAME">
<｜DSML｜parameter name="$PARAMETER_NAME" string="true|false">$PARAMETER_VALUE</｜DSML｜parameter>
...
</｜DSML｜invoke>
<｜DSML｜invoke name="$TOOL_NAME2">
...
</｜DSML｜invoke>
</｜DSML｜tool_calls>

String parameters should be specified as is and set `string="true"`. For all other types (numbers, booleans, arrays, objects), pass the value in JSON format and set `string="false"`.

If thinking_mode is enabled (triggered by <think>), you MUST output your complete reasoning inside <think>...</think> BEFORE any tool calls or final response.

Otherwise, output directly after </think> with tool calls or final response.

### Available Tool Schemas

{% for tool in tools %}
{{ tool.function | tojson }}
{% endfor %}

You MUST strictly follow the above defined tool name and parameter schemas to invoke tool calls.
{% endif -%}

{%- if response_format -%}
{{ '\n\n' if system or tools }}## Response Format:

You MUST strictly adhere to the following schema to reply:
{{ response_format | tojson }}
{%- endif -%}

{%- set asked = namespace(at=-1) -%}
{%- for message in turns %}
  {%- if message.role != 'assistant' %}{% set asked.at = loop.index0 %}{% endif -%}
{%- endfor -%}

{%- for message in turns -%}
  {%- if message.role == 'assistant' -%}
    <｜Assistant｜>
    {%- if thinks and (keeps_all or loop.index0 > asked.at) %}<think>{{ message.reasoning_content or '' }}{% endif -%}
    </think>{{ text(message) }}
    {%- for call in message.tool_calls or [] -%}
      {{ '\n\n<｜DSML｜tool_calls>\n' if loop.first }}<｜DSML｜invoke name="{{ call.function.name }}">{{ '\n' }}
      {%- for key, value in call.function.arguments | items -%}
        <｜DSML｜parameter name="{{ key }}" string="{{ (value is string) | tojson }}">
        {{- value if value is string else value | tojson }}</｜DSML｜parameter>{{ '\n' }}
      {%- else -%}
        {{ '\n' }}
      {%- endfor -%}
      </｜DSML｜invoke>{{ '\n' }}{{ '</｜DSML｜tool_calls>' if loop.last }}
    {%- endfor -%}
    <｜end▁of▁sentence｜>
  {%- else -%}
    {{ '<｜User｜>' if loop.first or loop.previtem.role == 'assistant' else '\n\n' }}
    {%- if message.role == 'tool' %}<tool_result>{{ text(message) }}</tool_result>{% else %}{{ text(message) }}{% endif -%}
  {%- endif -%}
{%- endfor -%}

{%- if add_generation_prompt %}<｜Assistant｜>{{ '<think>' if thinks else '</think>' }}{% endif -%}
"#;
