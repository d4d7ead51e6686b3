"""A throw-away real cluster, for trying and testing."""
