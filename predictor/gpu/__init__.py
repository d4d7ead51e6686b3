"""GPU memory, which follows a job's settings far more closely than RAM does."""
