from typing import Any

from anthropic import Anthropic, APIRequest, APIResponse, CallNext


def anthropic_client(api_key: str, seawall: str = "http://127.0.0.1:7410") -> Anthropic:
    return Anthropic(api_key=api_key, base_url=f"{seawall}/anthropic", middleware=[keep_relative])


def keep_relative(request: APIRequest, call_next: CallNext) -> APIResponse[Any]:
    """A batch's results are fetched from an absolute URL, which would go around seawall."""
    if request.url.startswith("https://api.anthropic.com/"):
        request = request.copy(url=request.url.removeprefix("https://api.anthropic.com"))
    return call_next(request)
