// Calls through examples/node: an order on each line of stdin, its outcome on a line of stdout.
// python_calls.py has the same ones, but for Octokit's.

import dns from "node:dns";
import { writeFileSync } from "node:fs";
import { createInterface } from "node:readline";
import { LogLevel } from "@slack/web-api";
import { anthropicClient } from "../../../examples/node/anthropic.ts";
import { githubClient } from "../../../examples/node/github.ts";
import { openaiClient } from "../../../examples/node/openai.ts";
import { postmarkClient } from "../../../examples/node/postmark.ts";
import { slackClient } from "../../../examples/node/slack.ts";
import { stripeClient } from "../../../examples/node/stripe.ts";
import { twilioClient } from "../../../examples/node/twilio.ts";
import { frameworkCalls } from "./framework-calls.ts";

// Tests use addresses only, so a look-up means that a call is about to go around seawall.
Object.assign(dns, {
  lookup(host: string): never {
    throw new Error(`a call tried to reach ${host}`);
  },
});

const KEY = "test-key";

function chat(content: string) {
  return { model: "a-model", max_tokens: 50, messages: [{ role: "user" as const, content }] };
}

const calls: Record<string, (url: string, text: string) => AsyncIterable<unknown>> = {
  ...frameworkCalls,
  async *openai(url, text) {
    const completion = await openaiClient(KEY, url).chat.completions.create(chat(text));
    yield completion.choices[0]?.message.content;
  },
  async *"openai stream"(url, text) {
    const { completions } = openaiClient(KEY, url).chat;
    for await (const chunk of await completions.create({ ...chat(text), stream: true })) {
      if (chunk.choices[0]?.delta.content) yield chunk.choices[0].delta.content;
    }
  },
  async *"openai responses stream"(url, input) {
    const { responses } = openaiClient(KEY, url);
    for await (const event of await responses.create({ model: "a-model", input, stream: true })) {
      if (event.type === "response.output_text.delta") yield event.delta;
    }
  },
  async *anthropic(url, text) {
    const { content } = await anthropicClient(KEY, url).messages.create(chat(text));
    yield content.find((block) => block.type === "text")?.text;
  },
  async *"anthropic stream"(url, text) {
    const { messages } = anthropicClient(KEY, url);
    for await (const event of await messages.create({ ...chat(text), stream: true })) {
      if (event.type === "content_block_delta" && event.delta.type === "text_delta") {
        yield event.delta.text;
      }
    }
  },
  async *"anthropic batch results"(url) {
    const results = await anthropicClient(KEY, url).messages.batches.results("b1");
    for await (const item of results) yield item.custom_id;
  },
  async *twilio(url, body) {
    const { messages } = twilioClient("AC123", KEY, url);
    yield (await messages.create({ from: "+15005550006", to: "+15005550001", body })).sid;
  },
  async *"twilio messages"(url) {
    yield* (await twilioClient("AC123", KEY, url).messages.list()).map(({ sid }) => sid);
  },
  async *"twilio verify services"(url) {
    yield* (await twilioClient("AC123", KEY, url).verify.v2.services.list()).map(({ sid }) => sid);
  },
  async *stripe(url, description) {
    const { paymentIntents } = stripeClient(KEY, url);
    yield (await paymentIntents.create({ amount: 500, currency: "eur", description })).id;
  },
  async *"stripe upload"(url, text) {
    const file = { data: Buffer.from(text), name: "note.txt" };
    yield (await stripeClient(KEY, url).files.create({ purpose: "dispute_evidence", file })).id;
  },
  async *postmark(url, TextBody) {
    const mail = { From: "a@example.com", To: "b@example.com", Subject: "Hi", TextBody };
    yield (await postmarkClient(KEY, url).sendEmail(mail)).MessageID;
  },
  // These two retry on their own terms, only sooner: by default Slack's takes half an hour.
  async *slack(url, text) {
    const options = { retryConfig: { retries: 3, minTimeout: 20 }, logLevel: LogLevel.ERROR };
    yield (await slackClient(KEY, url, options).chat.postMessage({ channel: "C1", text })).ts;
  },
  async *github(url, title) {
    const { request } = githubClient(KEY, url, { retry: { retryAfterBaseValue: 20 } });
    const issue = { owner: "acme", repo: "app", title };
    yield (await request("POST /repos/{owner}/{repo}/issues", issue)).data.node_id;
  },
};

type ErrorBody = { error?: { code?: unknown } };
type SdkError = Error & {
  code?: unknown;
  error?: ErrorBody;
  body?: ErrorBody;
  response?: { data?: ErrorBody };
  responseBody?: string;
};

/** Several SDKs' errors have seawall's code only in their copy of the body. */
function codeOf({ code, error, body, response, responseBody }: SdkError) {
  if (responseBody) return (JSON.parse(responseBody) as ErrorBody).error?.code;
  return body?.error?.code ?? code ?? (error ?? response?.data)?.error?.code;
}

for await (const line of createInterface({ input: process.stdin })) {
  const { name, url, text, onPiece } = JSON.parse(line);
  const call = calls[name];
  if (!call) throw new Error(`no call is named ${name}`);
  const pieces = [];
  try {
    for await (const piece of call(url, text)) {
      pieces.push(piece);
      if (onPiece) writeFileSync(onPiece, "");
    }
    console.log(JSON.stringify({ pieces }));
  } catch (thrown) {
    const error = thrown as SdkError;
    const code = codeOf(error);
    const { message } = error;
    console.log(JSON.stringify({ pieces, error: error.constructor.name, message, code }));
  }
}
