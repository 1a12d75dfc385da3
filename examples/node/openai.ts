import OpenAI from "openai";

/** The same with no code: OPENAI_BASE_URL=http://127.0.0.1:7410/openai/v1 */
export function openaiClient(apiKey: string, seawall = "http://127.0.0.1:7410"): OpenAI {
  return new OpenAI({ apiKey, baseURL: `${seawall}/openai/v1` });
}
