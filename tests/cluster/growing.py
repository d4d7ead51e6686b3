"""What the tests of growth share: cut jobs, full nodes, and a look at a node's pool."""

import json
import re
from contextlib import contextmanager

from tests.cluster.harness import FLOOR_MB, until

NODE_MB = 16000
REQUEST_MB = 1200
# Two jobs a core, so that twenty fit on a node and leave room for a holder.
MANY = "PartitionName=many Nodes=n1,n2 OverSubscribe=FORCE:2\n"


class Nodes:
    def __init__(self, cluster):
        self.cluster = cluster
        cluster.root("sfit", "override", "add", f"--pin={FLOOR_MB}M", "--reason=to cut at once")

    def cut(self, command, *options, node="n1", mb=REQUEST_MB, booked_mb=FLOOR_MB, **variables):
        options = [f"--nodelist={node}", f"--mem={mb}", *options, f"--wrap={command}"]
        job_id = self.cluster.sbatch(*options, **variables)
        assert self.cluster.memory(job_id) == booked_mb
        return job_id

    def uncut(self, command, mb, *options, node="n1"):
        options = [f"--nodelist={node}", f"--mem={mb}", *options, f"--wrap={command}"]
        return self.cluster.sbatch(*options, SFIT="off")

    @contextmanager
    def full(self, leaving_mb, *options):
        """Until the block ends, an uncut job books all the rest of the node."""
        job_id = self.uncut("sleep 10000", NODE_MB - leaving_mb, *options)
        self.started(job_id)
        try:
            yield job_id
        finally:
            self.cluster.root("scancel", job_id)

    def after(self, name):
        """A command that waits for `signal(name)`. A loop of `sleep` would fill the guest's CPU."""
        return f"perl -e 'select undef, undef, undef, 0.3 until -e $ARGV[0]' {name}"

    def signal(self, name):
        (self.cluster.home / name).touch()

    def started(self, job_id):
        until(lambda: self.cluster.show(job_id, "State") == "RUNNING")

    def printed(self, job_id, text="took"):
        until(lambda: text in self.cluster.output(job_id))

    def state(self, job_id):
        """What the agent keeps of a running cut job."""
        paths = self.cluster.folder.glob(f"spool/slurmfit/growth/jobs/{job_id}.*/state")
        return next((json.loads(path.read_text()) for path in paths), {})

    def waiting(self, job_id):
        """Until it has waited long enough to be given time back. It needs a time limit."""
        until(lambda: (one := self.state(job_id)).get("waiting_since") and one["repaid_minutes"])

    def holders(self):
        """The state and the MB of each."""
        rows = self.cluster.root("squeue", "-ahp", "slurmfit", "--noconvert", "-o", "%T %m")
        return [(state, int(mb)) for state, mb in re.findall(r"(\w+) (\d+)", rows)]

    def gates(self):
        reservations = self.cluster.root("scontrol", "show", "reservations")
        return re.findall(r"ReservationName=slurmfit-(\w+)", reservations)

    def completed(self, *job_ids):
        """In one attempt."""
        for job_id in job_ids:
            assert self.cluster.finish(job_id) == "COMPLETED", self.cluster.output(job_id)
            assert self.cluster.show(job_id, "RestartCnt") == "0"

    def cleared(self):
        """Ends all jobs of users. Nothing of ours may then be left, and no node be drained."""
        self.cluster.root("scancel", "--user=user1")
        until(lambda: not self.cluster.root("squeue", "-ah") and not self.gates())
        until(lambda: not list(self.cluster.folder.glob("spool/slurmfit/growth/jobs/*")))
        assert not self.cluster.root("sinfo", "-hR")
