"""`make bench-speculation`: kvbaton with and without speculation, beside its peers with theirs."""
