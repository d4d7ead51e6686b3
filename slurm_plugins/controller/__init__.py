"""What acts beside slurmctld: `sfit serve`, re-sizing, reruns and learning."""
