import pytest

from tests.staging.conftest import AS_USER, SFIT, run_to_end
from tests.staging.test_placement import NO_NAMESPACES
from tests.staging.trees import put, texts

INI = """# as Sea writes it
[Sea]
mount_dir = {top}/mount ;
n_levels = 2 ;
cache_0 = /nowhere,FAST ;
cache_1 = {top}/out ;
log_level = 0 ; # none
log_file = {top}/sea.log ;
max_fs = 1048576 ;
n_threads = 2 ;
"""


@pytest.fixture
def sea(site, monkeypatch):
    monkeypatch.setenv("SEA_HOME", str(site.shared / "home"))
    monkeypatch.setenv("FAST", str(site.tier))

    def run(script, ini=INI, prefix=AS_USER, **lists):
        files = {f".sea_{name}list": text for name, text in lists.items()}
        put(site.shared / "home", {"sea.ini": ini.format(top=site.shared), **files})
        command = [*prefix, SFIT, "stage", "run", "--always", "--", "sh", "-ec", script]
        return run_to_end(command, site.shared)

    return run


def test_only_what_is_evicted_and_not_flushed_goes_unsaved(site, sea):
    script = (
        "cd mount; mkdir tmp; for f in tmp/1 tmp/keep 'a b.nii' unlisted; do printf x >\"$f\"; done"
    )
    done = sea(script, flush=".*\\.nii\r\ntmp/[[:alpha:]]+\r\n", evict="tmp/.*\n")
    assert (done.returncode, done.stderr) == (0, "")
    assert texts(site.out) == dict.fromkeys(["tmp/keep", "a b.nii", "unlisted"], "x")


def test_a_folder_that_no_list_names_is_not_copied(site, sea):
    put(site.out, {"in/f": "i", "archive/f": "a"})
    done = sea("cd mount; stat -fc %T in archive; cat in/f archive/f >archive/g", prefetch="in/.*")
    assert [kind == "tmpfs" for kind in done.stdout.split()] == [True, False]
    assert texts(site.out) == {"in/f": "i", "archive/f": "a", "archive/g": "ia"}


def test_with_no_room_the_mount_point_shows_the_shared_directory(site, sea):
    done = sea("echo 1 >mount/f", INI.replace("1048576", "9" * 15))
    assert "is not staged" in done.stderr
    assert texts(site.out) == {"f": "1\n"}


@pytest.mark.parametrize(
    ("files", "complaint"),
    [
        ({"evict": "*.nii"}, ".sea_evictlist line 1: *.nii is no regular expression"),
        ({"flush": "out/*"}, ".sea_flushlist line 1: out/* is a glob"),
        ({"flush": "# results\nout/.* logs/.*"}, "line 2: out/.* logs/.* holds a space"),
        ({"flush": '"out/.*"'}, "is in quotes"),
        ({"flush": "./out/.*"}, "can match no file"),
        ({"flush": b"r\xe9sultats/.*"}, "is not UTF-8"),
        ({"ini": INI.replace("{top}/out", "$SCRATCH/out")}, "$SCRATCH/out is not expanded"),
        ({"ini": INI.replace("{top}/out", "{top}/a,{top}/b")}, "must be one directory"),
        ({"prefix": NO_NAMESPACES}, "cannot be shown at"),
        ({"ini": INI.replace("cache_1", "cache1")}, "cache_1 is missing"),
        ({"ini": INI.replace("= 2 ;", "= two ;")}, "n_levels = two is not a number"),
        ({"ini": INI.replace("FAST", "UNSET_DIR")}, "UNSET_DIR, which is not set"),
    ],
)
def test_a_mistake_is_named_before_anything_runs(sea, files, complaint):
    done = sea("echo ran", **files)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert complaint in done.stderr
