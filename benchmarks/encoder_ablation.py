"""What each encoder adds, on the smaller traces that have scripts.

    python -m benchmarks.fit_prior --held-out
    python -m benchmarks.encoder_ablation [TRACE...]

LoRA is tuned on the jobs that had ended when half of a trace had been sized, so every row is scored
on the other half. As at a site, each retraining keeps the encoder only if it helps.
"""

import sys
from collections.abc import Iterator

import numpy as np

from benchmarks import accuracy, traces
from predictor import Job, Replayed
from predictor.embeddings import Embeddings
from predictor.encoders import adapt, load_encoder
from predictor.model.scale import to_log
from predictor.past.similarity import profile, text_to_embed
from predictor.workload_replay import decided_at

TRACES = ("lsf-dtu-materials", "nf-labs", "nf-seqera-aws")
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
GRANITE = "ibm-granite/granite-embedding-30m-english"


def embedded(trace: str, jobs: list[Job], label: str, encoder: str) -> Embeddings:
    path = traces.CACHE / f"vectors-{trace}-{label}.npz"
    saved = dict(zip(*np.load(path).values(), strict=True)) if path.exists() else {}
    embeddings = Embeddings.resumed(load_encoder(encoder), saved)
    for job in jobs:
        embeddings.of(profile(job))
    vectors = embeddings.to_save()
    np.savez(path, list(vectors), list(vectors.values()))
    return embeddings


def adapted(trace: str, jobs: list[Job], halfway: int) -> str:
    folder = traces.CACHE / f"adapter-{trace}"
    ended = [job for job in jobs if job.end and job.end <= halfway and job.state == "COMPLETED"]
    peaks = [(text_to_embed(job), job.peak_mem_mb) for job in ended if job.peak_mem_mb]
    if not folder.exists():
        adapt(MINILM, [text for text, _ in peaks], np.log2([peak for _, peak in peaks]), folder)
    return str(folder)


def figures(decisions: list[Replayed]) -> str:
    waste_removed, delayed, *_ = accuracy.savings(decisions)
    pairs = to_log(np.array([(one.estimate.expected_mb, one.job.peak_mem_mb) for one in decisions]))
    return f"{waste_removed:.1%} | {delayed:.2%} | {np.abs(pairs[:, 0] - pairs[:, 1]).mean():.3f}"


def rows(trace: str) -> Iterator[str]:
    jobs = traces.load(traces.paths()[trace])
    halfway = int(np.median([decided_at(job, "start") for job in jobs]))
    encoders = {"hashed": "hashed", "MiniLM": MINILM, "granite": GRANITE}
    encoders["MiniLM+LoRA"] = adapted(trace, jobs, halfway)
    for label in ("none", *encoders):
        embeddings = embedded(trace, jobs, label, encoders[label]) if label in encoders else None
        decisions = accuracy.scored(accuracy.replayed(trace, jobs, embeddings))
        later = [one for one in decisions if decided_at(one.job, "start") >= halfway]
        yield f"| {trace} | {label} | {figures(later)} |"


def main() -> None:
    print("| Trace | Encoder | Waste removed | Delayed | Error, log2 |\n|---|---|--:|--:|--:|")
    for trace in sys.argv[1:] or TRACES:
        for row in rows(trace):
            print(row, flush=True)


if __name__ == "__main__":
    main()
