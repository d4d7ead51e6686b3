"""What is remembered of finished jobs, and which of them bear on a new one."""
