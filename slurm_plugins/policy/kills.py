"""Which stopped attempts count against `oom_budget`."""

from predictor import Job


def was_our_doing(job: Job) -> bool:
    """It was stopped for want of something that we took."""
    was_held_to_cut = job.was_cut and not job.could_grow
    thrashed = job.slowed and job.state == "REQUEUED"
    return job.out_of_vram or (was_held_to_cut and (job.out_of_memory or thrashed))
