"""The manual's links lead somewhere, its policies pass `check`, and its commands exist."""

import functools
import json
import re
import subprocess
from collections import Counter
from urllib.parse import unquote, urlsplit

import pytest
import trustme

from harness import ROOT, seawall_binary

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.DOTALL | re.MULTILINE)
CODE_SPAN = re.compile(r"`([^`]+)`")

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@functools.cache
def output_of(*arguments):
    return subprocess.check_output([seawall_binary(), *arguments], text=True)


def prose(page):
    return FENCE.sub("", page.read_text())


def blocks(page, *languages):
    return [body for language, body in FENCE.findall(page.read_text()) if language in languages]


def relative_links(page):
    """Each link's file and anchor."""
    targets = re.findall(r"\]\(([^)\s]+)", CODE_SPAN.sub("", prose(page)))
    return [
        ((page.parent / unquote(link.path)).resolve() if link.path else page, link.fragment)
        for link in map(urlsplit, targets)
        if not link.scheme
    ]


def anchors(page):
    """As GitHub makes them: a repeated heading gets a number."""
    headings = re.findall(r"^#+ (.+)$", prose(page), re.MULTILINE)
    slugs = Counter(re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings)
    return {*slugs, *(f"{slug}-{n}" for slug, count in slugs.items() for n in range(1, count))}


def top_keys(sample):
    return set(re.findall(r"^(\w+):", sample, re.MULTILINE))


def is_template(sample):
    return "{{-" in sample


@each_page
def test_links_and_anchors_resolve(page):
    broken = [
        f"{file}#{anchor}"
        for file, anchor in relative_links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert broken == []


def test_the_readme_links_to_every_page():
    linked = {file for file, _ in relative_links(ROOT / "README.md")}
    assert set(ROOT.glob("docs/*.md")) - linked == set()


@pytest.mark.parametrize(
    ("page", "sample"),
    [
        pytest.param(page, sample, id=f"{page.name}-{number}")
        for page in PAGES
        for number, sample in enumerate(blocks(page, "yaml"), start=1)
        if not is_template(sample)
    ],
)
def test_a_sample_passes_check(page, sample, tmp_path):
    """A sample is a policy, the process's part of one, or an upstream's body such as a preset."""
    if not top_keys(sample) & json.loads(output_of("schema"))["properties"].keys():
        (tmp_path / "body.yaml").write_text(sample)
        sample = "upstreams: { api: { provider: ./body.yaml, url: 'http://api.test' } }"
    elif "upstreams" not in top_keys(sample):
        sample += "upstreams: { api: { url: 'http://api.test' } }"

    for path in re.findall(r"provider: (\./[\w/-]+\.yaml)", sample):
        if not (tmp_path / path).exists():
            [preset] = [other for other in blocks(page, "yaml") if "url" in top_keys(other)]
            (tmp_path / path).parent.mkdir(exist_ok=True)
            (tmp_path / path).write_text(preset)
    identity = trustme.CA().issue_cert("api.test").private_key_and_cert_chain_pem
    identity.write_to_path(tmp_path / "any.pem")
    sample = re.sub(r"[\w./-]+\.pem\b", "any.pem", sample)
    (tmp_path / "secret").write_text("made-up-value")
    sample = re.sub(r"\$\{file:[^}]+", "${file:secret", sample)
    (tmp_path / "policy.yaml").write_text(sample)

    variables = {
        name: "redis://redis.test" if re.fullmatch(r"\w*REDIS_URL", name) else "made-up-value"
        for name in re.findall(r"\$\{(\w+)\}", sample)
    }
    command = [seawall_binary(), "check", tmp_path / "policy.yaml"]
    result = subprocess.run(command, env=variables, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    assert "note:" not in result.stdout


def test_commands_and_their_options_exist():
    shown = set()
    for page in PAGES:
        spans = [" ".join(span.split()) for span in CODE_SPAN.findall(prose(page))]
        scripts = [body.replace("\\\n", " ") for body in blocks(page, "sh")]
        prompts = re.findall(r"^\$ .*", "".join(blocks(page, "console")), re.MULTILINE)
        for text in [*spans, *scripts, *prompts]:
            command = r"(?:^|[$|] |=\S+ )seawall ((?:dlq |unknown )?[a-z]+)\b([^|#\n]*)"
            shown.update(re.findall(command, text, re.MULTILINE))
    assert {"run", "check", "dlq replay"} <= {command for command, _ in shown}

    unknown = [
        f"{command} {option}"
        for command, rest in sorted(shown)
        for known in [re.findall(r"--[\w-]+", output_of(*command.split(), "--help"))]
        for option in re.findall(r"--[\w-]+", rest)
        if option not in known
    ]
    assert unknown == []
