"""How views and reports look: in a terminal, and as Markdown, HTML, CSV or JSON. It decides nothing that is said."""
