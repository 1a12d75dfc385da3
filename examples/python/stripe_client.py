from stripe import StripeClient


def stripe_client(api_key: str, seawall: str = "http://127.0.0.1:7410") -> StripeClient:
    # An address left out would go around seawall, which tells Stripe's hosts apart by path.
    url = f"{seawall}/stripe"
    return StripeClient(
        api_key, base_addresses={"api": url, "connect": url, "files": url, "meter_events": url}
    )
