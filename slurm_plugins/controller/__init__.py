"""What runs beside slurmctld: the submit service, policy, re-sizing and rescue."""
