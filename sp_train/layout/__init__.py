"""Who holds which tokens and heads, and what follows from it. Pure functions: no process group."""
