import pytest

from predictor.past.run_groups import RECENT_RUNS
from tests.predictor.workloads import REQUEST_MB, job, sample_job


def test_a_declared_heap_is_kept_until_runs_show_that_it_is_not_used(trained_site):
    def with_heap(sample):
        return job(f"count -Xmx8g data/s{sample}.bam", name=f"count_{sample}")

    assert (trained_site.size(with_heap(1000)) or REQUEST_MB) > 8192
    for sample in range(1000, 1003):
        trained_site.run(with_heap(sample), 300, seconds=600)
    assert trained_site.size(with_heap(1003)) < 4096


@pytest.mark.parametrize("share", [0.25, 0.5, 0.7])
def test_a_program_that_follows_its_limit_is_cut_once_only(site, open_site, share):
    sizes = []
    for _ in range(3 * RECENT_RUNS):
        sizes.append(site.size(job()))
        site.run(job(), 10 + share * (sizes[-1] or REQUEST_MB), given_mem_mb=sizes[-1])
    assert len([size for size in sizes if size]) == 1
    assert "follows whatever limit" in open_site().estimate(job()).why


def test_a_program_that_ignores_its_limit_stays_cut(site):
    site.run(job(), 4000, 4000, 4000)
    for peak_mb in (3400, 4000, 3600):
        site.run(job(), peak_mb, given_mem_mb=site.size(job()))
    assert site.size(job()) < 5000


def test_a_kill_counts_at_once_and_only_once(site):
    site.run(job(), 1000, 1000, 1000)
    for _ in range(2):
        site.predictor.note_killed(job(), 1200)
        assert site.size(job()) == 2400
    assert "ran out of memory at 1200 MB" in site.estimate(job()).why


def test_a_kill_is_not_forgotten_because_earlier_siblings_finish(site):
    site.run(job(), 1000, 1000, 1000)
    submitted = site.now - 20
    site.predictor.note_killed(job(), 1200)
    site.now = submitted - 1000
    site.run(job(), *[1000] * 30, seconds=5000)
    assert site.size(job()) >= 2400


def test_a_jump_goes_back_to_the_request_and_later_to_the_new_peak(site):
    site.run(job(), 1000, 1000, 1000)
    site.kill(job(), 1200)
    site.run(job(), 8000)
    assert site.size(job()) is None
    site.run(job(), *[8000] * RECENT_RUNS)
    assert 8000 < site.size(job()) < 10_000


def test_a_model_never_goes_below_a_recent_run_of_the_same_job(trained_site):
    trained_site.run(job(), 8000, *[1000] * 10, seconds=600)
    assert (trained_site.size(job()) or REQUEST_MB) > 8000


def test_a_larger_input_is_not_cut_to_the_old_size(site):
    site.run(job(input_bytes=10**9), 500, 500, 500)
    assert site.size(job(input_bytes=10**9)) < 700
    assert site.size(job(input_bytes=10**10)) == 6000


def test_a_far_larger_number_is_not_cut_to_the_old_size(trained_site):
    for sample in range(1000, 1005):
        trained_site.run(sample_job("count", sample, arguments="--batch 8"), 300, seconds=600)
    assert trained_site.size(sample_job("count", 2000, arguments="--batch 8"))
    assert trained_site.size(sample_job("count", 2000, arguments="--batch 512")) is None


def die(site, asked):
    site.run(asked, None, given_mem_mb=site.size(asked), state="OUT_OF_MEMORY")


def test_a_failing_script_is_not_raised_unless_the_site_opts_in(site):
    for _ in range(3):
        die(site, job())
    assert site.size(job()) is None


def test_raising_starts_at_the_second_death_and_is_bounded(open_site):
    site, sizes = open_site(raise_failing=True), []
    for _ in range(6):
        die(site, job(req_mem_mb=1000))
        sizes.append(site.size(job(req_mem_mb=1000)))
    assert sizes == [None, 2000, 4000, 4000, 4000, 4000]


def test_a_raise_lasts_while_it_is_needed_and_does_not_feed_on_itself(open_site):
    site, asked = open_site(raise_failing=True), job(req_mem_mb=1000)
    die(site, asked)
    die(site, asked)
    site.run(asked, *[1500] * 2 * RECENT_RUNS, given_mem_mb=2000)
    assert site.size(asked) == 2000
    site.run(asked, *[600] * RECENT_RUNS, given_mem_mb=2000)
    assert site.size(asked) is None


def test_a_family_that_a_cut_slowed_down_is_not_cut_again(site, open_site):
    site.run(job(), 100, 100, 100)
    assert site.size(job())
    site.run(job(), 100, given_mem_mb=256, slowed=True)
    assert site.size(job()) is None
    assert "slowed" in open_site().estimate(job()).why


def test_peaks_that_held_page_cache_are_forgotten_once_there_are_better_ones(site):
    site.run(job(), *[REQUEST_MB] * 5, peak_source="sacct+cache")
    assert site.size(job()) is None
    site.run(job(), 100, 100, 100, peak_source="sampled")
    assert site.size(job()) == 256


def test_an_input_where_there_was_none_counts_as_growth(site):
    site.run(job(input_bytes=0), 500, 500, 500)
    assert site.size(job(input_bytes=5000)) < 700
    assert site.size(job(input_bytes=10**9)) is None
