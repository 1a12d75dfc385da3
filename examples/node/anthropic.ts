import Anthropic from "@anthropic-ai/sdk";

export function anthropicClient(apiKey: string, seawall = "http://127.0.0.1:7410"): Anthropic {
  const baseURL = `${seawall}/anthropic`;
  return new Anthropic({
    apiKey,
    baseURL,
    // A batch's results are fetched from an absolute URL, which would go around seawall.
    middleware: [
      (request, next) =>
        next({ ...request, url: request.url.replace("https://api.anthropic.com/", `${baseURL}/`) }),
    ],
  });
}
