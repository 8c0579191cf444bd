import http.server
import json
import os
import subprocess
import sys
import threading
from pathlib import Path

import huggingface_hub
import pytest

COMMIT = "ab" * 20
GENERATE = [sys.executable, "-m", "steadygraph", "generate", "me/small", "Hi", "--temperature=0"]


class Hub(http.server.BaseHTTPRequestHandler):
    """Answers as a caching proxy does, with no ETag and no commit in the headers."""

    def do_GET(self):
        hub, name = self.server, self.path.rpartition("/")[2]
        hub.asked.append(name)
        if self.headers["Authorization"] != "Bearer secret":
            return self.send_error(401)
        if self.path == "/api/models/me/small/revision/main":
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
