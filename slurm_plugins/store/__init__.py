"""The SQL for the service's databases."""
