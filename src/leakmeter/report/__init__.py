"""The `Report` object and its HTML, terminal and JSON Schema views, for any kind of result."""
