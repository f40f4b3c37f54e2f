"""The sources of the files that `toolcrib new` writes."""
