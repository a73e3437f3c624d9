"""`model_folder` against a stand-in for the hub, on loopback."""

import hashlib
import json
import socket
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import numpy as np
import pytest
from commands import refusal, run, succeeds
from safetensors.numpy import save

from packtune.errors import UserError
from packtune.hub import INDEX, model_folder, weight_files

FILES = {"config.json": b"{}", "model.safetensors": b"weights", "pytorch_model.bin": b"pickle"}
SHARDED = {
    INDEX: json.dumps({"weight_map": {"a": "first.safetensors", "b": "part[2].safetensors"}}).encode(),
    "first.safetensors": save({"a": np.ones(2)}),
    "part[2].safetensors": save({"b": np.ones(3)}),
    "consolidated.safetensors": b"not in the index",
}
SCRIPT = """
import sys
from packtune.hub import model_folder
from packtune.commands.entry import friendly_errors

with friendly_errors():
    folder = model_folder(sys.argv[1], sys.argv[2:])
    print(folder.name[0], *sorted(file.name for file in folder.iterdir()))
"""


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path, commit = unquote(self.path.partition("?")[0]), self.server.commit
        files = SHARDED if "/sharded" in path else FILES
        self.server.requests.append(path)
        status, headers = 200, {"X-HF-Warning": "Log in for faster downloads."}
        if "/unknown" in path:
            status, headers, body = 401, {"X-Error-Code": "RepoNotFound"}, b""
        elif "/tree/" in path:
            tree = [
                {"type": "file", "path": name, "size": len(files[name]), "oid": "0" * 40} for name in files
            ]
            body = json.dumps(tree).encode()
        elif path.startswith("/api/"):
            body = json.dumps({"id": "owner/model", "sha": commit}).encode()
        elif "/gated" in path:
            status, headers, body = 401, {"X-Error-Code": "GatedRepo"}, b""
        else:
            *_, commit, name = path.split("/")
            body = files[name]
            headers |= {"X-Repo-Commit": commit, "ETag": hashlib.sha1(body).hexdigest()}
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def do_HEAD(self):
        self.do_GET()

    def log_message(self, *_):
        pass


@pytest.fixture
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.requests, server.commit = [], "a" * 40
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def fetch(hub, tmp_path):
    def fetch(*arguments, port=hub.server_port, offline=0, program=("-c", SCRIPT)):
        env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{port}",
            "HF_HOME": str(tmp_path / "home"),
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": str(offline),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_TOKEN": "",
            "no_proxy": "127.0.0.1",
        }
        return run(sys.executable, *program, *arguments, cwd=tmp_path, env=env)

    return fetch


def test_files_come_once_from_one_revision_and_then_cost_no_request(hub, fetch):
    first = fetch("owner/model", "config.json")
    assert (succeeds(first), first.stderr) == ("a config.json\n", "")
    hub.commit = "b" * 40
    assert "not in the cache" in refusal(fetch("owner/model", "*.safetensors", offline=1))
    assert succeeds(fetch("owner/model", "*.safetensors")) == "a config.json model.safetensors\n"

    hub.requests.clear()
    again = fetch("owner/model", "*.safetensors", "config.json", "not_in_the_repo.json")
    assert (succeeds(again), again.stderr, hub.requests) == ("a config.json model.safetensors\n", "", [])


def test_an_unknown_a_gated_and_a_mistyped_model_each_have_their_message(fetch, tmp_path):
    assert "the hub has no such model" in refusal(fetch("owner/unknown", "config.json"))
    gated = refusal(fetch("owner/gated", "config.json"))
    assert "is gated" in gated
    assert "HF_TOKEN" in gated
    (tmp_path / "models").mkdir()
    assert "no such file or folder in" in refusal(fetch("models/unknown", "config.json"))


def test_a_run_tells_of_the_token_for_a_gated_model(fetch):
    command = "run full_sft --config quickstart model.path=owner/gated"
    message = refusal(fetch(*command.split(), program=("-m", "packtune")))
    assert "is gated" in message
    assert "HF_TOKEN" in message


def test_no_network_is_not_called_an_unknown_model(fetch):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        assert "Check the network" in refusal(fetch("owner/model", "config.json", port=deaf.getsockname()[1]))


@pytest.mark.parametrize(
    "path", ["./absent", "absent", "~/absent-model", "runs/absent/model", "/absent/model"]
)
def test_a_mistyped_local_path_never_reaches_the_hub(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(UserError, match="no such file or folder"):
        model_folder(path, ["config.json"])


@pytest.mark.parametrize(
    ("file", "remedy"),
    [("run.json", "/model"), ("state.json", "packtune export"), ("adapter_config.json", "its base model")],
)
def test_what_a_run_leaves_beside_its_model_is_refused_by_name(tmp_path, file, remedy):
    (tmp_path / file).write_text("{}")
    with pytest.raises(UserError, match=remedy):
        model_folder(str(tmp_path), ["config.json"])
    assert model_folder(str(tmp_path), ["tokenizer*", "config.json"]) == tmp_path


def test_a_hub_models_shards_are_those_that_its_index_names(fetch, tmp_path):
    code = "import sys; from packtune.hub import weight_files; files = weight_files('owner/sharded')\n"
    code += "print({name: file.name for name, file in files.items()}, 'torch' in sys.modules)"
    for offline in (0, 1):
        found = succeeds(fetch(program=("-c", code), offline=offline))
        assert found == "{'a': 'first.safetensors', 'b': 'part[2].safetensors'} False\n"
    assert not list(tmp_path.rglob("consolidated.safetensors"))


def test_datasets_are_fetched_and_refused_as_models_are(fetch):
    code = SCRIPT.replace("import model_folder", "import download")
    code = code.replace(
        "model_folder(sys.argv[1], sys.argv[2:])", "download(sys.argv[1], ['*.json'], 'dataset', None)"
    )
    assert succeeds(fetch("owner/data", program=("-c", code))) == "a config.json\n"
    assert "no such dataset" in refusal(fetch("owner/unknown", program=("-c", code)))
    assert "huggingface.co/datasets/owner/gated" in refusal(fetch("owner/gated", program=("-c", code)))


@pytest.mark.parametrize(
    ("index", "cause"),
    [
        (b"", "is damaged"),
        (b'{"weight_map": {"a": "first.safe', "is damaged"),
        (b"\xff\xfe\xfd", "is damaged"),
        pytest.param(b"[" * 100_000, "is damaged", id="nested"),
        ([], "is damaged"),
        ({}, "is damaged"),
        ({"a": 1}, "is damaged"),
        ({"a": "../first.safetensors"}, "outside its folder"),
        ({"a": "/first.safetensors"}, "outside its folder"),
        ({"a": ""}, "missing or damaged"),
        ({"a": "a\0b"}, "missing or damaged"),
        ({"a": "absent.safetensors"}, "missing or damaged"),
        ({"a": "consolidated.safetensors"}, "missing or damaged"),
        ({"b": "first.safetensors"}, "puts b in first.safetensors"),
    ],
)
def test_a_damaged_index_is_refused_with_its_cause(tmp_path, index, cause):
    for name, content in SHARDED.items():
        (tmp_path / name).write_bytes(content)
    (tmp_path / INDEX).write_bytes(
        index if isinstance(index, bytes) else json.dumps({"weight_map": index}).encode()
    )
    with pytest.raises(UserError, match=cause):
        weight_files(str(tmp_path))
