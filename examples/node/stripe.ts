import Stripe from "stripe";

export function stripeClient(apiKey: string, seawall = "http://127.0.0.1:7410"): Stripe {
  const { hostname, port } = new URL(seawall);
  // The SDK has no setting for a path prefix, so its HTTP client adds one.
  const http = Stripe.createNodeHttpClient();
  return new Stripe(apiKey, {
    protocol: "http",
    httpClient: {
      getClientName: () => http.getClientName(),
      makeRequest: (_host, _port, path, ...rest) =>
        http.makeRequest(hostname, port, `/stripe${path}`, ...rest),
    },
  });
}
