"""The part of a job script that says what it will run."""

import re

# Lines that most scripts of a site share, whatever they run.
_BOILERPLATE = re.compile(
    r"#|(?:module|ml|cd|mkdir|date|hostname|pwd|umask|ulimit)(?: [^;&|]*)?$"
    r"|(?:echo|printf)\b[^;&|>]*$|set [-+][^;&|]*$|(?:export )?\w*PATH=\S*$"
)
# Nextflow's nf-core tasks end by writing their tools' versions.
_VERSIONS_START, _VERSIONS_END = "cat <<-END_VERSIONS", "END_VERSIONS"


def commands(script: str) -> str:
    """The script less directives, comments and set-up, or all of it if it has nothing else."""
    before, _, after = script.partition(_VERSIONS_START)
    lines = (before + after.partition(_VERSIONS_END)[2]).replace("\\\n", " ").splitlines()
    tidy = (" ".join(line.split()) for line in lines)
    kept = "\n".join(line for line in tidy if line and not _BOILERPLATE.match(line))
    return kept or script.strip()
