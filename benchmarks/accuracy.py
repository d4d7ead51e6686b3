"""Waste removed, jobs delayed or killed, and the error of point estimates on each public trace.

    python -m benchmarks.fit_prior --held-out
    python -m benchmarks.accuracy [--reruns] [--at submit] [--stage history|prior|site] [TRACE...]

Each trace is replayed with a prior that was fitted without it. Jobs that outgrow their booking grow
in place, or with --reruns are killed and rerun.
"""

import argparse
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from benchmarks import baselines, traces
from predictor import Growth, Job, Replayed, Settings
from predictor.embeddings import Embeddings
from predictor.encoders import load_encoder
from predictor.model.fitting import Example, Model, fit
from predictor.model.scale import Floats
from predictor.records import to_record
from predictor.timeline import At, EventQueue, decided_at
from predictor.workload_replay import Simulation
from slurm_plugins.simulation.full_nodes import FullNodes

# Each adds to the one before: the prior, then the site's trees and tuning, then the encoder.
STAGES = ("history", "prior", "site", "all")
# By whether jobs are rerun: the scorer, and the heading of each of its figures.
SCORES = {
    False: ("growth", {"delayed": "Delayed", "time_paused": "Time paused", "grew": "Grew"}),
    True: (
        "referee",
        {"oom_rate": "Killed", "oom_rate_of_cut": "Of those cut", "cut_share": "Cut"},
    ),
}
# Its inputs are test-sized, so its savings are far above any real site's.
UNTYPICAL = "nf-cws-small"
# The baseline is fitted again when the history has grown by this share; the predictor, by half.
BASELINE_GROWTH = 0.25


def replayed(
    trace: str,
    jobs: list[Job],
    embeddings: Embeddings | None,
    at: At = "start",
    stage: str = "all",
    *,
    reruns: bool = False,
) -> list[Replayed]:
    prior = traces.prior_without(trace)

    def trainer(examples: Sequence[Example]) -> Model | None:
        if stage == "history":
            return None
        return Model(prior) if stage == "prior" else fit(examples, prior).model

    if reruns:
        return list(Simulation(Settings(), embeddings, trainer).run(jobs, at))
    nodes = FullNodes()
    simulation = Simulation(
        Settings(), embeddings, trainer, lambda job: Growth(nodes.node_mb_for(job)), nodes.waits
    )
    return list(simulation.run(jobs, at))


def scored(decisions: list[Replayed]) -> list[Replayed]:
    referee = traces.scorer("referee")
    return [one for one in decisions if referee.is_scored(to_record(one.job))]


def savings(decisions: list[Replayed], *, reruns: bool = False) -> list[float]:
    """The waste removed, the figures in `SCORES`, and the share sized by steady history."""
    sizes = {one.job.job_id: one.estimate.size_mb for one in decisions}
    scorer, figures = SCORES[reruns]
    score = traces.scorer(scorer).score([to_record(one.job) for one in decisions], sizes)
    steady = float(np.mean([one.estimate.source == "history" for one in decisions]))
    return [score["waste_removed"], *(score[figure] for figure in figures), steady]


def guesses(decisions: list[Replayed], at: At) -> Floats:
    """What `baselines.error_row` takes. With no guess of its own, each gives the last run's."""
    last_run, events = baselines.LastRun(), EventQueue[Job]()
    past: list[Job] = []
    rows, boosted, refit_at = [], {}, 10.0
    for index, one in enumerate(decisions):
        for ended in events.until(decided_at(one.job, at)):
            last_run.learn(ended)
            past.append(ended)
        if len(past) >= refit_at:
            refit_at = len(past) * (1 + BASELINE_GROWTH)
            later = [decision.job for decision in decisions[index:]]
            boosted = dict(enumerate(baselines.boosting(past, later), index))
        last = last_run.guess(one.job)
        three = [one.estimate.expected_mb or last, last, boosted.get(index, last)]
        rows.append([one.job.peak_mem_mb, *three, last_run.has_seen(one.job)])
        events.add(one.job.end or 0, one.job)
    return np.array(rows)


def savings_row(name: str, shares: Any) -> str:
    return "| {} | {:.1%} | {:.2%} | {:.2%} | {:.0%} | {:.0%} |".format(name, *shares)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--at", choices=["start", "submit"], default="start")
    parser.add_argument("--stage", choices=STAGES, default="all")
    parser.add_argument("--reruns", action="store_true")
    parser.add_argument("--without-input-sizes", action="store_true")
    parser.add_argument("traces", nargs="*", default=list(traces.paths()))
    options = parser.parse_args()
    headings = ["Waste removed", *SCORES[options.reruns][1].values(), "Sized by steady history"]
    print(f"| Trace | {' | '.join(headings)} |\n|---{'|--:' * len(headings)}|")
    shares, errors = {}, []
    for name in options.traces:
        embeddings = Embeddings(load_encoder("hashed")) if options.stage == "all" else None
        jobs = traces.load((traces.paths() | traces.paths("traces-more"))[name])
        if options.without_input_sizes:
            jobs = [replace(job, input_bytes=None) for job in jobs]
        decisions = scored(
            replayed(name, jobs, embeddings, options.at, options.stage, reruns=options.reruns)
        )
        shares[name] = savings(decisions, reruns=options.reruns)
        print(savings_row(name, shares[name]), flush=True)
        if options.stage == "all" and not options.reruns:
            errors.append(baselines.error_row(name, guesses(decisions, options.at)))
    print(savings_row("Mean", np.mean(list(shares.values()), 0)))
    if shares.pop(UNTYPICAL, None) and shares:
        print(savings_row(f"Mean without {UNTYPICAL}", np.mean(list(shares.values()), 0)))
    if errors:
        print("", baselines.ERROR_HEADER, *(row for row, _ in errors), sep="\n")
        means = np.mean([changes for _, changes in errors], 0)
        print("| Mean | | | | {:+.0%} | | | | {:+.0%} |".format(*means))


if __name__ == "__main__":
    main()
