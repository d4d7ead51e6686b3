"""What slurmfit saved and cost on this cluster, as figures, a table, CSV and a page.

`sfit replay` borrows its charts and its wording.
"""
