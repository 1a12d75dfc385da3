// Calls through the AI SDK and Google's SDK, as their own docs make them. Neither reports anything
// unless it is told to.

import { createAnthropic } from "@ai-sdk/anthropic";
import { createGoogle } from "@ai-sdk/google";
import { createOpenAI } from "@ai-sdk/openai";
import { GoogleGenAI } from "@google/genai";
import { generateText, type LanguageModel, streamText } from "ai";

type Call = (url: string, text: string) => AsyncIterable<unknown>;

const apiKey = "test-key";
const MODEL = "a-model";

// They would go to stdout, which carries the outcomes.
Object.assign(globalThis, { AI_SDK_LOG_WARNINGS: false });

function aiSdkCalls(name: string, model: (url: string) => LanguageModel): Record<string, Call> {
  const request = (url: string, prompt: string) => ({
    model: model(url),
    prompt,
    telemetry: { isEnabled: false },
  });
  // Its retries take six seconds, unless the answer names a wait.
  const stream = (url: string, text: string, onError: (event: { error: unknown }) => void) =>
    streamText({ ...request(url, text), maxRetries: 0, onError }).textStream;
  return {
    async *[name](url, text) {
      yield (await generateText(request(url, text))).text;
    },
    /** An error event is only told to `onError`, so it is raised here. */
    async *[`${name} stream`](url, text) {
      const errors: unknown[] = [];
      try {
        yield* stream(url, text, ({ error }) => errors.push(error));
      } catch (error) {
        errors.push(error);
      }
      if (errors.length > 0) throw errors[0];
    },
    async *[`${name} stream with no handler`](url, text) {
      yield* stream(url, text, () => {});
    },
  };
}

const openai = (url: string) => createOpenAI({ apiKey, baseURL: `${url}/openai/v1` });
const gemini = (url: string) =>
  new GoogleGenAI({ apiKey, httpOptions: { baseUrl: `${url}/gemini` } }).models;

export const frameworkCalls: Record<string, Call> = {
  ...aiSdkCalls("ai-sdk chat", (url) => openai(url).chat(MODEL)),
  ...aiSdkCalls("ai-sdk responses", (url) => openai(url).responses(MODEL)),
  ...aiSdkCalls("ai-sdk anthropic", (url) =>
    createAnthropic({ apiKey, baseURL: `${url}/anthropic/v1` })(MODEL),
  ),
  ...aiSdkCalls("ai-sdk gemini", (url) =>
    createGoogle({ apiKey, baseURL: `${url}/gemini/v1beta` })(MODEL),
  ),
  async *genai(url, contents) {
    yield (await gemini(url).generateContent({ model: MODEL, contents })).text;
  },
  async *"genai stream"(url, contents) {
    for await (const chunk of await gemini(url).generateContentStream({ model: MODEL, contents })) {
      if (chunk.text) yield chunk.text;
    }
  },
};
