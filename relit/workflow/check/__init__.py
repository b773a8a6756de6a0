"""`relit check`: a report on the data, and a rehearsal of `fit` up to its first step."""
