"""Invented jobs, and a site that runs them against the live predictor."""

import random
from dataclasses import replace
from itertools import count

from predictor import Growth, History, Job, Predictor, Rerun, Settings, train

REQUEST_MB = 16_000
START = 1_700_000_000
TOOLS_MB = {"align": 6000, "assemble": 3000, "count": 300, "filter": 900, "merge": 1500}


def job(script="./simulate input.dat", **fields):
    asked = {"user": "ada", "name": "job.sh", "cpus": 1, "nodes": 1, "req_mem_mb": REQUEST_MB}
    return Job(script=script, **asked | fields)


def ran(asked, peak_mb, at, seconds=2, **fields):
    outcome = {"job_id": str(at), "state": "COMPLETED", "peak_mem_mb": peak_mb}
    return replace(asked, submit=at, start=at, end=at + seconds, **outcome | fields)


def sample_job(tool, sample, **fields):
    script = f"{tool} --threads 4 data/s{sample}.bam > out/s{sample}.txt"
    return job(script, name=f"{tool}_{sample}", **fields)


def pipeline(jobs, spread=0.1, seed=0, first=0, scale=1):
    """Every script is new, and its tool says about what it needs. About ten jobs run at once."""
    chance = random.Random(seed)
    for number in range(first, first + jobs):
        tool = chance.choice(list(TOOLS_MB))
        peak_mb = min(REQUEST_MB, scale * TOOLS_MB[tool] * chance.lognormvariate(0, spread))
        yield ran(sample_job(tool, number), peak_mb, START + 60 * number, chance.randint(300, 900))


def told_apart_by_words(jobs):
    """One name, one request and a new outline each time: only an encoder sees what they share."""
    chance = random.Random(0)
    for number in range(jobs):
        tool = chance.choice(list(TOOLS_MB))
        script = f"{tool} {tool}ing {tool}er {''.join(chance.choices('ghijklmn', k=8))}"
        yield ran(job(script), TOOLS_MB[tool], START + 100 * number, 50)


class Site:
    def __init__(self, state_dir, **settings):
        self.state_dir, self.settings = state_dir, Settings(**{"encoder": "hashed"} | settings)
        self.history = History(state_dir)
        self.predictor = Predictor(state_dir, self.settings)
        self.now = START + 10**6
        self._ids = count()

    def add(self, jobs):
        self.history.add(jobs)
        self.predictor.refresh()

    def run(self, asked, *peaks_mb, **fields):
        for peak_mb in peaks_mb:
            self.add([ran(asked, peak_mb, self.now, job_id=f"r{next(self._ids)}", **fields)])
            self.now += 10

    def kill(self, asked, given_mb):
        self.run(asked, None, given_mem_mb=given_mb, out_of_memory=True, state="REQUEUED")

    def train(self, **options):
        training = train(self.state_dir, self.settings, **options)
        self.predictor.refresh()
        return training

    def estimate(self, asked, tasks=1, grows=False):
        return self.predictor.size(
            asked, self.now, tasks, if_short=Growth(8 * REQUEST_MB) if grows else Rerun()
        )

    def size(self, asked, tasks=1, grows=False):
        return self.estimate(asked, tasks, grows).size_mb

    def close(self):
        self.predictor.close()
        self.history.close()
