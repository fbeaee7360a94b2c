"""Streaming the text, records and tar members of a file, in any format and compression."""
