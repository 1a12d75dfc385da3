import { Octokit, type OctokitOptions } from "@octokit/core";
import { retry } from "@octokit/plugin-retry";

const RetryingOctokit = Octokit.plugin(retry);

export function githubClient(
  auth: string,
  seawall = "http://127.0.0.1:7410",
  options: OctokitOptions = {},
): Octokit {
  // Later pages and uploads have absolute URLs, which a `baseUrl` would miss:
  // https://api.github.com/user becomes http://127.0.0.1:7410/api.github.com/user
  const throughSeawall = (url: string, init?: RequestInit) =>
    fetch(url.replace(/^https:\/\/(?=(api|uploads)\.github\.com\/)/, `${seawall}/`), init);
  return new RetryingOctokit({ ...options, auth, request: { fetch: throughSeawall } });
}
