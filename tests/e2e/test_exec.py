"""Unchanged apps behind `seawall exec`, where the providers' real names lead to a mock."""

import os
import pty
import signal
import subprocess
import sys

import pytest

from harness import OUTSIDE, ROOT, Mock, Namespace, Reply, seawall_binary

APPS = ROOT / "tests/e2e/apps"
NAMES = ["api.twilio.com", "verify.twilio.com", "api.openai.com", "api.anthropic.com", "other.test"]
TEXTS = "/2010-04-01/Accounts/AC123/Messages.json"
ROUNDS = 20


@pytest.fixture
def namespace(keep, tmp_path):
    return keep(Namespace(NAMES, tmp_path))


@pytest.fixture
def providers(keep, namespace, tmp_path):
    return keep(Mock(tmp_path / "roots.pem", listener=namespace.listener, names=NAMES))


@pytest.fixture
def run(namespace, providers, tmp_path):
    """Runs a command on a machine whose roots vouch for the mock."""
    trust = ["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "NODE_EXTRA_CA_CERTS", "CURL_CA_BUNDLE"]
    machine = dict.fromkeys(trust, str(tmp_path / "roots.pem"))
    machine |= {"PATH": os.environ["PATH"], "XDG_STATE_HOME": str(tmp_path / "state")}

    def run(*command, **env):
        result = subprocess.run(
            [*namespace.enter, *command],
            env=machine | env,
            capture_output=True,
            text=True,
            check=False,
        )
        assert result.returncode == 0, result.stderr
        return result

    return run


def behind_seawall(*command, policy=None):
    return [seawall_binary(), "exec", *([policy] if policy else []), "--", *command]


@pytest.mark.parametrize(
    "app", [["node", APPS / "app.js"], [sys.executable, APPS / "app.py"]], ids=["node", "python"]
)
def test_a_loop_on_an_invalid_number_is_sent_once(app, run, providers):
    choice = {"index": 0, "message": {"role": "assistant", "content": "Hello"}}
    providers.on("POST /v1/chat/completions", Reply(200, {"choices": [choice]}))
    providers.on(f"POST {TEXTS}", Reply(400, {"code": 21211, "message": "Invalid", "status": 400}))
    providers.on("GET /v2/Services/VA1", Reply(200, {"friendly_name": "Shop"}))

    alone = run(*app, str(ROUNDS))
    assert alone.stdout.split() == ["Hello", *["21211"] * ROUNDS, "Shop"]
    assert sum(request.path == TEXTS for request in providers.requests) == ROUNDS
    providers.requests.clear()

    # An exception that the machine has for all hosts must not take the app around seawall.
    behind = run(*behind_seawall(*app, str(ROUNDS)), no_proxy="*")
    assert behind.stdout == alone.stdout
    hosts = [request.headers["host"] for request in providers.requests]
    assert hosts == ["api.openai.com", "api.twilio.com", "verify.twilio.com"]
    assert all("x-correlation-id" in request.headers for request in providers.requests)
    assert "twilio is reached by intercepting *.twilio.com" in behind.stderr
    assert "stripe is not reached" in behind.stderr
    assert f"Spared {ROUNDS - 1} hopeless sends" in run(seawall_binary(), "report").stdout


def test_an_intercepted_call_can_be_only_observed(run, providers, tmp_path):
    providers.on(f"POST {TEXTS}", Reply(400, {"code": 21211}))
    policy = tmp_path / "policy.yaml"
    policy.write_text("{mode: observe, upstreams: {twilio: {provider: twilio, intercept: true}}}")
    loop = ["curl", "--silent", "--data", "To=1", *[f"https://api.twilio.com{TEXTS}"] * 3]
    assert run(*behind_seawall(*loop, policy=policy)).stdout == run(*loop).stdout
    assert len({str(sorted(it.headers.values())) for it in providers.requests}) == 1
    assert len(providers.requests) == 6
    assert "Would have spared 2 hopeless sends" in run(seawall_binary(), "report").stdout


def test_the_ai_sdk_reaches_anthropic_by_the_same_variable(run, providers):
    usage = {"input_tokens": 1, "output_tokens": 1}
    message = {"type": "message", "content": [{"type": "text", "text": "Hello"}], "usage": usage}
    providers.on("POST /v1/messages", Reply(200, message))
    assert run(*behind_seawall("node", APPS / "ai-sdk.js")).stdout.split()[-1] == "Hello"
    assert "x-correlation-id" in providers.requests[0].headers


STRICT_CLIENT = """
import ssl, sys, urllib.request
context = ssl.create_default_context()
context.verify_flags |= ssl.VERIFY_X509_STRICT
for url in sys.argv[1:]:
    print(urllib.request.urlopen(url, context=context).headers["seawall-class"])
"""


def test_a_strict_verifier_accepts_the_ca_and_still_trusts_other_hosts(run, providers):
    providers.on("GET /", Reply(200))
    urls = ["https://api.twilio.com/", "https://other.test/"]
    result = run(*behind_seawall(sys.executable, "-c", STRICT_CLIENT, *urls))
    assert result.stdout.split() == ["success", "None"]


OUTSIDER = """
import socket, sys
source, port = sys.argv[1], int(sys.argv[2].rpartition(":")[2])
for line in ["CONNECT other.test:443", "GET https://other.test/", "CONNECT api.twilio.com:443"]:
    with socket.create_connection(("127.0.0.1", port), source_address=(source, 0)) as proxy:
        proxy.sendall(f"{line} HTTP/1.1\\r\\nhost: other.test\\r\\n\\r\\n".encode())
        print(proxy.makefile().readline().split()[1])
"""


def test_other_hosts_are_passed_on_only_from_loopback(run, providers):
    providers.on("GET /", Reply(200))

    def statuses(source):
        script = 'exec "$0" -c "$1" "$2" "$SEAWALL_URL"'
        command = behind_seawall("sh", "-c", script, sys.executable, OUTSIDER, source)
        return run(*command).stdout.split()

    assert statuses(OUTSIDE) == ["403", "403", "200"]
    assert providers.requests == []
    assert statuses("127.0.0.1") == ["200", "200", "200"]


# A second SIGINT would be pending by the time that the later SIGUSR1 has been passed on.
ON_A_TERMINAL = """
import os, signal, sys
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGUSR1])
print("ready", sys.stdin.isatty(), os.tcgetpgrp(0) == os.getpgrp(), flush=True)
print("read", input(), flush=True)
print("interrupted by", signal.sigwaitinfo([signal.SIGINT]).si_pid, flush=True)
signal.sigwait([signal.SIGUSR1])
print("again", signal.SIGINT in signal.sigpending(), flush=True)
sys.exit(3)
"""


def test_the_app_has_the_terminal_and_gets_ctrl_c_once(keep, namespace, tmp_path):
    ours, theirs = pty.openpty()
    terminal = keep(os.fdopen(ours, "r+b", buffering=0))
    app = behind_seawall(sys.executable, "-c", ON_A_TERMINAL)
    seawall = subprocess.Popen(
        [*namespace.enter, "setsid", "--ctty", *app],
        env={"PATH": os.environ["PATH"], "XDG_STATE_HOME": str(tmp_path)},
        stdin=theirs,
        stdout=theirs,
    )
    os.close(theirs)

    def line_with(word):
        return next(line for line in terminal if word in line).removeprefix(b"^C").strip()

    assert line_with(b"ready") == b"ready True True"
    terminal.write(b"typed\n")
    assert line_with(b"read") == b"read typed"
    # Stopped, seawall cannot pass a signal on until the app has taken the terminal's.
    seawall.send_signal(signal.SIGSTOP)
    terminal.write(b"\x03")
    assert line_with(b"interrupted").endswith(b"interrupted by 0")
    seawall.send_signal(signal.SIGCONT)
    seawall.send_signal(signal.SIGUSR1)
    assert line_with(b"again") == b"again False"
    assert seawall.wait(60) == 3
