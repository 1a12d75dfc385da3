from typing import Any

from postmarker.core import PostmarkClient


class PrefixedClient(PostmarkClient):
    """postmarker's endpoints start with a slash, which would drop `/postmark` from the URL."""

    def call(self, method: str, endpoint: str, *args: Any, **kwargs: Any) -> Any:
        return super().call(method, endpoint.lstrip("/"), *args, **kwargs)  # type: ignore[no-untyped-call]


def postmark_client(token: str, seawall: str = "http://127.0.0.1:7410") -> PostmarkClient:
    return PrefixedClient(server_token=token, root_api_url=f"{seawall}/postmark/")  # type: ignore[no-untyped-call]
