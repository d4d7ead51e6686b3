import json
import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest

from predictor.encoders import load_encoder
from predictor.errors import PredictorError

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
GRANITE = "ibm-granite/granite-embedding-30m-english"
ALIGN = "bwa mem -t 8 ref.fa liver.fq | samtools sort -o liver.bam"
TRAIN = "python train.py --model resnet50 --epochs 3"


@pytest.fixture
def folder(tiny_models, tmp_path):
    return shutil.copytree(tiny_models["bert"], tmp_path / "model")


@pytest.fixture
def empty_hub():
    """A hub that has no models: its address, and the paths that it was asked for."""
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_error(404)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}", asked
        server.shutdown()


@pytest.mark.parametrize("name", [MINILM, GRANITE])
def test_a_real_model_puts_like_scripts_together(pretrained, name):
    encoder = pretrained(name)
    align, sibling, train = encoder.encode([ALIGN, ALIGN.replace("liver", "kidney"), TRAIN])
    assert (encoder.name, encoder.dimensions, encoder.inline) == (name, 384, False)
    assert align @ sibling > align @ train + 0.1


def test_the_end_of_a_long_script_counts(pretrained):
    start = "".join(f"cp /archive/run_{i}/reads_{i}.fq input/\n" for i in range(40))
    encoder = pretrained(MINILM)
    aligns, trains, train = encoder.encode([start + ALIGN, start + TRAIN, TRAIN])
    assert trains @ train > aligns @ train + 0.01


@pytest.mark.parametrize("architecture", ["bert", "gpt2", "qwen2"])
def test_a_plain_model_gives_unit_rows_that_do_not_depend_on_the_batch(tiny_models, architecture):
    encoder = load_encoder(str(tiny_models[architecture]))
    vectors = encoder.encode([TRAIN, "", "\0\udcff🙂", ALIGN * 2000])
    assert (vectors.shape, vectors.dtype) == ((4, encoder.dimensions), np.float32)
    assert np.linalg.norm(vectors, axis=1) == pytest.approx(1, abs=1e-5)
    assert vectors[0] == pytest.approx(encoder.encode([TRAIN])[0], abs=1e-5)
    assert encoder.encode([]).shape == (0, encoder.dimensions)


def test_a_decoder_is_pooled_by_its_mean(tiny_models):
    from transformers import AutoModel, AutoTokenizer

    folder = tiny_models["qwen2"]
    tokens = AutoTokenizer.from_pretrained(folder)(TRAIN, return_tensors="pt")
    states = AutoModel.from_pretrained(folder).float()(tokens["input_ids"]).last_hidden_state
    mean = states[0].mean(0).detach().numpy()
    vector = load_encoder(str(folder)).encode([TRAIN])[0]
    assert vector == pytest.approx(mean / np.linalg.norm(mean), abs=1e-5)


def test_a_cached_model_needs_no_hub_and_nothing_is_printed(pretrained, tiny_models, empty_hub):
    pretrained(MINILM)
    address, asked = empty_hub
    program = """if True:
        import sys
        from predictor.encoders import load_encoder
        for name in sys.argv[1:]:
            try:
                print(load_encoder(name).encode(["sort big.tsv"]).shape)
            except Exception as error:
                print(repr(error))
    """
    run = subprocess.run(
        [sys.executable, "-c", program, MINILM, tiny_models["qwen2"], "nobody/nothing"],
        env=os.environ | {"HF_ENDPOINT": address, "no_proxy": "127.0.0.1"},
        capture_output=True,
        text=True,
    )
    cached, plain, missing = run.stdout.splitlines()
    assert (cached, plain, run.stderr) == ("(1, 384)", "(1, 32)", "")
    assert missing.startswith("PredictorError")
    assert "could not be downloaded" in missing
    assert not [path for path in asked if "MiniLM" in path]


def refusal(name):
    with pytest.raises(PredictorError) as raised:
        load_encoder(str(name))
    assert "\n" not in str(raised.value)
    return str(raised.value)


@pytest.mark.parametrize("name", ["", "/no/such/folder", "./missing"])
def test_a_missing_folder_is_refused(embed, name):
    assert "is not a folder" in refusal(name)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "sentence_transformers", None)
    assert "slurmfit[embed]" in refusal(MINILM)


def test_pickled_weights_are_refused(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    assert "pickled weights" in refusal(folder)


def test_a_model_that_brings_its_own_code_is_refused(folder):
    (folder / "modules.json").write_text(json.dumps([{"path": "", "type": "custom.Module"}]))
    assert "its own code" in refusal(folder)


def test_damaged_weights_are_refused(folder):
    (folder / "model.safetensors").write_bytes(b"cut short")
    assert "cannot load encoder" in refusal(folder)


def test_a_model_without_its_tokenizer_is_refused(folder):
    for path in folder.glob("tokenizer*"):
        path.unlink()
    assert "encoder" in refusal(folder)
