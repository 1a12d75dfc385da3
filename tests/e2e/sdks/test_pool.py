"""OpenAI and Azure share one pool under the official SDK."""

import openai

from harness import Mock, Reply


def responses(name):
    """Continues only the responses that it made."""

    def answer(request):
        previous = request.json.get("previous_response_id", f"resp_{name}")
        if previous != f"resp_{name}":
            error = {"code": "previous_response_not_found", "message": f"No {previous} here."}
            return Reply(400, {"error": error})
        return Reply(200, {"id": f"resp_{name}", "object": "response", "output": []})

    return answer


def test_each_conversation_finds_its_member_at_any_replica(mock, keep, seawall):
    east, west = keep(Mock()), keep(Mock())
    east.on("POST /v1/responses", responses("east"))
    west.on("POST /openai/v1/responses", responses("west"))
    azure = {"upstream": "west", "path": "/openai/{path}", "models": {"gpt-4o": "my-gpt-4o"}}
    upstreams = {
        "openai": {"pool": ["east", azure], **mock.upstream},
        "east": {"provider": "openai", "headers": {"authorization": "Bearer e"}, **east.upstream},
        "west": {"provider": "azure-openai", "headers": {"api-key": "w"}, **west.upstream},
    }
    one, other = (
        openai.OpenAI(base_url=f"{seawall({'upstreams': upstreams}).url}/openai/v1", api_key="none")
        for _ in range(2)
    )

    with one, other:
        made = [one.responses.create(model="gpt-4o", input="Hello").id for _ in range(100)]
        assert set(made) == {"resp_east", "resp_west"}
        for client in (one, other):
            for first in set(made):
                then = client.responses.create(model="gpt-4o", input="", previous_response_id=first)
                assert then.id == first

    assert {(it.json["model"], it.headers["authorization"]) for it in west.requests} == {
        ("my-gpt-4o", None)
    }
    assert {it.headers["authorization"] for it in east.requests} == {"Bearer e"}
    assert mock.requests == []
