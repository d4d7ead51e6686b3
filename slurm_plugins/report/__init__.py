"""What slurmfit saved (`sfit report`), and what it would have saved (`sfit replay`).

The service imports `remote`, and so `query` and `figures`. These three load no pandas or Jinja2.
"""
