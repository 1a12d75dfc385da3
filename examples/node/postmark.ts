import { ServerClient } from "postmark";

export function postmarkClient(token: string, seawall = "http://127.0.0.1:7410"): ServerClient {
  const requestHost = `${new URL(seawall).host}/postmark`;
  return new ServerClient(token, { useHttps: false, requestHost });
}
