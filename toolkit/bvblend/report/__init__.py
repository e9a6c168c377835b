"""Self-contained pages that open offline: of runs, and of a codebook's audit."""
