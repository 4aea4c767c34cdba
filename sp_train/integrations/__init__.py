"""The only place that patches another library, or uses its private names."""
