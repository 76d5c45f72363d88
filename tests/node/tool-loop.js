// Runs a task through the Vercel AI SDK's streaming tool loop, and prints its steps as JSON.
// Usage: node tool-loop.js BASE_URL chat|messages|responses TASK

import { createAnthropic } from "@ai-sdk/anthropic";
import { createOpenAI } from "@ai-sdk/openai";
import { createOpenAICompatible } from "@ai-sdk/openai-compatible";
import { stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const [baseURL, api, prompt] = process.argv.slice(2);
// The OpenAI provider would drop a reasoning model's temperature, and the steps must be the same in every run.
const greedy = (url, request) =>
  fetch(url, { ...request, body: JSON.stringify({ ...JSON.parse(request.body), temperature: 0 }) });
const settings = { baseURL, apiKey: "unused", fetch: greedy };
const providers = {
  chat: createOpenAICompatible({ ...settings, name: "truetoken", includeUsage: true }),
  messages: createAnthropic(settings),
  responses: createOpenAI(settings).responses,
};

const result = streamText({
  model: providers[api]("any"),
  prompt,
  tools: {
    glob: tool({
      description: "Find files by pattern",
      inputSchema: z.object({ pattern: z.string() }),
      execute: () => "src/main.rs",
    }),
    read_file: tool({
      description: "Read a file",
      inputSchema: z.object({ path: z.string() }),
      execute: () => "hello",
    }),
  },
  providerOptions: { openai: { store: false, forceReasoning: true, reasoningSummary: "auto" } },
  maxOutputTokens: 400,
  maxRetries: 0,
  stopWhen: stepCountIs(4),
  onError({ error }) {
    console.error(error);
    process.exitCode = 1;
  },
});

const steps = (await result.steps).map((step) => ({
  reasoning: step.reasoningText,
  text: step.text,
  calls: step.toolCalls.map((call) => [call.toolName, call.input]),
  prompt_tokens: step.usage.inputTokens,
}));
console.log(JSON.stringify(steps));
