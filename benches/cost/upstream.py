"""The provider's stand-in: an nginx that gives every call the same answer."""

import shlex
import subprocess
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path

from machine import Server, free_port
from payloads import CHAT_REPLY, REPLY_HEADERS
from proxies import nginx_config

#: nginx's limit on one word of its configuration is 4 KiB; a longer answer comes from a file.
MAX_INLINE = 4000


@dataclass(frozen=True)
class Answer:
    status: int = 200
    body: bytes = CHAT_REPLY
    #: Left alone, nginx answers on seeing the head, while a long request is still on its way.
    after_whole_request: bool = False
    content_type: str = "application/json"
    encoding: str = ""


class Upstream(Server):
    def __init__(self, nginx: Path, folder: Path, answer: Answer, *, tls: bool) -> None:
        folder = folder / "upstream"
        folder.mkdir()
        port, self._status_port = free_port(), free_port()
        self.ca_file = make_certificate(folder) if tls else None
        tls_settings = """
            ssl_certificate cert.pem;
            ssl_certificate_key key.pem;
            ssl_protocols TLSv1.3;
            ssl_conf_command Ciphersuites TLS_AES_128_GCM_SHA256;
        """
        # nginx leaves out a header whose value is empty.
        added = {**REPLY_HEADERS, "content-encoding": answer.encoding}
        headers = (f"add_header {name} '{value}' always;" for name, value in added.items())
        http = f"""
            server {{
                listen 127.0.0.1:{port} backlog=4096 {"ssl" if tls else ""};
                {tls_settings if tls else ""}
                default_type {answer.content_type};
                {" ".join(headers)}
                {_locations(folder, answer)}
            }}
            server {{
                listen 127.0.0.1:{self._status_port};
                location / {{ stub_status; }}
            }}
        """
        config = folder / "nginx.conf"
        config.write_text(nginx_config(16384, http))
        super().__init__([nginx, "-p", folder, "-c", config], port, folder / "upstream.log")

    def received(self) -> tuple[int, int]:
        """Connections and calls so far."""
        connection = HTTPConnection("127.0.0.1", self._status_port, timeout=30)
        connection.request("GET", "/", headers={"connection": "close"})
        accepted, _handled, calls = connection.getresponse().read().splitlines()[2].split()
        return int(accepted), int(calls)


def _locations(folder: Path, answer: Answer) -> str:
    if len(answer.body) > MAX_INLINE or answer.encoding or b"\\" in answer.body:
        (folder / "answer").write_bytes(answer.body)
        return f"""location / {{
            sendfile on;
            root {folder};
            try_files /answer =404;
            # A file is not served to a POST, but is to the GET that this makes of it.
            error_page 405 =200 /answer;
        }}"""
    reply = f"return {answer.status} '{answer.body.decode()}';"
    if not answer.after_whole_request:
        return f"location / {{ {reply} }}"
    # nginx reads a whole request only in order to send it on, so it is sent where nobody listens.
    return f"""
        location / {{
            proxy_pass http://unix:{folder}/nobody;
            error_log stderr emerg;
            error_page 502 = @reply;
        }}
        location @reply {{ {reply} }}
    """


def make_certificate(folder: Path) -> Path:
    command = """
        openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1
        -keyout key.pem -out cert.pem -subj /CN=localhost
        -addext subjectAltName=DNS:localhost,IP:127.0.0.1 -addext basicConstraints=CA:FALSE
    """
    subprocess.run(shlex.split(command), cwd=folder, check=True, capture_output=True)
    return folder / "cert.pem"
