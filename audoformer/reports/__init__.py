"""What shows a finished run to a person: the report, the page of `review`, and `check`."""
