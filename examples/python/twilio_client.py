from typing import Any

from twilio.http.http_client import TwilioHttpClient
from twilio.http.response import Response
from twilio.rest import Client


class SeawallHttpClient(TwilioHttpClient):
    """Twilio has a host for each product, and pages by absolute URL. One rewrite covers them all:
    https://verify.twilio.com/v2/… becomes http://127.0.0.1:7410/verify.twilio.com/v2/…
    """

    def __init__(self, seawall: str) -> None:
        super().__init__()
        self.seawall = seawall

    def request(self, method: str, url: str, *args: Any, **kwargs: Any) -> Response:  # type: ignore[override]
        url = f"{self.seawall}/{url.removeprefix('https://')}"
        return super().request(method, url, *args, **kwargs)


def twilio_client(
    account_sid: str, auth_token: str, seawall: str = "http://127.0.0.1:7410"
) -> Client:
    return Client(account_sid, auth_token, http_client=SeawallHttpClient(seawall))  # type: ignore[no-untyped-call]
