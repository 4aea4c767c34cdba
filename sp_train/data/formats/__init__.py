"""One reader for each kind of file. Each is a `Source` of rows."""
