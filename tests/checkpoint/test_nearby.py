"""A path that is a level off, and a hub model whose files have unusual names."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save as safetensors_bytes

import pydist
from pydist import PydistError
from tests.checkpoint.helpers import load_whole, save
from tests.models import assert_same

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
WEIGHTS = {"a.weight": torch.ones(2), "b.weight": torch.arange(3.0)}
POINTER = "latest_checkpointed_iteration.txt"


def save_dcp(folder, scale=1):
    dcp.save({name: scale * tensor for name, tensor in WEIGHTS.items()}, checkpoint_id=folder)


@pytest.mark.parametrize(
    ("pointer", "text", "step", "other_step"),
    [
        (POINTER, "20\n", "iter_0000020", "iter_0000030"),
        (POINTER, "release", "release", "iter_0000030"),
        (POINTER, "20", "global_step_20/actor", "global_step_30/actor"),
        (POINTER, "20", "global_step_20/actor/dist_ckpt", "global_step_30/actor/dist_ckpt"),
        ("latest", "global_step20", "global_step20", "global_step30"),
    ],
)
def test_a_run_leads_to_the_step_that_it_names(tmp_path, pointer, text, step, other_step):
    save_dcp(tmp_path / step)
    save_dcp(tmp_path / other_step, scale=2)
    (tmp_path / pointer).write_text(text)
    assert_same(load_whole(tmp_path), WEIGHTS)
    for wrong in ("21", "..", "/", ""):
        (tmp_path / pointer).write_text(wrong)
        with pytest.raises(PydistError, match=f"which is not there; .*{other_step}"):
            load_whole(tmp_path)


def test_where_it_would_be_a_guess_the_folders_are_named(tmp_path):
    for name in ("step/actor", "step/critic", "run/step-9", "run/step-10"):
        save_dcp(tmp_path / name)
    (tmp_path / "step" / "data.pt").write_bytes(b"PK")
    with pytest.raises(PydistError, match="holds no weights itself.*It has critic, actor"):
        load_whole(tmp_path / "step")
    with pytest.raises(PydistError, match="such as .*/run/step-10. It has step-10, step-9"):
        pydist.load_state(tmp_path / "run", {"model": dict(WEIGHTS)})

    save(tmp_path / "outer" / "inner", WEIGHTS)
    with pytest.raises(PydistError, match="; give .*/outer/inner$"):
        load_whole(tmp_path / "outer")


def test_a_path_within_a_checkpoint_is_told_the_checkpoints(tmp_path):
    save_dcp(tmp_path)
    (tmp_path / "huggingface").mkdir()
    (tmp_path / "huggingface" / "config.json").write_text("{}")
    layout = pydist.layout_of(WEIGHTS)
    for name in (".metadata", "__0_0.distcp", "huggingface"):
        with pytest.raises(PydistError, match=f"; give {re.escape(str(tmp_path))}$"):
            pydist.load_checkpoint(tmp_path / name, layout)


def test_a_link_that_leads_in_a_circle_is_refused(tmp_path):
    (tmp_path / "actor").symlink_to(tmp_path)
    with pytest.raises(PydistError, match="leads from subfolder to subfolder"):
        load_whole(tmp_path)


class Hub(BaseHTTPRequestHandler):
    """As much of the hub as its client needs in order to download one commit."""

    COMMIT = "c" * 40

    def do_GET(self):
        files = self.server.files
        path = unquote(urlsplit(self.path).path)
        if "/resolve/" in path:
            name = path.split("/", 5)[5]
            self.server.fetched.add(name)
            body = files[name]
        elif "/tree/" in path:
            listed = [
                {"type": "file", "path": name, "size": len(data), "oid": tag_of(data)}
                for name, data in files.items()
            ]
            body = json.dumps(listed).encode()
        else:
            siblings = [{"rfilename": name} for name in files]
            body = json.dumps({"id": "a/b", "sha": self.COMMIT, "siblings": siblings}).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", tag_of(body))
        self.send_header("X-Repo-Commit", self.COMMIT)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


def tag_of(data):
    return hashlib.sha1(data).hexdigest()


@pytest.mark.parametrize("index", ["model.safetensors.index.json", "own.safetensors.index.json"])
def test_a_hub_model_has_the_shards_that_its_index_names(tmp_path, monkeypatch, index):
    from huggingface_hub import constants, hf_api

    homes = {"a.weight": "layers-0.safetensors", "b.weight": "parts/layers-[1].safetensors"}
    files = {file: safetensors_bytes({name: WEIGHTS[name]}) for name, file in homes.items()}
    files[index] = json.dumps({"weight_map": homes}).encode()
    config = {"transformers_weights": index} if index.startswith("own") else {}
    files["config.json"] = json.dumps(config).encode()

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files = files | {"parts/layers-1.safetensors": b"unlisted"}
        server.fetched = set()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(hf_api.api, "endpoint", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            assert_same(pydist.load_checkpoint("a/b", pydist.layout_of(WEIGHTS)), WEIGHTS)
        finally:
            server.shutdown()
    assert server.fetched == files.keys()
