from openai import OpenAI


def openai_client(api_key: str, seawall: str = "http://127.0.0.1:7410") -> OpenAI:
    """The same with no code: OPENAI_BASE_URL=http://127.0.0.1:7410/openai/v1"""
    return OpenAI(api_key=api_key, base_url=f"{seawall}/openai/v1")
