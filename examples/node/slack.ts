import { WebClient, type WebClientOptions } from "@slack/web-api";

export function slackClient(
  token: string,
  seawall = "http://127.0.0.1:7410",
  options: WebClientOptions = {},
): WebClient {
  return new WebClient(token, { ...options, slackApiUrl: `${seawall}/slack/api/` });
}
