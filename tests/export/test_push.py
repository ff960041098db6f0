"""Uploads, through the real huggingface_hub, to a stand-in for the hub on loopback."""

import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

import treadle


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.private, self.files, self.blobs = {}, {}, {}  # the first two by repository
        self.refuses_commits = False

    def answer(self, path, body, token):
        if path.startswith("/blobs/"):
            self.blobs[path.removeprefix("/blobs/")] = body
            return 200, {}
        if token not in ("write", "read"):
            return 401, {"error": "Invalid credentials"}
        repo, action = "/".join(path.split("/")[3:5]), "/".join(path.split("/")[5:])
        if path == "/api/whoami-v2":
            return 200, {"name": "ada", "auth": {"accessToken": {"role": token}}}
        if path == "/api/validate-yaml":
            return 200, {}
        if path == "/api/repos/create":
            asked = json.loads(body)
            repo = f"{asked['organization']}/{asked['name']}"
            self.private.setdefault(repo, asked.get("private") or asked.get("visibility") == "private")
            self.files.setdefault(repo, {})
            return 200, {"url": f"{self.url}/{repo}"}
        if path.endswith("/info/lfs/objects/batch"):
            objects = json.loads(body)["objects"]
            uploads = [each | {"actions": {"upload": {"href": f"{self.url}/blobs/{each['oid']}"}}} for each in objects]
            return 200, {"objects": uploads}
        if repo not in self.files:
            return 404, {"error": "Repository not found"}
        if action == "preupload/main":
            names = [file["path"] for file in json.loads(body)["files"]]
            modes = {name: "lfs" if name.endswith((".safetensors", ".gguf")) else "regular" for name in names}
            return 200, {"files": [{"path": name, "uploadMode": modes[name], "shouldIgnore": False} for name in names]}
        if action == "commit/main":
            return (403, {"error": "Storage is full"}) if self.refuses_commits else self.commit(repo, body)
        siblings = [{"rfilename": name} for name in self.files[repo]]
        return 200, {"id": repo, "private": self.private[repo], "siblings": siblings}

    def commit(self, repo, body):
        for file in (json.loads(line)["value"] for line in body.splitlines()[1:]):
            content = self.blobs[file["oid"]] if "oid" in file else base64.b64decode(file["content"])
            self.files[repo][file["path"]] = content
        return 200, {"commitUrl": f"{self.url}/{repo}/commit/{'0' * 40}", "commitOid": "0" * 40}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        status, answer = self.server.answer(self.path.partition("?")[0], body, token)
        self.send_response(status)
        if status >= 400:
            self.send_header("X-Error-Message", answer["error"])
        if status == 404:
            self.send_header("X-Error-Code", "RepoNotFound")
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    do_POST = do_PUT = do_GET

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with Hub() as server:
        # huggingface_hub reads its environment once, on import.
        settings = {"ENDPOINT": server.url, "HF_TOKEN_PATH": str(tmp_path / "token"), "HF_HUB_OFFLINE": False}
        for name, value in (settings | {"HF_HUB_DISABLE_XET": True, "HF_HUB_DISABLE_TELEMETRY": True}).items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv("HF_TOKEN", "write")
        monkeypatch.delenv("HUGGING_FACE_HUB_TOKEN", raising=False)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def export(cli, hub, tiny_model, tmp_path):
    return lambda *flags: cli("export", tiny_model(), "--format", "hf", "--out", tmp_path / "out", *flags)


def test_a_folder_goes_to_a_new_private_repository(hub, finetune, tmp_path):
    out = treadle.export_model(finetune({"train.steps": 1}).output, "hf", tmp_path / "out", push="loom")
    assert hub.private == {"ada/loom": True}
    assert hub.files["ada/loom"] == {path.name: path.read_bytes() for path in out.iterdir()}
    assert not any(str(tmp_path.parent).encode() in content for content in hub.files["ada/loom"].values())


def test_a_gguf_file_goes_to_a_public_one(cli, hub, tiny_model, tmp_path):
    out = tmp_path / "loom.gguf"
    code, printed, _ = cli("export", tiny_model(), "--format", "gguf", "--out", out, "--push", "mill/loom", "--public")
    assert code == 0 and f"{hub.url}/mill/loom (public)" in printed
    assert hub.private == {"mill/loom": False} and hub.files == {"mill/loom": {"loom.gguf": out.read_bytes()}}


@pytest.mark.parametrize(
    "flags, token, message",
    [
        (["--push", "a/b/c"], "write", "a repository's id"),
        (["--push", ""], "write", "a repository's id"),
        (["--push", "loom"], "", "hf auth login"),
        (["--push", "loom"], "expired", "can't log in"),
        (["--push", "loom"], "read", "read-only"),
        (["--push", "kept", "--public"], "write", "exists and is private"),
        (["--public"], "write", "Add --push"),
    ],
)
def test_a_push_that_cannot_work_is_refused_before_the_export(
    flags, token, message, export, hub, monkeypatch, tmp_path
):
    monkeypatch.setenv("HF_TOKEN", token)
    hub.private["ada/kept"], hub.files["ada/kept"] = True, {}
    code, _, error = export(*flags)
    assert code == 2 and message in error
    assert not (tmp_path / "out").exists() and hub.files == {"ada/kept": {}}


def test_a_failed_upload_keeps_the_export(export, hub, tmp_path):
    hub.refuses_commits = True
    code, _, error = export("--push", "loom")
    assert code == 1 and "Storage is full" in error and f"kept at {tmp_path / 'out'}" in error
    assert (tmp_path / "out/model.safetensors").is_file()
    hub.refuses_commits = False
    assert export("--push", "loom", "--overwrite")[0] == 0 and "model.safetensors" in hub.files["ada/loom"]


def test_an_existing_repository_keeps_its_visibility_and_files(export, hub):
    hub.private["ada/loom"], hub.files["ada/loom"] = False, {"adapter_config.json": b"{}"}
    code, _, warnings = export("--push", "loom")
    assert code == 0 and "is public" in warnings and "also holds adapter_config.json" in warnings
    assert {"adapter_config.json", "model.safetensors"} <= hub.files["ada/loom"].keys()
