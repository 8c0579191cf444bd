import http.server
import json
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import huggingface_hub
import pytest
import steadygraph as sg
import transformers
from huggingface_hub._tree_cache import TreeCacheEntry, write_tree_cache

COMMIT = "ab" * 20
GENERATE = [sys.executable, "-m", "steadygraph", "generate", "me/small", "Hi", "--temperature=0"]


class Hub(http.server.BaseHTTPRequestHandler):
    """Answers as a caching proxy does, with no ETag and no commit in the headers."""

    def do_GET(self):
        hub, name = self.server, self.path.rpartition("/")[2]
        hub.asked.append(name)
        if self.headers["Authorization"] != "Bearer secret":
            return self.send_error(401)
        if self.path == f"/api/models/me/small/revision/{name}" and name in ("main", COMMIT):
            files = [{"rfilename": path.name} for path in hub.folder.iterdir()]
            body = json.dumps({"sha": COMMIT, "siblings": files}).encode()
        else:
            assert self.path == f"/me/small/resolve/{COMMIT}/{name}"
            body = (hub.folder / name).read_bytes()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body[:-9] if name == hub.broken else body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, theirs, tokenizer):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder, server.asked, server.broken = tmp_path / "hub", [], None
        theirs.save_pretrained(server.folder, max_shard_size="100KB")
        tokenizer.save_pretrained(server.folder)
        server.environment = os.environ | {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": "0",
            "HF_TOKEN": "secret",
        }
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def generate(hub, **changes):
    return subprocess.run(GENERATE, env=hub.environment | changes, capture_output=True, text=True)


def test_workers_share_one_download_which_transformers_finds_too(hub, tmp_path):
    workers = [subprocess.Popen(GENERATE, env=hub.environment, stdout=-1) for _ in range(4)]
    assert len({worker.communicate()[0] for worker in workers}) == 1
    assert [worker.returncode for worker in workers] == [0] * 4
    files = sorted(path.name for path in hub.folder.iterdir())
    assert sorted(name for name in hub.asked if name != "main") == files
    found = huggingface_hub.snapshot_download(
        "me/small", cache_dir=tmp_path / "cache", local_files_only=True
    )
    assert sorted(path.name for path in Path(found).iterdir()) == files
    hub.asked.clear()
    assert (generate(hub).returncode, hub.asked) == (0, [])


def test_a_download_that_broke_off_goes_on_with_the_missing_file(hub):
    assert "HF_TOKEN" in generate(hub, HF_TOKEN="wrong").stderr
    hub.broken = max(hub.folder.glob("*.safetensors")).name
    assert "cannot be downloaded" in generate(hub).stderr
    missing, hub.broken, hub.asked = hub.broken, None, []
    assert (generate(hub).stderr, hub.asked) == ("", ["main", missing])


@pytest.fixture
def snapshot(hub, tmp_path, monkeypatch):
    """A copy as another tool leaves it, which has no record of the files that the model lacks."""
    for name in ("HF_ENDPOINT", "HF_HUB_CACHE", "HF_HUB_OFFLINE", "HF_TOKEN"):
        monkeypatch.setenv(name, hub.environment[name])
    repository = tmp_path / "cache/models--me--small"
    (repository / "refs").mkdir(parents=True)
    (repository / "refs/main").write_text(COMMIT)
    return shutil.copytree(hub.folder, repository / "snapshots" / COMMIT)


@pytest.mark.parametrize(
    "lacking",
    ["generation_config.json", "tokenizer_config.json", "chat_template.jinja", "tokenizer.json"],
)
def test_a_partial_copy_is_completed_or_refused(hub, snapshot, tmp_path, monkeypatch, lacking):
    (snapshot / lacking).unlink()
    for name, value in [("HF_HUB_OFFLINE", "1"), ("HF_TOKEN", "wrong")]:
        with monkeypatch.context() as patch, pytest.raises(sg.Error, match=f"lacks .*{lacking}"):
            patch.setenv(name, value)
            sg.LanguageModel("me/small")
    hub.asked.clear()
    chat = [{"role": "user", "content": "Hi"}]
    tokenizer = transformers.AutoTokenizer.from_pretrained(hub.folder)
    wanted = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    for _ in range(2):
        assert sg.LanguageModel("me/small").generate([chat], max_tokens=1)[0].prompt_ids == wanted
        assert hub.asked == [COMMIT, lacking]
    found = huggingface_hub.try_to_load_from_cache(
        "me/small", "special_tokens_map.json", tmp_path / "cache"
    )
    assert found is huggingface_hub._CACHED_NO_EXIST


def test_a_copy_with_a_listing_of_its_files_needs_no_hub(hub, snapshot):
    files = {path.name: TreeCacheEntry(1, "") for path in hub.folder.iterdir()}
    write_tree_cache(str(snapshot.parents[1]), COMMIT, files)
    sg.LanguageModel("me/small")
    assert hub.asked == []
    (snapshot / "generation_config.json").unlink()
    sg.LanguageModel("me/small")
    assert hub.asked == [COMMIT, "generation_config.json"]
