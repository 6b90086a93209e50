"""HTML pages, text tables, and folders of results that are replaced whole.

This is what `diagnose`, `compare` and configs share in presenting a result, and it knows nothing of
their contents. Titles, names and labels come from users' files, so each writer here makes them
harmless where they are going: `pages` escapes HTML, and `text` disarms spreadsheet formulas.

`text` is imported with the library, and `pages`, which loads Jinja, only when a page is written.
"""
