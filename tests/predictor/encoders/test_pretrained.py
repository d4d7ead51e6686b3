"""Pretrained encoders: loading, adapting, and use in the service.

They share one file, and start only one other process, because importing torch takes 10 s of CPU.
"""

import json
import random
import shutil
import subprocess
import sys
import threading
import time
from functools import cache
from http.server import BaseHTTPRequestHandler, HTTPServer
from unittest.mock import patch

import numpy as np
import pytest

from predictor import encoder_choice, train
from predictor.encoders import adapt, adapting, embedding_worker, load_encoder
from predictor.encoders.adapter import MANIFEST, WEIGHTS
from predictor.errors import PredictorError
from predictor.past.similarity import profile
from tests.predictor.workloads import START, job, pipeline, ran, told_apart_by_words

pytestmark = pytest.mark.slow

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
GRANITE = "ibm-granite/granite-embedding-30m-english"
ALIGN = "bwa mem -t 8 ref.fa liver.fq | samtools sort -o liver.bam"
TRAIN = "python train.py --model resnet50 --epochs 3"
TINY = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 300}


@pytest.fixture(scope="module")
def embed():
    for module in ("peft", "sentence_transformers"):
        pytest.importorskip(module, reason="needs the embed extra")


@pytest.fixture(scope="module")
def pretrained(embed):
    @cache
    def load(name):
        try:
            return load_encoder(name)
        except PredictorError as error:
            if "could not be downloaded" not in str(error):
                raise
            pytest.skip(str(error))

    return load


@pytest.fixture(scope="module")
def tiny_models(embed, tmp_path_factory):
    """Folders of plain Hugging Face models, by architecture."""
    import torch
    import transformers as hf

    torch.manual_seed(0)
    models = {
        "bert": hf.BertModel(hf.BertConfig(**TINY, intermediate_size=64)),
        "gpt2": hf.GPT2LMHeadModel(hf.GPT2Config(**TINY)),
        "qwen2": hf.Qwen2ForCausalLM(
            hf.Qwen2Config(**TINY, intermediate_size=64, num_key_value_heads=1)
        ).bfloat16(),
    }
    folders = {name: tmp_path_factory.mktemp(name) for name in models}
    for name, model in models.items():
        model.save_pretrained(folders[name])
        byte_tokenizer().save_pretrained(folders[name])
    return folders


def byte_tokenizer():
    """Like a code model's, it has no token for padding."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    alphabet = ["<|endoftext|>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=alphabet[0])


@pytest.fixture
def folder(tiny_models, tmp_path):
    return shutil.copytree(tiny_models["bert"], tmp_path / "model")


@pytest.fixture
def empty_hub(pretrained, monkeypatch):
    """Replaces the hub with one that has no models. Gives the paths that it was asked for."""
    from huggingface_hub import close_session

    pretrained(MINILM)  # into the cache, while the real hub is still in place
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_error(404)

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", address)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        close_session()  # its HTTP client reads the proxy settings only when it is made
        yield asked
        close_session()
        server.shutdown()


@pytest.mark.parametrize("name", [MINILM, GRANITE])
def test_a_real_model_puts_like_scripts_together(pretrained, name):
    encoder = pretrained(name)
    align, sibling, train = encoder.encode([ALIGN, ALIGN.replace("liver", "kidney"), TRAIN])
    assert (encoder.name, len(align)) == (name, 384)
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
    assert (len(vectors), vectors.dtype) == (4, np.float32)
    assert np.linalg.norm(vectors, axis=1) == pytest.approx(1, abs=1e-5)
    assert vectors[0] == pytest.approx(encoder.encode([TRAIN])[0], abs=1e-5)
    assert encoder.encode([]).shape == (0, vectors.shape[1])


def test_a_decoder_is_pooled_by_its_mean(tiny_models):
    from transformers import AutoModel, AutoTokenizer

    folder = tiny_models["qwen2"]
    tokens = AutoTokenizer.from_pretrained(folder)(TRAIN, return_tensors="pt")
    states = AutoModel.from_pretrained(folder).float()(tokens["input_ids"]).last_hidden_state
    mean = states[0].mean(0).detach().numpy()
    vector = load_encoder(str(folder)).encode([TRAIN])[0]
    assert vector == pytest.approx(mean / np.linalg.norm(mean), abs=1e-5)


def test_a_cached_model_needs_no_hub_and_nothing_is_printed(empty_hub, capfd):
    assert load_encoder(MINILM).encode(["sort big.tsv"]).shape == (1, 384)
    assert "could not be downloaded" in refusal("nobody/nothing")
    assert [path for path in empty_hub if "nobody/nothing" in path]
    assert not [path for path in empty_hub if "MiniLM" in path]
    assert capfd.readouterr() == ("", "")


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


LOG2_PEAKS = {"index": 9.0, "count": 11.0, "sort": 13.0, "merge": 15.0}
TISSUES = ["liver", "kidney", "lung", "brain", "heart", "skin", "blood", "bone"]


def jobs(count, seed):
    """One word sets the peak. The file names, which take most of the script, say nothing."""
    random = np.random.default_rng(seed)
    verbs = random.choice(list(LOG2_PEAKS), count)
    scripts = [
        "tool {} {}.bam {}.bam {}.bam".format(verb, *random.choice(TISSUES, 3)) for verb in verbs
    ]
    return scripts, np.array([LOG2_PEAKS[verb] for verb in verbs])


SCRIPTS, PEAKS = jobs(48, seed=0)


def held_out_error(encoder):
    """The mean error in log2 of taking a new script's peak from its nearest known script."""
    new = [job for job in zip(*jobs(60, seed=1), strict=True) if job[0] not in SCRIPTS]
    scripts, peaks = zip(*new, strict=True)
    nearest = (encoder.encode(scripts) @ encoder.encode(SCRIPTS).T).argmax(axis=1)
    return np.abs(PEAKS[nearest] - peaks).mean()


