"""HTML pages, text tables, and folders of results that are replaced whole."""
