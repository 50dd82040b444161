"""What each part of the paper's method is worth. docs/results.md gives the commands and the findings."""
