"""The commands `generate` and `serve`, the latter through OpenAI's own client."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request

import openai
import pytest
import steadygraph as sg

COMMAND = [sys.executable, "-m", "steadygraph"]
CHAT = [{"role": "user", "content": "Grüße"}]
ENDLESS = {"prompt": "a", "max_tokens": 500, "ignore_eos": True}


class Server:
    def __init__(self, url):
        self.url = url
        self.client = openai.OpenAI(base_url=f"{url}/v1", api_key="secret", max_retries=0)

    def ask(self, path, body=None, key="secret"):
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        request = urllib.request.Request(self.url + path, data, {"Authorization": f"Bearer {key}"})
        try:
            with urllib.request.urlopen(request, timeout=120) as answer:
                return answer.status, answer.read().decode()
        except urllib.error.HTTPError as refusal:
            return refusal.code, refusal.read().decode()

    def until(self, is_met):
        deadline = time.monotonic() + 60
        while not is_met(health := json.loads(self.ask("/health")[1])):
            assert time.monotonic() < deadline, health
            time.sleep(0.005)
        return health


@contextlib.contextmanager
def serving(folder, *flags):
    command = [*COMMAND, "serve", folder, "--port=0", "--threads=1", *flags]
    environment = os.environ | {"STEADYGRAPH_API_KEY": "secret"}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as process:
        try:
            url = process.stderr.readline().split()[-1]
            assert url.startswith("http://127.0.0.1:")
            yield Server(url)
        finally:
            process.send_signal(signal.SIGTERM)
    assert process.returncode == 0


@pytest.fixture(scope="module")
def server(folder):
    with serving(folder, "--max-body=100KiB", "--max-queue=64") as started:
        yield started


def test_the_command_generates(folder, lm):
    command = [*COMMAND, "generate", folder, "Grüße", "--max-tokens=30", "--seed=4", "--top-k=50"]
    (wanted,) = lm.generate([CHAT], max_tokens=30, seed=4, top_k=50)
    found = json.loads(subprocess.check_output([*command, "--chat", "--json"]))
    assert (found["text"], found["logprobs"]) == (wanted.text, wanted.logprobs)
    (wanted,) = lm.generate(["Grüße"], max_tokens=30, seed=4, top_k=50)
    printed = subprocess.check_output(command, text=True)
    assert [c for c in printed if c.isalnum()] == [c for c in wanted.text if c.isalnum()]
    assert "\x1b" not in printed


def test_completions_are_the_librarys(server, lm, folder):
    assert [model.id for model in server.client.models.list()] == [str(folder)]
    prompts, settings = (
        [[5, 6, 7], [9] * 40],
        {"n": 2, "max_tokens": 20, "temperature": 0.8, "seed": 1},
    )
    wanted = lm.generate(prompts, top_k=40, top_logprobs=2, **settings)
    extra = {
        "top_k": 40,
        "return_token_ids": True,
        "return_tokens_as_token_ids": True,
        "min_p": 0.0,
    }
    answer = server.client.completions.create(
        model="any", prompt=prompts, logprobs=2, presence_penalty=0, extra_body=extra, **settings
    )
    assert answer.usage.prompt_tokens == 43
    assert answer.usage.completion_tokens == sum(len(one.token_ids) for one in wanted)
    for index, (choice, one) in enumerate(zip(answer.choices, wanted, strict=True)):
        assert (choice.index, choice.text, choice.finish_reason) == (
            index,
            one.text,
            one.finish_reason,
        )
        assert (choice.prompt_token_ids, choice.token_ids) == (one.prompt_ids, one.token_ids)
        assert choice.logprobs.token_logprobs == one.logprobs
        assert choice.logprobs.tokens == [f"token_id:{token}" for token in one.token_ids]
        best = {f"token_id:{token}": logprob for token, logprob in one.top_logprobs[0]}
        assert best.items() <= choice.logprobs.top_logprobs[0].items()
        assert [sg.Version(**version) for version in choice.versions] == one.versions


def test_a_stream_adds_up_to_the_whole(server, lm):
    (whole,) = lm.generate([CHAT], max_tokens=100, seed=2, ignore_eos=True)
    stop = next(pair for at in range(20, 99) if (pair := whole.text[at : at + 2]).isascii())
    settings = {"n": 3, "max_tokens": 100, "seed": 2, "stop": stop}
    wanted = lm.generate([CHAT], **settings)
    request = {"model": "any", "messages": CHAT, "logprobs": True, "top_logprobs": 3, **settings}
    answer = server.client.chat.completions.create(**request)
    with server.client.chat.completions.stream(
        **request, stream_options={"include_usage": True}
    ) as stream:
        for _ in stream:
            pass
        streamed = stream.current_completion_snapshot
    assert streamed.usage == answer.usage
    for each in (answer, streamed):
        for choice, one in zip(each.choices, wanted, strict=True):
            assert (choice.message.role, choice.message.content) == ("assistant", one.text)
            assert choice.finish_reason == one.finish_reason
            assert [token.logprob for token in choice.logprobs.content] == one.logprobs
            assert len(choice.logprobs.content[0].top_logprobs) == 3
    chunks = server.client.completions.create(model="any", prompt="Hi", stream=True, seed=0)
    text = "".join(chunk.choices[0].text for chunk in chunks)
    assert text == lm.generate(["Hi"], max_tokens=16, seed=0)[0].text
    unbounded = server.client.chat.completions.create(
        model="any", messages=CHAT, extra_body={"ignore_eos": True}
    )
    assert unbounded.usage.total_tokens == 512


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        (b"{", 400, "not a JSON object"),
        (b"[]", 400, "not a JSON object"),
        (b'{"prompt": "\xff"}', 400, "not a JSON object"),
        (b'{"prompt": "a", "stop": ' + b"[" * 50_000, 400, "not a JSON object"),
        ({}, 400, "prompt"),
        ({"prompt": [1, "a"]}, 400, "prompt"),
        ({"prompt": [300]}, 400, "vocabulary"),
        ({"prompt": "a", "max_tokens": 600}, 400, "context"),
        ({"prompt": "a", "max_tokens": 10**7}, 400, "max_tokens"),
        ({"prompt": "a", "temperature": "hot"}, 400, "temperature"),
        ({"prompt": "a", "n": 0}, 400, "n must"),
        ({"prompt": "a", "n": 65}, 400, "the most is 64"),
        ({"prompt": "a", "logprobs": 21}, 400, "at most 20"),
        ({"prompt": "a", "frequency_penalty": 0.5}, 400, "frequency_penalty"),
        ({"prompt": "a", "echo": True}, 400, "echo"),
        ({"prompt": "a", "guided_regex": "a+"}, 400, "guided_regex"),
        ({"prompt": "a" * 10**7}, 413, "102400 bytes"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_bad_request_is_refused(server, body, status, words):
    found, text = server.ask("/v1/completions", body)
    assert found == status
    assert words in json.loads(text)["error"]["message"]


def test_the_key_guards_all_but_monitoring(server):
    for path, body in [("/v1/models", None), ("/v1/completions", {"prompt": "a"})]:
        assert [server.ask(path, body, key)[0] for key in ("", "secre", "secret")] == [
            401,
            401,
            200,
        ]
    assert server.ask("/health", key="")[0] == 200
    assert 'steadygraph_requests_total{status="401"} 4\n' in server.ask("/metrics", key="")[1]


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_refuses_and_a_disconnect_empties_it(folder, stream):
    with serving(folder, "--max-queue=2000", "--max-sequences=1") as server:
        body = json.dumps(ENDLESS | {"n": 2000, "stream": stream})
        with socket.create_connection(server.url.removeprefix("http://").split(":")) as connection:
            head = f"Host: x\r\nAuthorization: Bearer secret\r\nContent-Length: {len(body)}"
            connection.sendall(f"POST /v1/completions HTTP/1.1\r\n{head}\r\n\r\n{body}".encode())
            server.until(lambda health: health["running"])
            with pytest.raises(openai.RateLimitError):
                server.client.completions.create(model="any", prompt="a", n=1500)
        server.until(lambda health: health["running"] + health["waiting"] == 0)
        metrics = dict(
            line.split() for line in server.ask("/metrics")[1].splitlines() if line[0] != "#"
        )
        assert 0 < int(metrics["steadygraph_generated_tokens_total"]) < 2000 * 500 / 2


def test_health_tells_when_the_weights_are_stale(folder, random_model, tmp_path):
    with serving(folder, f"--follow={tmp_path}", "--max-stale=0.2") as server:
        assert server.until(lambda health: health["last_error"])["stale_seconds"] == 0
        random_model(seed=1).save_pretrained(tmp_path / "checkpoint-1")
        server.until(lambda health: health["version"]["step"] == 1 and health["status"] == "ok")
        random_model(hidden_size=32).save_pretrained(tmp_path / "checkpoint-2")
        health = server.until(lambda health: health["stale_seconds"] > 0.2 and health["refused"])
        assert str(tmp_path) in health["last_error"]
        status, text = server.ask("/health", key="")
        assert (status, json.loads(text)["last_error"]) == (503, "Mismatch")
        answer = server.client.completions.create(model="any", prompt="a", max_tokens=1)
        assert answer.choices[0].versions[0]["step"] == 1