def adapt_in(steps, base, folder, progress=None):
    with patch.multiple(adapting, CPU_STEPS=steps, GPU_STEPS=steps):
        adapt(base, SCRIPTS, PEAKS, folder, progress=progress)


@pytest.fixture
def adapted(tiny_models, tmp_path):
    base = shutil.copytree(tiny_models["bert"], tmp_path / "base")
    adapt_in(1, str(base), tmp_path / "adapted")
    return tmp_path / "adapted"


def test_adapting_a_real_model_helps_on_held_out_scripts(pretrained, tmp_path):
    before = held_out_error(pretrained(MINILM))
    adapt_in(12, MINILM, tmp_path)
    assert held_out_error(load_encoder(str(tmp_path))) < before / 2


@pytest.mark.parametrize("architecture", ["bert", "gpt2", "qwen2"])
def test_any_architecture_is_tuned_and_its_adapter_can_move(tiny_models, architecture, tmp_path):
    base, steps = str(tiny_models[architecture]), []
    adapt_in(3, base, tmp_path / "new", progress=lambda *n: steps.append(n))
    moved = (tmp_path / "new").rename(tmp_path / "moved")
    change = load_encoder(str(moved)).encode(SCRIPTS) - load_encoder(base).encode(SCRIPTS)
    assert np.abs(change).max() > 1e-4
    assert steps == [(1, 3), (2, 3), (3, 3)]
    assert {path.name for path in moved.iterdir()} == {MANIFEST, WEIGHTS}


def test_the_same_jobs_give_the_same_adapter(tiny_models, tmp_path):
    def weights():
        adapt_in(2, str(tiny_models["bert"]), tmp_path)
        return (tmp_path / WEIGHTS).read_bytes()

    assert weights() == weights()


def test_an_adapter_is_refused_on_other_weights(adapted, tiny_models):
    shutil.copytree(tiny_models["qwen2"], adapted.parent / "base", dirs_exist_ok=True)
    with pytest.raises(PredictorError, match="adapted from other weights"):
        load_encoder(str(adapted))


@pytest.mark.parametrize(
    ("change", "message"),
    [({"format": 99}, "has format 99"), ({"odd": 1}, "is damaged"), ({"rank": 2}, "cannot load")],
)
def test_a_manifest_that_does_not_fit_is_refused(adapted, change, message):
    path = adapted / MANIFEST
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(PredictorError, match=message):
        load_encoder(str(adapted))


def test_an_adapter_is_not_adapted_again(adapted, tmp_path):
    with pytest.raises(PredictorError, match="cannot be adapted"):
        adapt(str(adapted), SCRIPTS, PEAKS, tmp_path / "again")


