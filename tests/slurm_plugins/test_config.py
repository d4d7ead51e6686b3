import re
from pathlib import Path

import pytest

from slurm_plugins.config import Config, Gpus, GpuType, load_config
from slurm_plugins.errors import SfitError
from slurm_plugins.node_config import Rule, Staging

SHIPPED = Path(__file__).parents[2] / "etc/slurmfit.toml"


def test_the_shipped_file_shows_every_key_with_its_default(tmp_path):
    path = tmp_path / "all.toml"
    path.write_text(re.sub(r"(?m)^#(\w+ = |\[)", r"\1", SHIPPED.read_text()))
    config = load_config(path)
    assert config.model_fields_set == set(Config.model_fields)
    examples = {key: getattr(config, key) for key, default in Config() if default is None}
    examples["staging"] = Staging(rules=(Rule(),))
    examples["gpus"] = Gpus(types=(GpuType(name="a100_40gb", memory_mb=40960),))
    assert dict(config) == dict(Config()) | examples


def test_a_file_from_windows_reads_the_same(tmp_path):
    (tmp_path / "c.toml").write_bytes(b'\xef\xbb\xbfmode = "advise"\r\nfloor_mb = 512\r\n')
    assert load_config(tmp_path / "c.toml") == Config(mode="advise", floor_mb=512)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (b"backup_dir = 'x'", "backup_dir = 'x': it must start with /"),
        (b"flor_mb = 1", "unknown key 'flor_mb'; did you mean floor_mb?"),
        (b'mode = "on"', "mode = 'on': input should be 'off', 'observe', 'advise' or 'enforce'"),
        (b'floor_mb = "1G"', "floor_mb = '1G': input should be a valid integer"),
        (b"oom_budget = 5", "oom_budget = 5: input should be less than"),
        (b"[staging]\ntier = []", "staging: unknown key 'tier'; did you mean tiers?"),
        (b'[staging]\nroots = "/a"', "staging.roots = '/a': it must be a list"),
        (b'[staging]\nroots = ["a"]', "paths must start with /"),
        (b"[[staging.rules]]\nuser = 7", "staging.rules.user = 7: it must be text"),
        (b'roots = ["/a"]', "roots belongs under [staging]"),
        (b'[staging]\nmode = "advise"', "mode belongs at the top, above [staging]"),
        (b'state_dir = "here"', "state_dir = 'here': it must start with /"),
        (b'[[gpus.types]]\nname = "a"', "gpus.types.memory_mb is missing"),
        (b'[[gpus.types]]\nname = "a"\nmemory_mb = 1\ngrup = "b"', "did you mean group?"),
        (b"version = 2", "version = 2"),
        (b"mode = enforce", "line 1"),
        ('mode = "advise"'.encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_mistake_is_named(tmp_path, text, complaint):
    (tmp_path / "c.toml").write_bytes(text + b"\n")
    with pytest.raises(SfitError, match=re.escape(complaint)):
        load_config(tmp_path / "c.toml")
