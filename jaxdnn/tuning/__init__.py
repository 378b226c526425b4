"""Times the plans of a problem, checks their results, and remembers the fastest."""
