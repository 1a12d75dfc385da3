// Vercel's AI SDK reads the same variable as Anthropic's own, but expects /v1 in it.
import { createAnthropic } from "@ai-sdk/anthropic";
import { generateText } from "ai";

const model = createAnthropic({ apiKey: "test-key" })("m");
console.log((await generateText({ model, prompt: "Greet me.", maxOutputTokens: 9 })).text);
