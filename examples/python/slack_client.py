from slack_sdk import WebClient


def slack_client(token: str, seawall: str = "http://127.0.0.1:7410") -> WebClient:
    return WebClient(token, base_url=f"{seawall}/slack/api/")
