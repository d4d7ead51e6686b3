import json
import shutil

import numpy as np
import pytest

from predictor.encoders import adapt, load_encoder
from predictor.encoders.adapter import MANIFEST, WEIGHTS
from predictor.errors import PredictorError

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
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


@pytest.fixture
def adapted(tiny_models, tmp_path):
    base = shutil.copytree(tiny_models["bert"], tmp_path / "base")
    adapt(str(base), SCRIPTS, PEAKS, tmp_path / "adapted", max_steps=1)
    return tmp_path / "adapted"


def test_adapting_a_real_model_helps_on_held_out_scripts(pretrained, tmp_path):
    before = held_out_error(pretrained(MINILM))
    adapt(MINILM, SCRIPTS, PEAKS, tmp_path, max_steps=20)
    assert held_out_error(load_encoder(str(tmp_path))) < before / 2


@pytest.mark.parametrize("architecture", ["bert", "gpt2", "qwen2"])
def test_any_architecture_is_tuned_and_its_adapter_can_move(tiny_models, architecture, tmp_path):
    base, steps = str(tiny_models[architecture]), []
    adapt(base, SCRIPTS, PEAKS, tmp_path / "new", max_steps=3, progress=lambda *n: steps.append(n))
    moved = (tmp_path / "new").rename(tmp_path / "moved")
    change = load_encoder(str(moved)).encode(SCRIPTS) - load_encoder(base).encode(SCRIPTS)
    assert np.abs(change).max() > 1e-4
    assert steps == [(1, 3), (2, 3), (3, 3)]
    assert {path.name for path in moved.iterdir()} == {MANIFEST, WEIGHTS}


def test_the_seed_decides_the_adapter(tiny_models, tmp_path):
    def weights(seed):
        adapt(str(tiny_models["bert"]), SCRIPTS, PEAKS, tmp_path, max_steps=2, seed=seed)
        return (tmp_path / WEIGHTS).read_bytes()

    assert weights(1) == weights(1) != weights(2)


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
def test_jobs_that_teach_nothing_are_refused(tiny_models, tmp_path, scripts, peaks, message):
    with pytest.raises(PredictorError, match=message):
        adapt(str(tiny_models["bert"]), scripts, peaks, tmp_path / "out")
    assert not (tmp_path / "out").exists()