def test_the_hashed_encoder_is_not_adapted(tmp_path):
    with pytest.raises(PredictorError, match="cannot be adapted"):
        adapt("hashed", SCRIPTS, PEAKS, tmp_path)


@pytest.mark.parametrize(
    ("scripts", "peaks", "message"),
    [
        ([], [], "scripts that differ"),
        (["a", "a"], [1, 2], "scripts that differ"),
        (["a", "b"], [1, 1], "peaks differ"),
        (["a", "b"], [1], "one finite peak"),
        (["a", "b"], [1, float("nan")], "one finite peak"),
    ],
)
def test_jobs_with_nothing_to_learn_from_are_refused(
    tiny_models, tmp_path, scripts, peaks, message
):
    with pytest.raises(PredictorError, match=message):
        adapt(str(tiny_models["bert"]), scripts, peaks, tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.fixture
def tiny_model(tiny_models, monkeypatch):
    monkeypatch.setattr(adapting, "CPU_STEPS", 5)
    monkeypatch.setattr(embedding_worker, "NICENESS", 0)  # or other tests starve it
    return str(tiny_models["bert"])


def test_a_transformer_answers_in_the_background_and_prints_nothing(
    open_site, tiny_model, monkeypatch, capfd
):
    monkeypatch.setattr(subprocess, "DEVNULL", None)  # the worker's output comes here
    site = open_site(encoder=tiny_model)
    site.add(told_apart_by_words(120))
    assert site.train().encoder == tiny_model
    asked = job("count counting counter ghijklmn")
    before = site.estimate(asked)
    deadline = time.monotonic() + 300
    while not site.predictor.refresh() and time.monotonic() < deadline:
        time.sleep(0.1)
    assert abs(site.estimate(asked).expected_mb - 300) < abs(before.expected_mb - 300)
    in_the_worker = site.predictor._embeddings.of(profile(asked))
    expected = load_encoder(tiny_model).encode([asked.script])[0]
    assert in_the_worker == pytest.approx(expected, abs=1e-5)
    assert capfd.readouterr() == ("", "")


def test_an_adapter_is_tried_beside_its_base_and_again_by_later_trainings(open_site, tiny_model):
    site = open_site(encoder=tiny_model)
    site.add(told_apart_by_words(120))
    first = site.train(adapt=True)
    assert first.errors.keys() == {"none", tiny_model, f"{tiny_model}, adapted"}
    assert first.errors[first.label] == min(first.errors.values())
    assert (site.state_dir / "models/1/adapter").exists() == first.adapted
    assert site.train().label == first.label


def told_apart_by_parts_of_words(jobs):
    """No word comes twice, so hashing finds nothing in common."""
    chance = random.Random(0)
    for number in range(jobs):
        tool, peak_mb = chance.choice([("genomeassembly", 9000), ("wordcount", 300)])
        script = tool + "".join(chance.choices("ghijklmn", k=6))
        yield ran(job(script), peak_mb, START + 100 * number, 50)


def test_by_default_a_pretrained_model_is_kept_if_it_helps(pretrained, open_site):
    pretrained(MINILM)
    site = open_site(encoder="auto")
    site.history.add(told_apart_by_parts_of_words(110))
    training = train(site.state_dir, site.settings)
    assert (training.encoder, training.errors.keys()) == (MINILM, {"none", "hashed", MINILM})


def test_one_that_does_not_help_on_the_latest_jobs_is_not_run_on_the_rest(
    pretrained, open_site, monkeypatch
):
    pretrained(MINILM)
    monkeypatch.setattr(encoder_choice, "TRIAL_JOBS", 100)
    site = open_site(encoder="auto")
    site.history.add(pipeline(110, spread=0.5))
    assert train(site.state_dir, site.settings).errors.keys() == {"none", "hashed"}


def test_by_default_training_goes_on_if_the_pretrained_model_cannot_be_had(
    embed, open_site, monkeypatch, caplog
):
    monkeypatch.setattr(encoder_choice, "PRETRAINED", "/no/such/model")
    site = open_site(encoder="auto")
    site.add(told_apart_by_words(120))
    assert site.train().encoder == "hashed"
    assert "training goes on with the hashed encoder" in caplog.text
