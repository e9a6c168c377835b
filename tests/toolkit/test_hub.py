"""Models that do not load, against a mock Hub on the loopback address."""

import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants

from bvblend import UserError, train
from tiny import save_tiny, tiny_model


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_response(401)
        self.send_header("X-Error-Code", "GatedRepo" if "gated" in self.path else "RepoNotFound")
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_GET = do_HEAD


def point_at(monkeypatch, port):
    endpoint = f"http://127.0.0.1:{port}"
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", endpoint)
    monkeypatch.setattr("huggingface_hub.utils._http.time.sleep", lambda _: None)


@pytest.mark.parametrize(
    ("name", "advice"), [("mock/gated", "accept its terms"), ("mock/misspelt", "Check its spelling")]
)
def test_a_gated_or_misspelt_model(config, monkeypatch, name, advice):
    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        point_at(monkeypatch, server.server_port)
        with pytest.raises(UserError, match=advice):
            train(config(model=name))
        server.shutdown()


def test_no_network(config, monkeypatch):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        point_at(monkeypatch, silent.getsockname()[1])
        with pytest.raises(UserError, match="cannot be reached"):
            train(config(model="mock/unreachable"))


def test_code_that_comes_with_a_model_does_not_run_unasked(config, tmp_path):
    model = Path(save_tiny(tmp_path / "model"))
    (model / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (model / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}))
    with pytest.raises(UserError, match="--trust-remote-code"):
        train(config(model=model))
    assert not (tmp_path / "ran").exists()


def test_pickled_or_damaged_weights_are_refused(config, tmp_path):
    model = Path(save_tiny(tmp_path / "model"))
    (model / "model.safetensors").write_bytes(b"cut")
    with pytest.raises(UserError, match="Cannot load the model"):
        train(config(model=model))
    (model / "model.safetensors").unlink()
    torch.save(tiny_model().state_dict(), model / "pytorch_model.bin")
    with pytest.raises(UserError, match="safetensors"):
        train(config(model=model))
