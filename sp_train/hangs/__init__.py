"""Names the cause of a hang: who waits for whom, where, and why."""
